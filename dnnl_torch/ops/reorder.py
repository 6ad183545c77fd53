"""reorder: the public function and its operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import ordered
from ..core.chain import PostOp, encode
from ..core.dispatch import Plan, Primitive, Run
from ..core.errors import InvalidArguments
from ..core.types import data_type
from ..layout import packed
from ..layout.compensation import Compensation
from ..layout.form import Form
from ..layout.packed import Packed
from ..problems.elementwise import holding_dtype
from ..problems.reorder import FORM_SEPARATOR, Reorder, describe
from ..runtime import replay
from ..runtime.operator import can_skip_dispatcher, define, define_packing
from ..runtime.out import check_overlap, define_out, name_operands, refuse_autograd
from .gradients import reorder as reorder_gradients

_REORDER = Primitive("reorder", describe, ordered.REORDER)


def reorder(
    src: Tensor,
    tag: str | None = None,
    *,
    src_scales: Tensor | None = None,
    dst_scales: Tensor | None = None,
    src_zero_points: Tensor | None = None,
    dst_zero_points: Tensor | None = None,
    block: tuple[int, int] | None = None,
    compensation: Compensation | None = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`post_ops(src_scales * (src - src_zero_points)) / dst_scales + dst_zero_points`, in the layout `tag`.

    The result is a `Packed` if it is blocked, 4-bit or compensated, and otherwise an ordinary tensor with the tag's
    strides; no tag is row-major. A `Packed` with scales brings its own, as `src` or as `out`.
    """
    key = None
    if replay.is_eager():
        attributes = _REORDER, tag, block, compensation, out_dtype
        key, result = _attempt(
            attributes, out, [src, src_zero_points, src_scales], post_ops, dst_scales, dst_zero_points
        )
        if result is not None:
            return result
    scaling = (src_scales, dst_scales, src_zero_points, dst_zero_points)
    call = _Call(src, tag, *scaling, block, *encode(post_ops))
    _check_kinds(call, compensation)
    type = None if out_dtype is None else data_type(out_dtype, "reorder: out_dtype")
    if out is not None:
        _write_into(key, out, call.but(out_dtype=type and type.name), compensation)
        return out
    inputs = call.inputs()
    is_plain = compensation is None and (tag is None or tag.isalpha()) and (type is None or type.dtype is not None)
    if is_plain and not any(isinstance(tensor, Packed) for tensor in inputs):
        arguments = (*tuple(call)[:-1], type and type.dtype)
        if not can_skip_dispatcher(*inputs):
            return _OPERATOR(*arguments)
        _remember(key, None, result := _run("", *arguments), "", arguments)
        return result
    sums = compensation or Compensation()
    return _PACK(sums.s8s8, sums.zero_point, sums.scale_adjust, *tuple(call)[:-1], type and type.name)


class _Call(NamedTuple):
    """The operators' arguments."""

    src: Tensor
    tag: str | None = None
    src_scales: Tensor | None = None
    dst_scales: Tensor | None = None
    src_zero_points: Tensor | None = None
    dst_zero_points: Tensor | None = None
    block: Sequence[int] | None = None
    post_ops: str = ""
    post_operands: list[Tensor] | None = None
    post_params: list[float] | None = None
    out_dtype: Any = None

    def but(self, **changes: Any) -> _Call:
        """`_replace`, which torch.compile cannot trace in 2.6."""
        return _Call(*[changes.get(name, getattr(self, name)) for name in _Call._fields])

    def inputs(self) -> list[Tensor]:
        """In the order of the walk's operands."""
        before, after = (self.src, self.src_zero_points, self.src_scales), (self.dst_scales, self.dst_zero_points)
        return [tensor for tensor in (*before, *(self.post_operands or ()), *after) if tensor is not None]


def _check_kinds(call: _Call, compensation: Compensation | None) -> None:
    """What the dispatcher would refuse in words of its own."""
    if not isinstance(call.src, Tensor):
        raise InvalidArguments(f"reorder: src is {call.src!r:.60}; expected a tensor")
    if not (call.tag is None or isinstance(call.tag, str)):
        raise InvalidArguments(f"reorder: tag is {call.tag!r:.60}; expected a string such as 'acdb' or 'nChw16c'")
    for name, value in zip(_Call._fields[2:6], tuple(call)[2:6], strict=True):
        if value is not None and (isinstance(value, Packed) or not isinstance(value, Tensor)):
            raise InvalidArguments(f"reorder: {name} is {value!r:.60}; expected an ordinary tensor, 0-D for one value")
    if not (compensation is None or isinstance(compensation, Compensation)):
        raise InvalidArguments(f"reorder: compensation is {compensation!r:.60}; expected a dnnl_torch.Compensation")
    for operand in call.post_operands or ():
        if isinstance(operand, Packed) and packed.is_scaled(operand):
            raise InvalidArguments("reorder: a tensor of post_ops has scales; dequantize it first, with reorder")


