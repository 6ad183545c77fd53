"""reorder: the public function and its operators."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import NamedTuple

from ..backends import ordered
from ..core.chain import PostOp, encode, operand_name
from ..core.dispatch import Plan, Primitive
from ..core.errors import InvalidArguments, Unimplemented
from ..core.records import leaves, map_leaves, replaced
from ..core.spec import T
from ..core.torch_internals import any_requires_grad
from ..core.types import E8M0, F32, data_type
from ..formats.stored import dequantize, spread, with_tables
from ..layout import packed
from ..layout.compensation import Compensation
from ..layout.form import Form
from ..layout.frozen import refuse_gradient
from ..layout.packed import Packed
from ..problems.reorder import FORM_SEPARATOR, TABLE_ARGUMENTS, Reorder, ReorderCall, describe_reorder
from ..runtime.autograd import Runner
from ..runtime.library import register, register_packing
from ..runtime.operator import PrimitiveOperator, needs_gradient, refuse_autograd
from ..runtime.signature import Signature
from .gradients.reorder import ReorderGradients
from .walk import bind_walk

Call = ReorderCall[Tensor]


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
    scaling = src_scales, dst_scales, src_zero_points, dst_zero_points
    call = ReorderCall(src, tag, *scaling, block, encode(post_ops), out_dtype)
    if not (compensation is None or isinstance(compensation, Compensation)):
        raise InvalidArguments(f"reorder: compensation is {compensation!r:.60}; expected a dnnl_torch.Compensation")
    if out is None:
        return _REORDER(call) if compensation is None else _to_packed(_checked(call), compensation)
    if compensation is not None and compensation != (getattr(out, "compensation", None) or Compensation()):
        raise InvalidArguments(f"reorder: compensation is {compensation}, and out has another; leave it out")
    return _write_into(out, call)


def unpacked(tensor: Tensor) -> Tensor:
    """The values of a `Packed`, in a dtype that holds them all. An ordinary tensor is returned as it is."""
    if not isinstance(tensor, Packed):
        return tensor
    return reorder(
        tensor, out_dtype=torch.float32 if packed.is_scaled(tensor) else data_type(tensor.data_type).holding_dtype
    )


class _Reorder(PrimitiveOperator[Call, Reorder]):
    """From ordinary tensors to a new one."""

    name = "reorder"
    signature = Signature(ReorderCall, without=["forms"])
    primitive = Primitive("reorder", describe_reorder, ordered.WALK)
    gradients: ReorderGradients | None = ReorderGradients(lambda call: _REORDER(call))

    def first_call(self, call: Call, out: Tensor | None, key: Hashable) -> Tensor:
        call = _checked(call)
        dtype = call.out_dtype and data_type(call.out_dtype).dtype
        if leaves(call, Packed) or not (call.tag is None or call.tag.isalpha()) or (call.out_dtype and not dtype):
            return _to_packed(call, Compensation())
        return super().first_call(replaced(call, out_dtype=dtype), out, key)

    def bind(self, plan: Plan[Reorder], call: Call) -> Runner[Call]:
        positions = itertools.count()
        order = map_leaves(call, Tensor, lambda _: next(positions)).inputs()
        has_e8m0 = any(operand.type is E8M0 for operand in plan.problem.operands)
        return bind_walk(plan, plan.problem.forms[0], has_e8m0 or any(plan.problem.forms), order)

    def empty_results(self, problem: Reorder) -> Tensor:
        form = problem.forms[0]
        return form.empty(problem.device) if form else problem.dst.empty()


class _ReorderBuffers(_Reorder):
    """The same where some tensors are the buffers of a `Packed`, and every call with `out`."""

    name = "_reorder_buffers"
    out_name = "_reorder_out"
    signature = Signature(ReorderCall, order=["forms"], types={"out_dtype": "str?"})
    gradients = None

    def first_call(self, call: Call, out: Tensor | None, key: Hashable) -> Tensor:
        return super(_Reorder, self).first_call(_checked(call), out, key)

    def may_overwrite(self, call: Call, out: Tensor) -> Collection[str]:
        """Those that are laid out as `out` is."""
        own, *others = call.forms.split(FORM_SEPARATOR)
        form_of = dict(zip(("src", *map(operand_name, range(len(others)))), others, strict=False))
        return [name for name in self.signature.tensors(call) if form_of.get(name, "") == own]


def _checked(call: Call) -> Call:
    """With `out_dtype` as a type's name. It refuses what the dispatcher would refuse in words of its own."""
    if not isinstance(call.src, Tensor):
        raise InvalidArguments(f"reorder: src is {call.src!r:.60}; expected a tensor")
    if not (call.tag is None or isinstance(call.tag, str)):
        raise InvalidArguments(f"reorder: tag is {call.tag!r:.60}; expected a string such as 'acdb' or 'nChw16c'")
    for name in TABLE_ARGUMENTS:
        if (value := getattr(call, name)) is not None and (isinstance(value, Packed) or not isinstance(value, Tensor)):
            raise InvalidArguments(f"reorder: {name} is {value!r:.60}; expected an ordinary tensor, 0-D for one value")
    return (
        call
        if call.out_dtype is None
        else replaced(call, out_dtype=data_type(call.out_dtype, "reorder: out_dtype").name)
    )


