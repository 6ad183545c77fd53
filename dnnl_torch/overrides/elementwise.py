"""PyTorch's elementwise operators, each as an eltwise or a binary. The lambdas take aten's arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.algorithms import COMPARISONS
from ..core.spec import Spec, spec_of
from ..core.types import F32, FLOAT_DTYPES, data_type
from ..ops.binary import BINARY_OPERATOR
from ..ops.eltwise import ELTWISE_BACKWARD, ELTWISE_OPERATOR
from ..problems.elementwise import BinaryCall, Elementwise, EltwiseBackwardCall, EltwiseCall
from ..runtime.operator import PrimitiveOperator
from ..runtime.overlap import check_overlap
from .interception import Rule, Serve, planned, require
from .operands import is_dense, number, require_floats, result_of

Operand = Tensor | float


class _Call(NamedTuple):
    """An aten call as one of ours."""

    operator: PrimitiveOperator[Any, Elementwise]
    record: object
    inputs: Sequence[int]  # Where the walk's tensors are among aten's arguments.
    result: Spec


def _eltwise(x: Tensor, alg: str, alpha: float | None = None, beta: float | None = None) -> _Call:
    require_floats(x)
    alpha, beta = (None if each is None else number(each, F32) for each in (alpha, beta))
    return _Call(ELTWISE_OPERATOR, EltwiseCall(x, alg, alpha, beta), (0,), result_of([x], x.dtype))


def _clamp(x: Tensor, low: float | None = None, high: float | None = None) -> _Call:
    require_floats(x)
    require(low is not None or high is not None, "a bound")
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return _eltwise(x, "clip", *(number(bound, data_type(x.dtype)) for bound in bounds))


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> _Call:
    call = _clamp(x, low, high)
    return call._replace(result=_like(x, x.dtype))


def _like(x: Tensor, dtype: torch.dtype) -> Spec:
    require(is_dense(x), "a dense tensor")
    return Spec(tuple(x.shape), x.stride(), data_type(dtype), x.device)


def _cast(x: Tensor, *, dtype: torch.dtype | None = None, non_blocking: bool = False, **options: object) -> _Call:
    require_floats(x)
    kept = {"layout": torch.strided, "device": x.device, "pin_memory": False, "memory_format": torch.preserve_format}
    require(all(value in (None, kept[name]) for name, value in options.items()), "nothing but the type to change")
    dtype = dtype or x.dtype
    require(dtype in FLOAT_DTYPES and dtype is not x.dtype, "another float type")
    return _eltwise(x, "linear", 1, -0.0)._replace(result=_like(x, dtype))  # Only -0.0 keeps every zero's sign.


def _power(x: Tensor, exponent: float) -> _Call:
    require(exponent in (2, 3, 0.5, -0.5, -1, -2), "an exponent that treats NaN and infinities as PyTorch's does")
    return _eltwise(x, "pow", 1, exponent)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> _Call:
    require(scale == input_scale == 1, "no scales")
    return _eltwise(x, "elu", alpha)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> _Call:
    require(number(threshold, F32) >= 20, "a threshold that float32 cannot tell from none")
    return _eltwise(x, "soft_relu", beta)


def _gelu(approximate: str) -> str:
    return {"none": "gelu_erf", "tanh": "gelu_tanh"}.get(approximate, "")


def _derivative(grad: Tensor, data: Tensor, alg: str, from_dst: bool = False) -> _Call:
    require_floats(grad, data)
    require((grad.shape, grad.dtype) == (data.shape, data.dtype), "a gradient of the input's shape and type")
    call = EltwiseBackwardCall(grad, data, alg, 1.0 if alg == "swish" else 0.0, 0.0, from_dst, data.dtype)
    return _Call(ELTWISE_BACKWARD, call, (1, 0), result_of([grad, data], data.dtype))


def _common_dtype(a: Operand, b: Operand) -> torch.dtype:
    """PyTorch first copies operands to this type. We need that to change neither their values nor their strides."""
    tensors = [operand for operand in (a, b) if isinstance(operand, Tensor)]
    require(tensors, "a tensor")
    require_floats(*tensors)
    dtype = torch.result_type(a, b)
    lossless = (tensor.dtype is dtype or (dtype is torch.float32 and is_dense(tensor)) for tensor in tensors)
    require(dtype in FLOAT_DTYPES and all(lossless), "operands that promotion leaves as they are")
    return dtype


def _binary(alg: str, a: Operand, b: Operand, *, alpha: float = 1) -> _Call:
    type = data_type(dtype := _common_dtype(a, b))
    result, alpha = result_of([a, b], torch.bool if alg in COMPARISONS else dtype), number(alpha, type)
    if not isinstance(a, Tensor):
        require(alg == "sub", "a tensor first")
        return _Call(
            BINARY_OPERATOR, BinaryCall(b, None, "add", scales=(-alpha, 1.0), number=number(a, type)), (1,), result
        )
    if not isinstance(b, Tensor):
        constant = number(b, F32 if alg in ("mul", "div") else type)
        return _Call(BINARY_OPERATOR, BinaryCall(a, None, alg, scales=(1.0, alpha), number=constant), (0,), result)
    return _Call(BINARY_OPERATOR, BinaryCall(a, b, alg, scales=(1.0, alpha)), (0, 1), result)


def _where(cond: Tensor, a: Tensor, b: Tensor) -> _Call:
    require_floats(a, b)
    require(isinstance(cond, Tensor) and cond.dtype is torch.bool and cond.numel(), "a condition of bools")
    return _Call(
        BINARY_OPERATOR, BinaryCall(a, b, "select", cond), (1, 2, 0), result_of([cond, a, b], _common_dtype(a, b))
    )


def _plain(alg: str, *parameters: float) -> Callable[..., _Call]:
    return lambda x: _eltwise(x, alg, *parameters)


_ALSO_IN_PLACE: dict[str, Callable[..., _Call]] = {
    **{name: _plain(name) for name in ("abs", "exp", "log", "round", "sqrt", "tanh")},
    **{name: _plain(name) for name in ("hardsigmoid", "hardswish", "mish", "sigmoid", "silu")},
    "neg": _plain("linear", -1, -0.0),
    "reciprocal": _plain("pow", 1, -1),
    "rsqrt": _plain("pow", 1, -0.5),
    "clamp": _clamp,
    "clamp_min": _clamp,  # And so relu.
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "elu": _elu,
    "gelu": lambda x, *, approximate="none": _eltwise(x, _gelu(approximate)),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, slope=0.01: _eltwise(x, "relu", slope),
    **{f"{alg}.Tensor": functools.partial(_binary, alg) for alg in ("add", "sub", "mul", "div")},
}
_OTHERS: dict[str, Callable[..., _Call]] = {
    "_to_copy": _cast,
    "pow.Tensor_Scalar": _power,
    "softplus": _softplus,
    "maximum": functools.partial(_binary, "max"),
    "minimum": functools.partial(_binary, "min"),
    **{f"{alg}.{other}": functools.partial(_binary, alg) for alg in COMPARISONS for other in ("Tensor", "Scalar")},
    "where.self": _where,
    "gelu_backward": lambda grad, x, *, approximate="none": _derivative(grad, x, _gelu(approximate)),
    "mish_backward": lambda grad, x: _derivative(grad, x, "mish"),
    "silu_backward": lambda grad, x: _derivative(grad, x, "swish"),
    "sigmoid_backward": lambda grad, y: _derivative(grad, y, "logistic", from_dst=True),
    "tanh_backward": lambda grad, y: _derivative(grad, y, "tanh", from_dst=True),
}


def _allocating(translate: Callable[..., _Call], *args: Tensor, **kwargs: object) -> Serve:
    operator, record, inputs, result = translate(*args, **kwargs)
    allocate, run = result.allocator(), planned(operator, record, result)

    def serve(*args: Tensor) -> Tensor:
        run(dst := allocate(), *[args[position] for position in inputs])
        return dst

    return serve


def _in_place(translate: Callable[..., _Call], *args: Tensor, **kwargs: object) -> Serve:
    operator, record, inputs, result = translate(*args, **kwargs)
    require(inputs[0] == 0 and spec_of(args[0]).type is result.type, "a result of the destination's type")
    run = planned(operator, record, args[0])

    def serve(*args: Tensor) -> Tensor:
        tensors = [args[position] for position in inputs]
        check_overlap("override", dst := tensors[0], {"other": tensors[-1]}, in_place=["other"])
        run(dst, *tensors)
        return dst

    return serve


def _in_place_name(name: str) -> str:
    operator, dot, overload = name.partition(".")
    return f"{operator}_{dot}{overload}"


RULES: dict[str, Rule] = {
    **{name: functools.partial(_allocating, translate) for name, translate in (_ALSO_IN_PLACE | _OTHERS).items()},
    **{_in_place_name(name): functools.partial(_in_place, translate) for name, translate in _ALSO_IN_PLACE.items()},
}