def _attempt(
    attributes: tuple[Any, ...], out: Any, first: list[Any], post_ops: Sequence[PostOp], *last: Any
) -> tuple[Any, Tensor | None]:
    """`replay.attempt`, on buffers. The chain's tensors go between the first inputs and the last."""
    try:
        for op in post_ops:
            attributes += (op.signature,)
            first += op.operands
    except (AttributeError, TypeError, RuntimeError):
        return None, None
    forms: list[str | None] = []
    tensors = []
    for tensor in (out, *first, *last):
        if tensor is None:
            forms.append(None)
        elif type(tensor) is not Packed:
            forms.append("")
            tensors.append(tensor)
        else:
            buffer, scales, zero_points, form = packed.parts(tensor)
            if scales is not None or zero_points is not None or tensor.requires_grad:
                return None, None
            forms.append(form)
            tensors.append(buffer)
    key, result = replay.attempt(
        (*attributes, type(post_ops), *forms), None if out is None else tensors.pop(0), tensors
    )
    if result is not None and forms[0]:
        torch.autograd.graph.increment_version(result := out)
    return key, result


def _remember(key: Any, out: Tensor | None, dst: Tensor, forms: str, arguments: Sequence[Any]) -> None:
    inputs = _Call(*arguments).inputs()
    if key and can_skip_dispatcher(dst, *inputs):
        plan = _REORDER.plan(out, forms, *arguments)
        replay.remember(key, out, inputs, dst, _runner(plan, (dst, *inputs)), not any(plan.problem.forms))


def _runner(plan: Plan[Reorder], like: Sequence[Tensor]) -> Run:
    """Runs the plan on tensors of these dtypes. Buffers and e8m0 codes come as bytes."""
    if not plan.problem.nests:
        return lambda *tensors: None
    casts = [(i, dtype) for i, dtype in enumerate(plan.problem.storage) if like[i].dtype is not dtype]

    def run(*given: Tensor) -> None:
        tensors = list(given)
        for i, dtype in casts:
            tensors[i] = tensors[i].view(dtype)
        plan.run(*tensors)

    return run if casts else plan.run


def _execute(plan: Plan[Reorder], dst: Tensor, call: _Call) -> None:
    tensors = dst, *call.inputs()
    _runner(plan, tensors)(*tensors)


def _run(forms: str, *arguments: Any) -> Tensor:
    plan = _REORDER.plan(None, forms, *arguments)
    dst = _allocate(plan.problem)
    _execute(plan, dst, _Call(*arguments))
    return dst


def _fake(forms: str, *arguments: Any) -> Tensor:
    return _allocate(_REORDER.describe(None, forms, *arguments))


def _allocate(problem: Reorder) -> Tensor:
    form = problem.forms[0]
    return form.empty(problem.device) if form else problem.dst.empty()


def _run_out(out: Tensor, forms: str, *arguments: Any) -> None:
    plan, call = _REORDER.plan(out, forms, *arguments), _Call(*arguments)
    tensors = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    operands, (own, *others) = name_operands(call.post_operands), forms.split(FORM_SEPARATOR)
    form_of = dict(zip(("src", *operands), others, strict=True))
    tensors |= operands
    alike = {name: tensors.pop(name) for name in list(tensors) if form_of.get(name, "") == own}
    check_overlap("reorder", out, alike, tensors)
    _execute(plan, out, call)


def _unwrap(call: _Call, dst_form: str) -> tuple[Any, ...]:
    """A private operator's arguments: the forms, and the call with a buffer in place of each `Packed`."""
    operands = [packed.parts(tensor) for tensor in (call.src, *(call.post_operands or ()))]
    src, *buffers = [operand[0] for operand in operands]
    forms = FORM_SEPARATOR.join([dst_form] + [operand[3] for operand in operands])
    return forms, src, *tuple(call)[1:8], buffers or None, *tuple(call)[9:]


def _with_own_scales(call: _Call, side: str, tensor: Tensor) -> _Call:
    """`call`, with the scales and zero points that a `Packed` brings to the side "src" or "dst"."""
    if not (isinstance(tensor, Packed) and packed.is_scaled(tensor)):
        return call
    own = {f"{side}_scales": tensor.scales, f"{side}_zero_points": tensor.zero_points}
    for name in own:
        if getattr(call, name) is not None:
            raise InvalidArguments(f"reorder: {name} is given for a Packed that has its own scales; leave it out")
    return call.but(**own)


