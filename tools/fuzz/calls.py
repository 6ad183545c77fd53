"""A random valid call of each operator."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.core.chain import PostOp
from dnnl_torch.layout import tags

from ..accuracy import SETTINGS
from .draw import FLOATS, FP8, POWERS, Draw
from .weights import SCHEMES, some_weights

BYTES = [torch.int8, torch.uint8]
ACTIVATIONS = ["swiglu", "swiglu", "geglu", "reglu", "swiglu_oai", "gelu", "relu", "relu2", "silu"]
UNGATED = ACTIVATIONS[-4:]

Argument = Tensor | torch.dtype | str | float | tuple[float, ...] | list[PostOp] | dt.Compensation | None
Options = dict[str, Argument]


class Call(NamedTuple):
    """Results must be equal, or with `slack`, within one rounding and that share of a size.

    The size is max(1, |expected|) for each element, or if `sums` is set the largest in the result.
    """

    run: partial[Tensor | tuple[Tensor, Tensor]]
    slack: float = 0.0
    sums: bool = False
    leaves: Sequence[Tensor] = ()  # Their gradients count as results.


def _destination(draw: Draw, shape: Sequence[int], dtype: torch.dtype) -> Options:
    return {"out": draw.tensor(shape, dtype)} if draw.chance(0.4) else {"out_dtype": dtype}


def _finish(
    draw: Draw, function: Callable[..., Tensor], src: Tensor, *arguments: Argument, **options: Argument
) -> Call:
    """With a chain, whose last step may be any algorithm, and a destination."""
    shape = torch.broadcast_shapes(*(each.shape for each in (src, *arguments) if isinstance(each, Tensor)))
    chain, dtype = draw.chain(shape), src.dtype if draw.chance(0.5) else draw.dtype()
    smooth = dtype is not torch.bool and draw.chance(0.3)
    if smooth:
        setting = draw.choice(SETTINGS)
        chain.append(post.eltwise(*setting._replace(beta=abs(setting.beta))))  # A pole would show the sign of a zero.
    options |= {"out": src} if src.shape == shape and dtype is src.dtype and draw.chance(0.15) else {}
    options |= {} if "out" in options else _destination(draw, shape, dtype)
    return Call(partial(function, src, *arguments, post_ops=chain, **options), 1e-5 * smooth)


def eltwise(draw: Draw) -> Call:
    shape = draw.shape()
    if draw.chance(0.7):
        return _finish(draw, dt.eltwise, draw.tensor(shape), *draw.exact_eltwise())
    setting = draw.choice(SETTINGS)
    if draw.chance(0.6):
        return Call(partial(dt.eltwise, draw.tensor(shape, draw.choice(FLOATS)), *setting), 1e-5)
    src = draw.view(torch.randn(shape, generator=draw.generator) * 3).requires_grad_()
    return Call(partial(dt.eltwise, src, *setting), 1e-4, leaves=[src])


def binary(draw: Draw) -> Call:
    shape, alg, dtype = draw.shape(), draw.binary(), draw.dtype()
    first, second = draw.tensor(shape, dtype), draw.operand(shape, dtype if draw.chance(0.6) else draw.dtype())
    options: Options = {"cond": draw.operand(shape, torch.bool)} if alg == "select" else {}
    options |= {"scales": (draw.choice(POWERS), draw.choice(POWERS))} if draw.chance(0.15) else {}
    operands = draw.choice([(first, second), (first, second), (second, first), (first, draw.choice(POWERS))])
    return _finish(draw, dt.binary, *operands, alg, **options)


def _scaling(draw: Draw, shape: list[int], is_integer: dict[str, bool]) -> Options:
    """`is_integer` is for the sides "src" and "dst"."""
    block = (draw.choice([1, 4, 32]), draw.choice([1, 3, 16, 32])) if len(shape) > 1 and draw.chance(0.4) else None
    counts = [
        math.ceil(full / size) for full, size in zip(shape, [1] * (len(shape) - 2) + [*(block or ())], strict=False)
    ]
    options: Options = {}
    for side, integer in is_integer.items():
        table = [draw.choice([1, count, count]) for count in (counts if block else shape)] if draw.chance(0.8) else []
        if draw.chance(0.6):
            scales = torch.rand(table, generator=draw.generator) + 0.1
            options[f"{side}_scales"] = draw.view(scales.to(draw.choice(FLOATS)))
        if integer and draw.chance(0.4):
            options[f"{side}_zero_points"] = draw.view(torch.randint(0, 8, table, generator=draw.generator).int())
    return options | {"block": block} if options else {}


def reorder(draw: Draw) -> Call:
    def stored_type() -> torch.dtype | str:
        return draw.choice(["s4", "u4", "f4_e2m1", "e8m0"]) if draw.chance(0.15) else draw.dtype()

    def is_integer(type: torch.dtype | str) -> bool:
        return type in ("s4", "u4", torch.int32, *BYTES)

    def laid_out(values: Tensor, type: torch.dtype | str, **options: Argument) -> Tensor:
        with dt.using("ref"):
            while _padded_size(tag := draw.tag(len(shape)), shape) > 16 * draw.elements:
                pass
            return dt.reorder(values, tag, out_dtype=type, **options)

    shape, source = draw.shape((1, 2, 2, 3, 3, 4, 4, 5)), stored_type()
    target = source if draw.chance(0.4) else stored_type()
    src = draw.packed(laid_out(draw.values(shape, source if isinstance(source, torch.dtype) else FLOATS[0]), source))
    options = _scaling(draw, shape, {"src": is_integer(source), "dst": is_integer(target)}) if draw.chance(0.4) else {}
    options |= {"post_ops": draw.chain(shape)} if draw.chance(0.2) else {}
    masks = [draw.choice([0, 1, 2, 3, 5]) % (1 << len(shape)) for _ in range(2)]
    sums = dt.Compensation(*masks, draw.choice([1.0, 0.5])) if target is torch.int8 and any(masks) else None
    out = laid_out(torch.ones(shape), target, compensation=sums)
    return Call(partial(dt.reorder, src, out=draw.packed(out, junk=True), **options))


def _padded_size(tag: str, shape: Sequence[int]) -> int:
    return math.prod(tags.parse(tag, len(shape)).padded(tuple(shape)))


def _groups(draw: Draw) -> int:
    return min(draw.choice([1, 2, 3, 4, 8, 33]), 2 + draw.elements // 500)


def _sides(draw: Draw, groups: int) -> list[int]:
    """Two dimensions of each group's weights, more often than not as real models have them."""
    sides = draw.shape([2], 4 * draw.elements // groups)
    return [max(size // 32 * 32, 32) for size in sides] if draw.chance(0.6) else sides


def _factors(draw: Draw, src: Tensor, weights: Tensor) -> Options:
    """Scales and zero points for 8-bit operands."""
    (m, k), (groups, _, n), options = src.shape, weights.shape, {}
    depth, width = draw.choice([None, None, (32, 1), (128, 128), (128, 1)]) or (0, 0)
    tables = {"src": [m], "weight": [groups, n]}
    if depth:
        tables = {"src": [m, math.ceil(k / depth)], "weight": [groups, math.ceil(k / depth), math.ceil(n / width)]}
    for (side, table), data, block in zip(tables.items(), (src, weights), ((1, depth), (depth, width)), strict=True):
        if data.itemsize == 1 and draw.chance(0.8):
            options[f"{side}_scales"] = draw.powers(table if depth or draw.chance(0.8) else [])
            options |= {f"{side}_block": block} if depth else {}
            if data.dtype in BYTES and draw.chance(0.3):
                options[f"{side}_zero_points"] = draw.tensor(table, data.dtype)
    return options


def _scaled_rows(draw: Draw, src: Tensor, dtype: torch.dtype) -> Options:
    """For rows that come quantized, scales that fill an f32, so that a kernel in a narrower type has to round."""
    if src.itemsize > 1:
        return {}
    (m, k), depth = src.shape, draw.choice([32, 128])
    scales = torch.rand(m, math.ceil(k / depth), generator=draw.generator) + 0.5
    return {"src_scales": draw.view(scales), "src_block": (1, depth), "out_dtype": dtype}


def grouped_gemm(draw: Draw) -> Call:
    draw.tame, groups, dtype = True, _groups(draw), draw.choice(FLOATS)
    k, n = _sides(draw, groups)
    most = max(min(draw.choice([2, 20, 300]), 4 * draw.elements // max(k, n, 1) // groups), 1)
    ends = list(itertools.accumulate(draw.randint(0, most) * draw.chance(0.8) for _ in range(groups)))
    m, form = ends[-1] + draw.choice([0, 0, 1, 70]), draw.choice(["plain", "cuts k", "trains", "8 bits", "scheme"])
    offsets = draw.view(torch.tensor(ends, dtype=draw.choice([torch.int32, torch.int64])), gaps=0.05)

    types = [dtype, dtype]
    if form == "8 bits":
        types = draw.choice([[draw.choice(BYTES), torch.int8], [draw.choice(FP8), FP8[0]], [dtype, draw.choice(BYTES)]])
    if form == "scheme" and draw.chance(0.3):
        types[0] = draw.choice([torch.int8, FP8[0]])
    rows = draw.values([m, k], types[0])
    if types[0] is dtype:
        rows = draw.sprinkled(rows, [math.nan, math.inf], 2 * (form in ("plain", "cuts k") and draw.chance(0.3)))
        rows[ends[-1] :] = math.nan
    src = draw.view(rows, draw.choice([(1, 0), (1, 0), (1, 0), (0, 1)]), gaps=0.1)
    if form == "cuts k":
        return Call(partial(dt.grouped_gemm, src.T, draw.tensor([m, n], dtype, gaps=0.1), offsets))

    weights = some_weights(
        draw, draw.values([groups, k, n], types[1]), draw.choice(SCHEMES) if form == "scheme" else None
    )
    bias = draw.tensor([groups, n], draw.choice([dtype, torch.float32])) if draw.chance(0.4) else None
    run = partial(dt.grouped_gemm, src, weights, offsets, bias)
    if form == "trains":
        return Call(run, leaves=[each.requires_grad_() for each in (src, weights, bias) if each is not None])
    if form == "scheme":
        return Call(partial(run, **_scaled_rows(draw, src, dtype)), 0.03, sums=True)
    options = _factors(draw, src, weights) | _destination(draw, [m, n], draw.choice([dtype, dtype, draw.dtype()]))
    return Call(partial(run, post_ops=draw.chain([m, n], groups), **options), 1e-7)


def matmul(draw: Draw) -> Call:
    draw.tame, dtype, (k, n) = True, draw.choice(FLOATS), _sides(draw, 1)
    rows = draw.shape((0, 1, 1, 1, 2, 3), max(min(draw.choice([1, 8, 300]), 4 * draw.elements // max(k, n, 1)), 1))
    src, scheme = draw.tensor([*rows, k], dtype, gaps=0.1), draw.choice(SCHEMES) if draw.chance(0.7) else None
    weights = some_weights(draw, draw.values([k, n], dtype), scheme)
    bias = draw.tensor([n], draw.choice([dtype, torch.float32])) if draw.chance(0.4) else None
    trainable = [each for each in (src, None if scheme else weights, bias) if each is not None]
    leaves = [each.requires_grad_() for each in trainable] if draw.chance(0.4) else []
    return Call(partial(dt.matmul, src, weights, bias), 0.03 if scheme else 0, bool(scheme), leaves)


def _lora(draw: Draw, dtype: torch.dtype, groups: int, k: int, n: int, step: float) -> tuple[Tensor, Tensor, float]:
    rank, dtype = draw.choice([1, 2, 8, 16, 33]), draw.choice([dtype, torch.float32])
    a, b = draw.values([groups, k, rank], dtype) * step, draw.values([groups, rank, n], dtype) / 8
    return draw.view(a, gaps=0.1), draw.view(b, gaps=0.1), draw.choice([0.25, 0.5, -1.0])


def moe(draw: Draw) -> Call:
    draw.tame, groups, dtype = True, _groups(draw), draw.choice(FLOATS)
    (width, inner), activation, top_k = _sides(draw, 2 * groups), draw.choice(ACTIVATIONS), draw.choice([1, 2, 3, 8])
    tokens = min(draw.choice([0, 1, 1, 2, 5, 16, 40, 130, 700]), 4 * draw.elements // max(width, inner, 1) // top_k)
    columns, scheme = inner * (1 if activation in UNGATED else 2), draw.choice(SCHEMES) if draw.chance(0.3) else None

    # The first product is exact, so that no rounding moves a value across a kink.
    step = 2.0 ** -math.ceil(math.log2(max(width, 1)) / 2 + 1)
    hidden = draw.tensor([tokens, width], dtype, order=(1, 0), gaps=0.1)
    gate_up = some_weights(draw, draw.values([groups, width, columns], dtype) * step, scheme)
    down = some_weights(draw, draw.values([groups, inner, width], dtype) / 8, scheme)
    stray = draw.chance(0.3)
    ids = torch.randint(-stray, groups + stray, (tokens, top_k), generator=draw.generator)
    ids = draw.view(ids.to(draw.choice([torch.int32, torch.int64])), gaps=0.1)
    shares = draw.view(torch.rand(tokens, top_k, generator=draw.generator).to(draw.choice([dtype, torch.float32])))
    sizes = {"gate_up_bias": columns, "down_bias": width}
    biases = {name: draw.tensor([groups, size], dtype) for name, size in sizes.items() if draw.chance(0.3)}
    options = {"activation": activation, "interleaved": activation not in UNGATED and draw.chance(0.3), **biases}

    adapted = {"gate_up_lora": (width, columns, step), "down_lora": (inner, width, 1 / 8)}
    loras = {name: _lora(draw, dtype, groups, *sides) for name, sides in adapted.items() if draw.chance(0.3)}
    options |= loras

    factors = [factor for a, b, _ in loras.values() for factor in (a, b)]
    trainable = [hidden, shares, *biases.values(), *factors, *([] if scheme else [gate_up, down])]
    has_kink = "relu" in activation or activation in ("reglu", "swiglu_oai")  # Scales make the first product inexact.
    leaves = trainable if not (scheme and has_kink) and draw.chance(0.4) else []
    leaves = [leaf.requires_grad_() for leaf in leaves if draw.chance(0.8)]
    slack = 0.08 if scheme else {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 0.03}[dtype]
    return Call(partial(dt.moe, hidden, gate_up, down, ids, shares, **options), slack, True, leaves)


def rms_norm(draw: Draw) -> Call:
    draw.tame, shape, dtype = True, draw.shape((1, 2, 2, 3, 4, 4, 5)), draw.choice(FLOATS)

    def operand(shape: Sequence[int]) -> Tensor:
        order = [len(shape) - 1, *draw.sample(range(len(shape) - 1), len(shape) - 1)] if draw.chance(0.8) else None
        return draw.tensor(shape, dtype if draw.chance(0.8) else draw.choice(FLOATS), order=order)

    src, weight = operand(shape), operand(shape[-1:]) if draw.chance(0.7) else None
    residual = operand(shape) if draw.chance(0.5) else None
    leaves = [each.requires_grad_() for each in (src, weight, residual) if each is not None and draw.chance(0.4)]
    # With less eps, the gradient of a narrow row is what little remains of two terms that cancel.
    return Call(partial(dt.rms_norm, src, weight, draw.choice([0.25, 2]), residual=residual), 1e-4, True, leaves)


def route(draw: Draw) -> Call:
    draw.tame, groups, size = True, draw.choice([1, 1, 1, 2, 3, 8]), draw.choice([1, 2, 5, 8, 20, 32, 60, 128, 515])
    experts, top_groups = groups * size, draw.randint(1, groups)
    shape = [*draw.shape((0, 1, 1, 1, 2, 4), max(draw.elements // max(experts, 100), 1)), experts]
    # Scores and their sums are equal or far apart, so that no rounding changes a choice.
    logits = draw.view(draw.values(shape, draw.choice(FLOATS)) * 0.75 + 0.125)
    bias = draw.view(torch.randn(experts, generator=draw.generator)) if draw.chance(0.5) else None
    scoring = "softmax" if bias is None and draw.chance(0.7) else "sigmoid"
    rule = {"groups": groups, "top_groups": top_groups, "normalize": draw.chance(0.6), "scale": draw.choice(POWERS)}
    top_k = draw.randint(1, min(size * top_groups, 10))
    return Call(partial(dt.route, logits, top_k, scoring=scoring, bias=bias, **rule), 1e-6)


OPERATORS: dict[str, Callable[[Draw], Call]] = {
    function.__name__: function for function in (eltwise, binary, reorder, grouped_gemm, matmul, moe, rms_norm, route)
}
