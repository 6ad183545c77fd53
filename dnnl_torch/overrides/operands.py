"""PyTorch's conventions for operands and results: which we take, how numbers round, and how a result is laid out."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.spec import Spec, spec_of
from ..core.types import FLOAT_DTYPES, DataType, data_type
from ..problems.elementwise import broadcast_shape, memory_order
from .interception import require


def require_floats(*tensors: Tensor) -> None:
    """Integers wrap in PyTorch and saturate here, and float64 has no kernel."""
    for tensor in tensors:
        require(isinstance(tensor, Tensor) and tensor.dtype in FLOAT_DTYPES, "float32, bfloat16 or float16 tensors")
        require(tensor.numel() and tensor.device == tensors[0].device, "elements to work on, all on one device")


def number(value: float, type: DataType) -> float:
    """`value` as `type` holds it. For one that does not fit, PyTorch raises or overflows, operator by operator."""
    real = isinstance(value, (int, float)) and not isinstance(value, bool)
    require(real and (abs(value) <= type.max or math.isinf(value)), f"a number that {type} can hold")
    return float(torch.full((), float(value), dtype=type.storage, device="cpu"))


def is_dense(tensor: Tensor) -> bool:
    """Whether some order of its dimensions makes it contiguous."""
    return tensor.permute(spec_of(tensor).order).is_contiguous()


def result_of(operands: Sequence[Tensor | float], dtype: torch.dtype) -> Spec:
    """The tensor that PyTorch would allocate for an elementwise result, down to the strides of dimensions of size 1."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    specs, type, first = [spec_of(tensor) for tensor in tensors], data_type(dtype), tensors[0]
    shape = broadcast_shape({f"operand {i}": spec for i, spec in enumerate(specs)})
    if len(tensors) == len(operands) and all(tensor.shape == shape for tensor in tensors):
        for layout, order in ((torch.contiguous_format, None), (torch.channels_last, (0, 2, 3, 1))):
            if all(tensor.is_contiguous(memory_format=layout) for tensor in tensors):
                return Spec.dense(shape, type, first.device, order)
        if is_dense(first) and all(tensor.stride() == first.stride() for tensor in tensors):
            return Spec(shape, first.stride(), type, first.device)
    return Spec.dense(shape, type, first.device, memory_order([_spread(spec, shape) for spec in specs]))


def _spread(spec: Spec, shape: tuple[int, ...]) -> Spec:
    """Broadcast, but a dimension of size 1 that need not repeat keeps its stride, which may decide the order."""
    missing = len(shape) - spec.ndim
    own = zip(spec.shape, spec.strides, shape[missing:], strict=True)
    return spec._replace(shape=shape, strides=(0,) * missing + tuple(step * (have == want) for have, step, want in own))
