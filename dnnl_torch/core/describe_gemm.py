"""From grouped_gemm's arguments to its descriptor, or to the reason why they are malformed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .chain import describe_chain
from .errors import InvalidArguments
from .products import Dynamic, Factor, GroupedGemm
from .spec import Spec
from .types import BF16, BOOL, E8M0, F32, S32, S64, DataType, data_type

Block = tuple[int, int]


def describe_grouped_gemm(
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
    out_dtype: DataType | torch.dtype | str | None,
    out: Spec | None = None,
    dynamic: Dynamic | None = None,
    tf32: bool = False,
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
        describe_factor("src", src, src_scales, src_zero_points, src_block),
        describe_factor("weight", weights, weight_scales, weight_zero_points, weight_block),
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
            raise InvalidArguments(f"{name} is {spec!r:.60}; expected a tensor")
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


def _result_shape(src: Spec, weights: Spec, offsets: Spec) -> tuple[int, ...]:
    require_rank(src, (2,), "src", "[M, K]")
    require_rank(weights, (2, 3), "weights", "[G, K, N], or [K, N] for offsets that cut K")
    require_rank(offsets, (1,), "offsets", "[G], the running ends of the groups")
    require_indices(offsets, "offsets")
    for name, spec in (("src", src), ("weights", weights)):
        if spec.type in (BOOL, E8M0):
            raise InvalidArguments(f"{name} has type {spec.type}; expected a type that can be multiplied and summed")
    (m, k), n, groups = src.shape, weights.shape[-1], offsets.shape[0]
    if weights.shape[-2] != k:
        hint = ". Pass weights stacked from nn.Linear as weights.mT" if n == k else ""
        raise InvalidArguments(
            f"weights has shape {list(weights.shape)}; expected K = {k} rows, as src has shape {list(src.shape)}{hint}"
        )
    if weights.ndim == 3:
        require_shape(offsets, weights.shape[:1], "offsets", "a running end for each of the weights' groups, [G]")
    if groups == 0:
        raise InvalidArguments("offsets is empty; expected at least one group")
    return (m, n) if weights.ndim == 3 else (groups, m, n)


def _destination(
    shape: tuple[int, ...], src: Spec, out_dtype: DataType | torch.dtype | str | None, out: Spec | None
) -> Spec:
    asked = None if out_dtype is None else data_type(out_dtype, "out_dtype")
    if out is None:
        out = Spec.dense(shape, asked or (BF16 if src.type.bits <= 8 else src.type), src.device)
    elif asked not in (None, out.type):
        raise InvalidArguments(f"out_dtype is {asked}; expected out's type, {out.type}")
    require_shape(out, shape, "out", "the result's")
    if out.type.dtype is None:
        raise InvalidArguments(f"out_dtype is {out.type}; expected a type of ordinary tensors, which reorder can pack")
    return out


def describe_factor(
    name: str, data: Spec, scales: Spec | None, zero_points: Spec | None, block: Sequence[int] | None
) -> Factor:
    """`name` is the prefix of the arguments that errors speak of."""
    if block is not None:
        if not (isinstance(block, tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
            raise InvalidArguments(f"{name}_block is {block!r}; expected two positive integers")
        if scales is None and zero_points is None:
            raise InvalidArguments(f"{name}_block is {block}; expected {name}_scales or {name}_zero_points with it")
    factor = Factor(data)
    if scales is not None:
        if not scales.type.is_float:
            raise InvalidArguments(f"{name}_scales has type {scales.type}; expected a floating-point type")
        scales, scale_block = _spread(scales, data, block, f"{name}_scales", f"{name}_block")
        factor = factor._replace(scales=scales, scale_block=scale_block)
    if zero_points is not None:
        if zero_points.type.kind != "int":
            raise InvalidArguments(f"{name}_zero_points has type {zero_points.type}; expected an integer type")
        if data.type.is_float:
            raise InvalidArguments(f"{name}_zero_points is given for {data.type} data; only integers take them")
        zero_points, zero_block = _spread(zero_points, data, block, f"{name}_zero_points", f"{name}_block")
        factor = factor._replace(zero_points=zero_points, zero_point_block=zero_block)
    return factor


def _spread(given: Spec, data: Spec, block: Sequence[int] | None, name: str, block_name: str) -> tuple[Spec, Block]:
    """Scales or zero points in data's rank, and their block. Where they repeat: data's size, stride 0 and block 1."""
    shape, strides = list(given.shape), list(given.strides)
    if given.ndim == 0:
        return given.broadcast_to(data.shape, name), (1, 1)
    blocks = [1] * data.ndim
    if given.ndim == data.ndim - 1:  # Only K is missing, and it is dimension 1 of both src and weights.
        shape.insert(1, 1)
        strides.insert(1, 0)
    elif block is not None:
        blocks[-2:] = block
    counts = [(size + step - 1) // step for size, step in zip(data.shape, blocks, strict=True)]
    if len(shape) != data.ndim or any(have != want and have != 1 for have, want in zip(shape, counts, strict=True)):
        plain = [*data.shape[:1], *data.shape[2:]]
        blocked = f"{counts} for {block_name}={block}" if block and given.ndim == data.ndim else None
        raise InvalidArguments(
            f"{name} has shape {list(given.shape)}; expected [], {plain}, or "
            + (blocked or f"a count of blocks in {data.ndim}-D along with {block_name}, as sizes are never guessed")
        )
    for dim, count in enumerate(shape):
        if count == 1:
            shape[dim], strides[dim], blocks[dim] = data.shape[dim], 0, 1
    return given._replace(shape=tuple(shape), strides=tuple(strides)), (blocks[-2], blocks[-1])
