"""From grouped_gemm's arguments to its descriptor, or to the reason why they are malformed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..core.chain import describe_chain
from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import BF16, BOOL, E8M0, F32, S32, S64, data_type
from .factor import MAX_SIZE, describe_factor, locate
from .products import GroupedGemm

MAX_GROUPS = 2**16 - 1


def describe_grouped_gemm(
    out: Spec | None,
    tf32: bool,
    src: Spec,
    weights: Spec,
    offsets: Spec,
    bias: Spec | None,
    src_scales: Spec | None,
    weight_scales: Spec | None,
    src_zero_points: Spec | None,
    weight_zero_points: Spec | None,
    src_block: Sequence[int] | None,
    weight_block: Sequence[int] | None,
    post_ops: str,
    post_operands: Sequence[Spec] | None,
    post_params: Sequence[float] | None,
    out_dtype: torch.dtype | None,
    src_form: str,
    weight_form: str,
) -> GroupedGemm:
    extras = {
        "bias": bias,
        "src_scales": src_scales,
        "weight_scales": weight_scales,
        "src_zero_points": src_zero_points,
        "weight_zero_points": weight_zero_points,
    }
    given = {name: spec for name, spec in extras.items() if spec is not None}
    require_tensors(src=src, weights=weights, offsets=offsets, **given, **({} if out is None else {"out": out}))
    src, own_src_block, _ = locate(src, src_form, "src")
    weights, own_weight_block, dynamic = locate(weights, weight_form, "weights")
    shape = _result_shape(src, weights, offsets)
    groups, cuts_k = offsets.shape[0], weights.ndim == 2
    if cuts_k and (given or post_ops):
        raise InvalidArguments(
            f"{next(iter(given), 'post_ops')} is given; with 2-D weights the offsets cut K, and that form takes no "
            "bias, scales, zero points or post-ops"
        )
    if bias is not None:
        require_shape(bias, (groups, shape[-1]), "bias", "[G, N]")
    dst = _destination(shape, src, out_dtype, out)
    return GroupedGemm(
        describe_factor("src", src, src_scales, src_zero_points, own_src_block or src_block),
        describe_factor("weight", weights, weight_scales, weight_zero_points, own_weight_block or weight_block),
        offsets,
        dst,
        bias,
        describe_chain(post_ops, post_operands, post_params, dst, groups),
        dynamic if src.type.is_float and src.type.bits > 8 and src_scales is None else None,
        tf32 and src.type is F32,
    )


def require_tensors(**arguments: Any) -> None:
    """Each is a tensor on the device of the first."""
    first = next(iter(arguments.values()))
    for name, spec in arguments.items():
        if not isinstance(spec, Spec):
            shown = "a list" if isinstance(spec, tuple) else f"{spec!r:.60}"
            raise InvalidArguments(f"{name} is {shown}; expected a tensor")
        spec.require_device(first.device, name)


def require_shape(spec: Spec, shape: tuple[int, ...], argument: str, letters: str) -> None:
    if spec.shape != shape:
        cured = spec.ndim == len(shape) == 3 and spec.mT.shape == shape
        hint = f". Pass weights stacked from nn.Linear as {argument}.mT" if cured else ""
        raise InvalidArguments(f"{argument} has shape {list(spec.shape)}; expected {letters} = {list(shape)}{hint}")


def require_rank(spec: Spec, ranks: tuple[int, ...], argument: str, letters: str) -> None:
    if spec.ndim not in ranks:
        raise InvalidArguments(f"{argument} has shape {list(spec.shape)}; expected {letters}")


def require_indices(spec: Spec, argument: str) -> None:
    if spec.type not in (S32, S64):
        raise InvalidArguments(f"{argument} has type {spec.type}; expected int32 or int64")


def require_groups(groups: int) -> None:
    if isinstance(groups, int) and not 0 < groups <= MAX_GROUPS:
        raise InvalidArguments(f"there are {groups} groups; expected from 1 to the limit of {MAX_GROUPS}")


def require_factor(spec: Spec, argument: str, groups: int) -> None:
    """Of a type that products take, and within the limits. A symbolic size is checked when the call runs."""
    if spec.type in (BOOL, E8M0):
        raise InvalidArguments(f"{argument} has type {spec.type}; expected a type that can be multiplied and summed")
    require_groups(groups)
    if any(isinstance(size, int) and size > MAX_SIZE for size in spec.shape):
        raise InvalidArguments(f"{argument} has shape {list(spec.shape)}; the limit is {MAX_SIZE} in each dimension")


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


def _destination(shape: tuple[int, ...], src: Spec, out_dtype: torch.dtype | None, out: Spec | None) -> Spec:
    asked = None if out_dtype is None else data_type(out_dtype, "out_dtype")
    if out is None:
        out = Spec.dense(shape, asked or (BF16 if src.type.bits <= 8 else src.type), src.device)
    elif asked not in (None, out.type):
        raise InvalidArguments(f"out_dtype is {asked}; expected out's type, {out.type}")
    require_shape(out, shape, "out", "the result's")
    if out.type is E8M0:
        raise InvalidArguments("out_dtype is e8m0; expected a type for values, as that one holds only scales")
    return out
