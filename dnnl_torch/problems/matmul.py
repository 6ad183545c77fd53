"""matmul's call. Its descriptor is the grouped GEMM's, with one group and no offsets."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Generic

import torch
from typing_extensions import NamedTuple

from ..core.chain import NO_CHAIN, EncodedChain, describe_chain
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import F32
from ..formats.stored import Stored
from .checks import given, require_factor, require_floats, require_rank, require_shape, require_tensors
from .factor import Factor, activations_of, describe_factor, logical_data
from .grouped_gemm import GroupedGemm, describe_result


class MatmulCall(NamedTuple, Generic[T]):
    src: T
    weights: Stored[T]
    bias: T | None = None
    chain: EncodedChain[T] = NO_CHAIN
    out_dtype: torch.dtype | None = None


def describe_matmul(call: MatmulCall[Spec], context: Context) -> GroupedGemm:
    """An operand whose leading dimensions cannot be seen as one is described as the dense copy that replaces it."""
    src = call.src
    require_tensors({"src": src, "weights": call.weights.data} | given(bias=call.bias, out=context.out))
    require_floats(src, "src")
    weights = logical_data(call.weights, "weights")
    require_rank(weights, (2,), "weights", "[K, N]")
    if src.shape[-1:] != weights.shape[:1]:
        hint = ". Pass an nn.Linear's weights as weights.mT" if src.shape[-1:] == weights.shape[1:] else ""
        raise InvalidArguments(
            f"src has shape {list(src.shape)}; expected [..., {weights.shape[0]}], "
            f"as weights has shape {list(weights.shape)}{hint}"
        )
    if call.bias is not None:
        require_shape(call.bias, weights.shape[1:], "bias", "[N]")
    dst = describe_result((*src.shape[:-1], weights.shape[1]), src, call.out_dtype, context.out)
    if (dst_rows := as_rows(dst)) is None:
        raise InvalidArguments(
            f"out has strides {list(dst.strides)}; expected leading dimensions that can be viewed as one"
        )
    src_rows = _as_rows_or_copy(src)
    require_factor(src_rows, "src", 1)
    require_factor(weights, "weights", 1)
    factor = describe_factor("weights", call.weights, weights)
    return GroupedGemm(
        Factor(src_rows),
        Factor._make(_as_one_group(field) if isinstance(field, Spec) else field for field in factor),
        None,
        dst_rows,
        call.bias and _as_one_group(call.bias),
        tuple(
            step._replace(operands=tuple(map(_as_rows_or_copy, step.operands)))
            for step in describe_chain(call.chain, dst)
        ),
        activations_of(call.weights),
        context.tf32 and src.type is F32,
    )


def as_rows(spec: Spec) -> Spec | None:
    """The same memory as a matrix, if its leading dimensions step evenly."""
    *leading, (columns, column_stride) = zip(spec.shape, spec.strides, strict=True)
    moving = [(size, stride) for size, stride in leading if size != 1]
    steps_evenly = all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(moving))
    if not steps_evenly and spec.numel:
        return None
    row_stride = moving[-1][1] if moving else columns * column_stride
    return spec._replace(shape=(math.prod(spec.shape[:-1]), columns), strides=(row_stride, column_stride))


def _as_rows_or_copy(spec: Spec) -> Spec:
    return as_rows(spec) or Spec.dense((math.prod(spec.shape[:-1]), spec.shape[-1]), spec.type, spec.device)


def _as_one_group(spec: Spec) -> Spec:
    """Nothing steps by the new stride, but TMA wants one that a larger tensor could have."""
    extent = functools.reduce(
        torch.sym_max, [size * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    )
    return spec._replace(shape=(1, *spec.shape), strides=(extent, *spec.strides))
