"""grouped_gemm: the public function and its operators."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ordered
from ..core.chain import PostOp, encode
from ..core.dispatch import Primitive, Run
from ..core.errors import InvalidArguments
from ..core.types import data_type
from ..layout import packed
from ..layout.packed import Packed
from ..problems.grouped_gemm import describe_grouped_gemm
from ..problems.products import GroupedGemm
from ..runtime import replay
from ..runtime.autograd import define_node
from ..runtime.operator import allows_tf32, can_skip_dispatcher, define
from ..runtime.out import check_overlap, define_out, name_operands, refuse_autograd
from ..runtime.shortcut import Shortcut
from . import factors
from .gradients import grouped_gemm as gemm_gradients
from .gradients.grouped_gemm import Call
from .reorder import reorder

_PRIMITIVE = Primitive("grouped_gemm", describe_grouped_gemm, ordered.GROUPED_GEMM)
_NO_CHAIN = encode(())


def grouped_gemm(
    src: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    src_scales: Tensor | None = None,
    weight_scales: Tensor | None = None,
    src_zero_points: Tensor | None = None,
    weight_zero_points: Tensor | None = None,
    src_block: tuple[int, int] | None = None,
    weight_block: tuple[int, int] | None = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of src's rows by its own matrix, add its bias, and finish with `post_ops`.

    src is [M, K], weights [G, K, N] in any strides or `Packed`, and offsets [G] the groups' running ends. Rows from
    the last offset on come out zero. With weights [K, N] the offsets cut K instead, and the result is [G, M, N].
    """
    chain = _NO_CHAIN if type(post_ops) is tuple and not post_ops else _encode(post_ops)
    dtype = None if out_dtype is None else _result_dtype(out_dtype, out)
    x, x_form, w, w_form = src, "", weights, ""
    if type(src) is Packed:
        x, src_scales, src_zero_points, x_form = _unwrap("src", src, src_scales, src_zero_points, src_block)
    if type(weights) is Packed:
        unwrapped = _unwrap("weight", weights, weight_scales, weight_zero_points, weight_block)
        w, weight_scales, weight_zero_points, w_form = unwrapped
    tensors = x, w, offsets, bias, src_scales, weight_scales, src_zero_points, weight_zero_points
    arguments = *tensors, src_block, weight_block, *chain, dtype, x_form, w_form
    if out is not None:
        return _write_into(out, arguments)
    return packed.refuse_gradient(_multiply(arguments), src, weights) if x_form or w_form else _multiply(arguments)


def _encode(post_ops: Sequence[PostOp]) -> tuple[Any, ...]:
    words, operands, params = encode(post_ops)
    return words, operands and [factors.ordinary(operand) for operand in operands], params


def _result_dtype(out_dtype: torch.dtype | str, out: Tensor | None) -> torch.dtype | None:
    type = data_type(out_dtype, "grouped_gemm: out_dtype")
    if isinstance(out, Packed):
        if type.name != out.data_type:
            raise InvalidArguments(f"grouped_gemm: out_dtype is {type}; expected out's type, {out.data_type}")
    elif type.dtype is None:
        raise InvalidArguments(f"grouped_gemm: out_dtype is {type}; only a Packed holds that, so give one as out")
    return type.dtype


def _unwrap(name: str, given: Packed, scales: Any, zero_points: Any, block: Any) -> tuple[Tensor, Any, Any, str]:
    own = packed.parts(given)
    if own[1] is None and own[2] is None:
        return own[0], scales, zero_points, own[3]
    if scales is not None or zero_points is not None or block is not None:
        raise InvalidArguments(
            f"grouped_gemm: {name}_scales, {name}_zero_points or {name}_block is given for a Packed that has its own"
        )
    return own


def _split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Any]:
    """A `Call`'s tensors, and the rest. Numbers go by their bits, which tell 0.0 from -0.0 and match a NaN."""
    operands, params = arguments[11:13]
    if params is None or torch.compiler.is_compiling():
        return (*arguments[:8], *(operands or ())), (arguments[8:11], arguments[13:])
    return (*arguments[:8], *(operands or ())), (arguments[8:11], arguments[13:], array("d", params).tobytes())


def _multiply(arguments: Sequence[Any]) -> Tensor:
    """`arguments` are all of a `Call`'s."""
    tensors, attributes = _split(arguments) if arguments[10] else (arguments[:8], arguments[8:])
    return _SHORTCUT.call(arguments, tensors, attributes)


