"""grouped_gemm's call and descriptor, and the way from one to the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.chain import NO_CHAIN, Chain, EncodedChain, describe_chain
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import BF16, E8M0, F32, data_type
from ..formats.format import Dynamic
from ..formats.stored import Stored
from .checks import given, require_factor, require_indices, require_rank, require_shape, require_tensors
from .factor import Factor, activations_of, describe_factor, logical_data


class GroupedGemmCall(NamedTuple, Generic[T]):
    src: Stored[T]
    weights: Stored[T]
    offsets: Annotated[T | None, "Tensor"]  # None only where matmul runs a plan.
    bias: T | None = None
    src_block: Sequence[int] | None = None
    weight_block: Sequence[int] | None = None
    chain: EncodedChain[T] = NO_CHAIN
    out_dtype: torch.dtype | None = None


class GemmSizes(NamedTuple):
    groups: int
    m: int
    k: int
    n: int


@dataclass(frozen=True)
class GroupedGemm:
    """src [M, K] times weights [G, K, N] gives dst [M, N]. With weights [K, N], offsets cut K and dst is [G, M, N].

    A plan runs as run(dst, call), with a `GroupedGemmCall` of which it reads only the tensors' addresses: their specs
    here say how to read them. It writes all of dst and checks the offsets. No size is past the limits of checks.py.
    """

    src: Factor
    weights: Factor
    offsets: Spec | None  # None is one group with all the rows.
    dst: Spec
    bias: Spec | None = None
    chain: Chain = ()
    dynamic: Dynamic | None = None
    tf32: bool = False

    @property
    def ragged_k(self) -> bool:
        return self.weights.data.ndim == 2

    @property
    def sizes(self) -> GemmSizes:
        (m, k), n = self.src.data.shape, self.dst.shape[-1]
        return GemmSizes(self.offsets.shape[0] if self.offsets else 1, m, k, n)

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return self.src.data.numel * self.dst.shape[-1]

    def info(self) -> verbose.Info:
        src, weights = self.src, self.weights
        attributes = (
            verbose.attribute("scales", src0=src.scales, wei=weights.scales),
            verbose.attribute("zero-points", src0=src.zero_points, wei=weights.zero_points),
            verbose.post_ops(self.chain),
        )
        tensors = verbose.tensors(src=src.data, wei=weights.data, bia=self.bias, dst=self.dst)
        return verbose.Info(tensors, verbose.dims(src.data, weights.data), " ".join(filter(None, attributes)))


def describe_grouped_gemm(call: GroupedGemmCall[Spec], context: Context) -> GroupedGemm:
    required = {"src": call.src.data, "weights": call.weights.data, "offsets": call.offsets}
    require_tensors(required | given(bias=call.bias, out=context.out))
    assert call.offsets
    src, weights = logical_data(call.src, "src"), logical_data(call.weights, "weights")
    shape, groups = _result_shape(src, weights, call.offsets), call.offsets.shape[0]
    if weights.ndim == 2:
        _refuse_extras(call)
    if call.bias is not None:
        require_shape(call.bias, (groups, shape[-1]), "bias", "[G, N]")
    dst = describe_result(shape, src, call.out_dtype, context.out)
    is_plain_float = src.type.is_float and src.type.bits > 8 and not call.src.tables()
    return GroupedGemm(
        describe_factor("src", call.src, src, call.src_block),
        describe_factor("weight", call.weights, weights, call.weight_block),
        call.offsets,
        dst,
        call.bias,
        describe_chain(call.chain, dst, groups),
        activations_of(call.weights) if is_plain_float else None,
        context.tf32 and src.type is F32,
    )


def _refuse_extras(call: GroupedGemmCall[Spec]) -> None:
    extras = [
        *given(bias=call.bias),
        *(f"src_{name}" for name in call.src.tables()),
        *(f"weight_{name}" for name in call.weights.tables()),
    ]
    if extras or call.chain.post_ops:
        raise InvalidArguments(
            f"{next(iter(extras), 'post_ops')} is given; with 2-D weights the offsets cut K, and that form takes no "
            "bias, scales, zero points or post-ops"
        )


def _result_shape(src: Spec, weights: Spec, offsets: Spec) -> tuple[int, ...]:
    require_rank(src, (2,), "src", "[M, K]")
    require_rank(weights, (2, 3), "weights", "[G, K, N], or [K, N] for offsets that cut K")
    require_rank(offsets, (1,), "offsets", "[G], the running ends of the groups")
    require_indices(offsets, "offsets")
    (m, k), n, groups = src.shape, weights.shape[-1], offsets.shape[0]
    if weights.shape[-2] != k:
        hint = ". Pass weights stacked from nn.Linear as weights.mT" if n == k else ""
        raise InvalidArguments(
            f"weights has shape {list(weights.shape)}; expected K = {k} rows, as src has shape {list(src.shape)}{hint}"
        )
    if weights.ndim == 3:
        require_shape(offsets, weights.shape[:1], "offsets", "a running end for each of the weights' groups, [G]")
    require_factor(src, "src", groups)
    require_factor(weights, "weights", groups)
    return (m, n) if weights.ndim == 3 else (groups, m, n)


def describe_result(shape: tuple[int, ...], src: Spec, out_dtype: torch.dtype | None, out: Spec | None) -> Spec:
    asked = None if out_dtype is None else data_type(out_dtype, "out_dtype")
    if out is None:
        out = Spec.dense(shape, asked or (BF16 if src.type.bits <= 8 else src.type), src.device)
    elif asked not in (None, out.type):
        raise InvalidArguments(f"out_dtype is {asked}; expected out's type, {out.type}")
    require_shape(out, shape, "out", "the result's")
    if out.type is E8M0:
        raise InvalidArguments("out_dtype is e8m0; expected a type for values, as that one holds only scales")
    return out