def _on_buffers(call: Call, dst_form: str) -> Call:
    """With a buffer in place of each `Packed`."""
    src, operands = packed.stored(call.src), call.chain.post_operands
    if not operands:
        forms = dst_form + FORM_SEPARATOR + src.form if dst_form or src.form else ""
        _, *settings, _ = call  # `replaced` takes three times as long.
        return ReorderCall(src.data, *settings, forms)  # type: ignore[arg-type, call-arg]
    if any(packed.is_scaled(operand) for operand in leaves(operands, Packed)):
        raise InvalidArguments("reorder: a tensor of post_ops has scales; dequantize it first, with reorder")
    others = [packed.stored(operand) for operand in operands]
    chain = replaced(call.chain, post_operands=[operand.data for operand in others])
    forms = FORM_SEPARATOR.join([dst_form, src.form] + [operand.form for operand in others])
    return replaced(call, src=src.data, chain=chain, forms=forms)


def _with_own_scales(call: Call, side: str, tensor: Tensor) -> Call:
    """`call`, with the scales and zero points that a `Packed` brings to the side "src" or "dst"."""
    if type(tensor) is not Packed or not packed.is_scaled(tensor):
        return call
    own = {f"{side}_scales": tensor.scales, f"{side}_zero_points": tensor.zero_points}
    for name in own:
        if getattr(call, name) is not None:
            raise InvalidArguments(f"reorder: {name} is given for a Packed that has its own scales; leave it out")
    if further := packed.further_tables(tensor):
        if side == "dst":
            raise Unimplemented(f"reorder: out has {' and '.join(further)}, and only scales and zero points are undone")
        return replaced(call, src=_dequantized(tensor))
    return replaced(call, **own)


def _dequantized(tensor: Packed) -> Tensor:
    """In f32. A walk widens the codes and takes off the zero points, and PyTorch applies the other tables."""
    parts, form = packed.stored(tensor), packed.form_of(tensor)
    codes = packed.wrap_buffer(parts.data, Form(form.shape, form.type, form.tag, compensation=form.compensation))
    block = None if parts.zero_points is None else form.block
    centred = reorder(codes, src_zero_points=parts.zero_points, block=block, out_dtype=torch.float32)

    def widened(name: str, table: Tensor) -> Tensor:
        if name == "scales" and table.dtype in (torch.uint8, E8M0.dtype):
            table = reorder(centred.new_ones(()).expand(table.shape), src_scales=table)
        table = table if name == "permutation" else table.float()
        return spread(table, form.shape, form.block_of(name)) if table.ndim else table

    others = {name: widened(name, table) for name, table in parts.tables().items() if name != "zero_points"}
    return dequantize(with_tables(centred, others))