def _write_into(out: Tensor, arguments: Sequence[Any]) -> Tensor:
    (tensors, attributes), key = _split(arguments), None
    inputs = [tensor for tensor in tensors if tensor is not None]
    if replay.is_eager():
        key, run = replay.find((_write, attributes, allows_tf32(tensors[0]), *map(type, tensors)), out, inputs)
        if run:
            run(out, *arguments[:8], arguments[11] or ())
            return out
    if any(isinstance(value, Packed) for value in arguments):
        return _write_into(out, tuple([factors.ordinary(value) for value in arguments]))
    refuse_autograd("grouped_gemm", out, inputs)
    if isinstance(out, Packed):
        wide = {"f64": torch.float64, "s32": torch.int32}.get(out.data_type) if out.scales is None else None
        return reorder(_multiply(Call(*arguments)._replace(out_dtype=wide or torch.float32)), out=out)
    if not all(isinstance(tensor, Tensor) for tensor in inputs):
        _describe(*arguments)  # It says which.
    _write(out, inputs, *arguments)
    if key and can_skip_dispatcher(out, *inputs):
        replay.keep(key, out, inputs, _prepare_out(out, Call(*arguments))[1])
    return out


def _describe(*given: Any) -> GroupedGemm:
    return _PRIMITIVE.describe(None, False, *Call(*given))


def _prepare(*arguments: Any) -> Run:
    plan = _PRIMITIVE.plan(None, allows_tf32(arguments[0]), *arguments)
    allocate, multiply = plan.problem.dst.allocator(), plan.run

    def run(*arguments: Any) -> Tensor:
        dst = allocate()
        multiply(dst, *arguments[:8], arguments[11] or ())
        return dst

    return factors.unblocking(run, {0: arguments[-2], 1: arguments[-1]})


def _kernel(*given: Any) -> Tensor:
    call = Call(*given)
    return _prepare(*call)(*call)


def _prepare_out(out: Tensor, call: Call) -> tuple[GroupedGemm, Run]:
    plan = _PRIMITIVE.plan(out, allows_tf32(call.src), *call)
    return plan.problem, factors.unblocking(plan.run, {1: call.src_form, 2: call.weight_form})


def _kernel_out(out: Tensor, *given: Any) -> None:
    problem, run = _prepare_out(out, call := Call(*given))
    operands = name_operands(call.post_operands)
    by_group = [step.per_group and not i for step in problem.chain for i in range(len(step.operands))]
    others = {name: operands.pop(name) for name, flag in zip(list(operands), by_group, strict=True) if flag}
    check_overlap("grouped_gemm", out, operands, dict(zip(Call._fields, call[:8], strict=False)) | others)
    run(out, *call[:8], call.post_operands or ())


def _flops(*shapes: Any) -> int:
    call = Call(*shapes)
    (m, k), n = factors.shape_of(shapes[0], call.src_form), factors.shape_of(shapes[1], call.weight_form)[-1]
    return 2 * m * k * n


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return gemm_gradients.differentiate(_multiply, ctx, grad)


def _define(name: str, arguments: str) -> Run:
    return define(
        f"{name}({arguments}) -> Tensor",
        _kernel,
        lambda *given: _describe(*given).dst.empty(),
        gemm_gradients.remember,
        _gradients,
        autocast=("src", "weights", "bias"),
        flops=_flops,
    )


def _operator(*given: Any) -> Tensor:
    arguments = [factors.ordinary(value) for value in given]
    return _WITH_FORMS(*arguments) if arguments[-2] or arguments[-1] else _OPERATOR(*arguments[:-2])


_PUBLIC = (
    "Tensor src, Tensor weights, Tensor offsets, Tensor? bias=None, Tensor? src_scales=None, "
    "Tensor? weight_scales=None, Tensor? src_zero_points=None, Tensor? weight_zero_points=None, int[]? src_block=None, "
    'int[]? weight_block=None, str post_ops="", Tensor[]? post_operands=None, float[]? post_params=None, '
    "ScalarType? out_dtype=None"
)
_PRIVATE = f'{_PUBLIC}, str src_form="", str weight_form=""'
_OPERATOR, _WITH_FORMS = _define("grouped_gemm", _PUBLIC), _define("_grouped_gemm", _PRIVATE)
_SHORTCUT = Shortcut(_operator, _describe, _prepare, define_node("grouped_gemm", gemm_gradients.remember, _gradients))
_write = define_out(
    "grouped_gemm",
    _PRIVATE,
    _kernel_out,
    lambda out, *given: _PRIMITIVE.describe(out, False, *Call(*given)),
    flops=lambda out, *shapes: _flops(*shapes),
)