def _write_into(key: Any, out: Tensor, call: _Call, compensation: Compensation | None) -> None:
    refuse_autograd("reorder", out, call.inputs())
    if compensation is not None and compensation != (getattr(out, "compensation", None) or Compensation()):
        raise InvalidArguments(f"reorder: compensation is {compensation}, and out has another; leave it out")
    call = _with_own_scales(_with_own_scales(call, "src", call.src), "dst", out)
    data, _, _, form = packed.parts(out)
    forms, *arguments = _unwrap(call, form)
    _WRITE(data, _Call(*arguments).inputs(), forms, *arguments)
    _remember(key, data, data, forms, arguments)
    if form and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)


def _pack(s8s8: int, zero_point: int, scale_adjust: float, *arguments: Any) -> Tensor:
    """Any call without `out`."""
    call = _Call(*arguments)
    src, source = call.src, packed.form_of(call.src) if isinstance(call.src, Packed) else None
    try:
        type = call.out_dtype or (source.type if source else data_type(src.dtype, "src's dtype"))
        sums = Compensation(s8s8, zero_point, scale_adjust)
        form = Form.checked([int(size) for size in src.shape], type, call.tag, None, sums)
    except InvalidArguments as error:
        raise InvalidArguments(f"reorder: {error}") from None

    if source and isinstance(src, Packed) and packed.is_scaled(src):
        _with_own_scales(call, "src", src)  # It refuses a second set.
        if form.type is source.type and call.dst_scales is None and call.dst_zero_points is None:
            if not call.post_ops:  # The codes move, and go on standing for the same values.
                form = Form(form.shape, form.type, form.tag, source.block, form.compensation, source.scheme)
                return Packed(_launch(call, form), str(form), src.dtype, src.scales, src.zero_points)
            if call.out_dtype is None:
                raise InvalidArguments("reorder: src has scales, and post_ops are given; expected out_dtype too")
        result = _convert(call.but(src=src.detach()), form)
        return result if isinstance(result, Packed) else packed.refuse_gradient(result, src)
    return _convert(call, form)


def _convert(call: _Call, form: Form) -> Tensor:
    inputs = call.inputs()
    is_differentiable = form.type.is_float and form.type.bits > 4
    if not (is_differentiable and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        with torch.no_grad():
            data = _launch(_with_own_scales(call, "src", call.src), None if form.is_plain else form, form.type.name)
        return data if form.is_plain else Packed(data, str(form))
    if len(inputs) == 1 and not call.post_ops:
        return _Repack.apply(call, form, call.src)  # type: ignore[no-any-return]
    # The arithmetic has its gradients on ordinary tensors.
    src, *operands = map(_ordinary, (call.src, *(call.post_operands or ())))
    values = _OPERATOR(*call.but(src=src, tag=None, post_operands=operands, out_dtype=form.type.dtype))
    return _convert(_Call(values, call.tag), form)


def _ordinary(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Packed):
        return tensor
    form = packed.form_of(tensor)
    type = data_type("f32") if packed.is_scaled(tensor) else data_type(holding_dtype(form.type))
    return _convert(_Call(tensor), Form.checked(form.shape, type, None))


def _launch(call: _Call, form: Form | None, type: str | None = None) -> Tensor:
    forms, *arguments = _unwrap(call.but(out_dtype=type), str(form or ""))
    run = _run if can_skip_dispatcher(*_Call(*arguments).inputs()) else _BUFFERS
    return run(forms, *arguments)


class _Repack(torch.autograd.Function):
    """A change of layout and float type. The gradient of a `Packed` is an ordinary tensor."""

    @staticmethod
    def forward(call: _Call, form: Form, src: Tensor) -> Tensor:
        return _convert(call.but(src=src), form)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.dtype = inputs[2].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, reorder(grad, out_dtype=ctx.dtype)


_ARGUMENTS = (
    "Tensor src, str? tag=None, Tensor? src_scales=None, Tensor? dst_scales=None, Tensor? src_zero_points=None, "
    'Tensor? dst_zero_points=None, int[]? block=None, str post_ops="", Tensor[]? post_operands=None, '
    "float[]? post_params=None"
)
_OPERATOR = define(
    f"reorder({_ARGUMENTS}, ScalarType? out_dtype=None) -> Tensor",
    lambda *arguments: _run("", *arguments),
    lambda *arguments: _fake("", *arguments),
    reorder_gradients.remember,
    reorder_gradients.gradients,
)
_PRIVATE_ARGUMENTS = f"{_ARGUMENTS}, str? out_dtype=None"
_BUFFERS = define(f"_reorder_buffers(str forms, {_PRIVATE_ARGUMENTS}) -> Tensor", _run, _fake)
_WRITE = define_out("reorder", f"str forms, {_PRIVATE_ARGUMENTS}", _run_out, _REORDER.describe)
_PACK = define_packing(f"_pack(int s8s8, int zero_point, float scale_adjust, {_PRIVATE_ARGUMENTS}) -> Tensor", _pack)