def _write_into(out: Tensor, call: Call) -> Tensor:
    if type(out) is not Packed and type(call.src) is not Packed and not call.chain.post_operands:
        return _BUFFERS(call, out)
    inputs = [call.src, *(call.chain.post_operands or ())]
    if is_dynamo_compiling() or any_requires_grad(out, *inputs):  # A Packed's buffer would not show it.
        refuse_autograd("reorder", out, inputs)
    dst = packed.stored(out)
    _BUFFERS(_on_buffers(_with_own_scales(_with_own_scales(call, "src", call.src), "dst", out), dst.form), dst.data)
    if dst.form and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


class _PackCall(NamedTuple, Generic[T]):
    s8s8: int
    zero_point: int
    scale_adjust: float
    reorder: ReorderCall[T]


def _to_packed(call: Call, compensation: Compensation) -> Tensor:
    return _PACK(_PackCall(compensation.s8s8, compensation.zero_point, compensation.scale_adjust, call))


def _pack(given: _PackCall[Tensor]) -> Tensor:
    """Any call without `out` that takes or may give a `Packed`."""
    call, src = given.reorder, given.reorder.src
    source = packed.form_of(src) if isinstance(src, Packed) else None
    try:
        type = call.out_dtype or (source.type if source else data_type(src.dtype, "src's dtype"))
        compensation = Compensation(given.s8s8, given.zero_point, given.scale_adjust)
        form = Form.checked([int(size) for size in src.shape], type, call.tag, None, compensation)
    except InvalidArguments as error:
        raise InvalidArguments(f"reorder: {error}") from None

    if source and isinstance(src, Packed) and packed.is_scaled(src):
        if call.src_scales is not None or call.src_zero_points is not None:
            _with_own_scales(call, "src", src)  # It refuses a second set.
        if form.type is source.type and call.dst_scales is None and call.dst_zero_points is None:
            if not call.chain.post_ops:  # The codes move, and go on standing for the same values.
                form = dataclasses.replace(source, tag=form.tag, compensation=form.compensation)
                moved = _BUFFERS(_on_buffers(call._replace(out_dtype=None), str(form)))
                return packed.from_stored(packed.stored(src)._replace(data=moved, form=str(form)), src.dtype)
            if call.out_dtype is None:
                raise InvalidArguments("reorder: src has scales, and post_ops are given; expected out_dtype too")
        result = _convert(call._replace(src=src.detach()), form)
        return result if isinstance(result, Packed) else refuse_gradient(result, src)
    return _convert(call, form)


def _convert(call: Call, form: Form) -> Tensor:
    inputs = call.inputs()
    if not (form.type.is_float and form.type.bits > 4 and needs_gradient(*inputs)):
        with torch.no_grad():
            call = _with_own_scales(call, "src", call.src)._replace(out_dtype=form.type.name)
            data: Tensor = _BUFFERS(_on_buffers(call, "" if form.is_plain else str(form)))
        return data if form.is_plain else Packed(data, str(form))
    if len(inputs) == 1 and not call.chain.post_ops:
        return _Repack.apply(call, form, call.src)  # type: ignore[no-any-return]
    _on_buffers(call, "")  # It refuses a chain's operand that has scales.
    # The arithmetic has its gradients on ordinary tensors.
    values = _REORDER(map_leaves(call, Packed, _ordinary)._replace(tag=None, out_dtype=form.type.dtype))
    return _convert(ReorderCall(values, call.tag), form)


def _ordinary(tensor: Packed) -> Tensor:
    form = packed.form_of(tensor)
    type = F32 if packed.is_scaled(tensor) else form.type.holding_dtype
    return _convert(ReorderCall(tensor), Form.checked(form.shape, type, None))


class _Repack(torch.autograd.Function):
    """A change of layout and float type. The gradient of a `Packed` is an ordinary tensor."""

    @staticmethod
    def forward(call: Call, form: Form, src: Tensor) -> Tensor:
        return _convert(call._replace(src=src), form)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Call, Form, Tensor], output: Tensor) -> None:
        ctx.dtype = inputs[-1].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, reorder(grad, out_dtype=ctx.dtype)


_REORDER: _Reorder = register(_Reorder())
_BUFFERS = register(_ReorderBuffers())
_PACK = register_packing("_pack", Signature(_PackCall, without=["forms"], types={"out_dtype": "str?"}), _pack)
