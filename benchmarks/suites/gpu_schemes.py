"""The expert layer in every scheme, from 1 to 16,384 tokens, against our bf16 and the recorded serving kernels."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from dnnl_torch.formats.schemes import SCHEMES

from .. import peers, report
from ..case import Case, Contest, Figures, Goal
from ..models import MODELS
from ._older_gpu import as_on_older_gpu
from ._schemes import BF16, Layer, Point, plain_weights

DEVICES = ("cuda",)

RACED = peers.rows(BF16)
"""The models and counts of tokens for which the serving kernels were recorded."""
SWEPT_MODELS = dict.fromkeys(name for name, _ in RACED)
FOUR_BIT = ("int4", "mxfp4", "nvfp4")
WEIGHT_ONLY = [scheme for scheme, format in SCHEMES.items() if not format.activations]
BUSY_ROWS = {12: 2.1, 28: 1.7}
"""Rows an expert under a busy server's load, and the speed-up over bf16 that 4 bits should give there."""
OLDER_GPU = "as on sm_89"
OLDER_PEERS = {BF16: "vLLM Triton", "int4": "Marlin"}
"""Peers that also run on that GPU."""
POWER_BOUND_TOKENS = 1024
"""From here on, times move with the power that the card has."""
PEER, SCALED_PEER, MEMORY = "x peer", "x peer, scaled", "bytes over bf16's"


def _busy(name: str, scheme: str, rows: int) -> Point:
    return Point(name, scheme, round(rows * MODELS[name].experts / MODELS[name].top_k))


def _points(name: str, scheme: str) -> list[Point]:
    busy = {_busy(name, scheme, rows) for rows in BUSY_ROWS}
    if name in SWEPT_MODELS:
        return sorted(busy | {Point(name, scheme, 2**power) for power in range(15)})
    return sorted(busy) if scheme in FOUR_BIT else []


def _matching(points: Iterable[Point], group: str = "(other shapes: )?") -> str:
    return f"^{group}({'|'.join(re.escape(str(point)) for point in points)})$"


def _raced(scheme: str) -> list[Point]:
    return [Point(name, scheme, tokens) for name, tokens in RACED]


def _at(tokens: int, scheme: str) -> str:
    return _matching(Point(name, scheme, tokens) for name in SWEPT_MODELS)


def _goals() -> Iterator[Goal]:
    means_and_worsts = {
        "int4": ((1.05, 1.2), (0.92, 1.0)),
        "mxfp4": ((1.05, 1.2), (0.92, 1.0)),
        "fp8_block": ((1.03, 1.12), (0.92, 1.0)),
        BF16: ((1.05, 1.1), (0.99, 1.02)),
    }
    for scheme, (mean, worst) in means_and_worsts.items():
        for column in (PEER,) if scheme == BF16 else (PEER, SCALED_PEER):
            rows, name = _matching(_raced(scheme)), f"{scheme} {column}"
            yield Goal(f"{name}: mean", rows, column, *mean, reduce=statistics.geometric_mean)
            yield Goal(f"{name}: worst", rows, column, *worst, reduce=min)
    for scheme, levels in {BF16: (0.9, 1.05), "int4": (0.85, 1.0)}.items():
        for column in (PEER, SCALED_PEER):
            name = f"{OLDER_GPU}, {scheme} {column.replace('peer', OLDER_PEERS[scheme])}"
            yield Goal(name, _matching(_raced(scheme), f"{OLDER_GPU}: "), column, *levels)

    yield Goal("w4a8, 4096 tokens, over our bf16", _at(4096, "w4a8"), "x bf16", 1.25, 1.6)
    for scheme in WEIGHT_ONLY:
        few = _matching(point for name in MODELS for point in _points(name, scheme) if point.rows_an_expert < 64)
        yield Goal(f"{scheme} below 64 rows an expert: least over our bf16", few, "x bf16", 1, reduce=min)
        yield Goal(f"{scheme}, 4096 tokens, over our bf16", _at(4096, scheme), "x bf16", 0.7, 0.9)
    for rows, need in BUSY_ROWS.items():
        for scheme in FOUR_BIT:
            shapes = _matching(_busy(name, scheme, rows) for name in MODELS)
            yield Goal(f"{scheme}, {rows} rows an expert, over our bf16", shapes, "x bf16", need)
    for bits, most in {8: 0.53, 4: 0.32}.items():
        rows = "|".join(_at(1, scheme) for scheme, format in SCHEMES.items() if format.codes.bits == bits)
        yield Goal(f"{bits}-bit memory, over bf16's", rows, MEMORY, most, reduce=max, at_most=True)
    swept = f"^({'|'.join(SWEPT_MODELS)}) "
    yield Goal("the steepest fall in time", swept, report.OVER_LESS_WORK, report.STEEPEST_FALL, reduce=min)


GOALS = list(_goals())


def beside_recorded(point: Point, peer: str | None, seconds: dict[str, float]) -> Figures:
    """Against that peer, or else the best. Long rows are also scaled by our bf16, which took part in both runs."""
    recorded = peers.figures(point.scheme, point.name, point.tokens)
    if not recorded.pop(peers.OURS, None):
        return {}
    peer = peer or min(recorded, key=recorded.__getitem__)
    ratio = recorded[peer] / (seconds["ours"] * 1e6)
    figures: Figures = {"peer": peer, "peer us": recorded[peer], PEER: ratio}
    if BF16 in seconds:
        drift = seconds[BF16] * 1e6 / peers.figures(BF16, point.name, point.tokens)[peers.OURS]
        figures[SCALED_PEER] = ratio * (drift if point.tokens >= POWER_BOUND_TOKENS else 1)
    return figures


def on_this_gpu(point: Point, layer: Layer) -> Contest:
    plain = plain_weights(layer.model, layer.device)
    contest = layer.contest(layer.call(layer.weights), {} if point.scheme == BF16 else {BF16: layer.call(plain)})
    contest.derive = partial(beside_recorded, point, None)
    if point.tokens == 1:
        contest.figures[MEMORY] = sum(each.nbytes for each in layer.weights) / sum(each.nbytes for each in plain)
    if point.tokens > 4096:
        contest.repeats = 2
    return contest


def on_older_gpu(point: Point, layer: Layer) -> Contest:
    """Its column "bf16" is this GPU's own kernel."""
    ours = as_on_older_gpu(layer.call(layer.weights), layer.device)
    contest = layer.contest(ours, {BF16: layer.call(plain_weights(layer.model, layer.device))})
    contest.derive = partial(beside_recorded, point, OLDER_PEERS[point.scheme])
    return contest


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    """In an order that makes each model's weights once, and quantizes them once for each scheme."""

    def build(contest: Callable[[Point, Layer], Contest], point: Point) -> Contest:
        return contest(point, Layer(point, device, tiny))

    for name in SWEPT_MODELS | MODELS:
        for scheme in (BF16, *SCHEMES):
            for point in _points(name, scheme):
                here = partial(build, on_this_gpu, point)
                if name in SWEPT_MODELS:
                    yield Case(str(point.tokens), here, point.weights, batch=point.weights, swept=True)
                else:
                    yield Case(str(point), here, "other shapes", batch=point.weights)
            for point in _raced(scheme) if scheme in OLDER_PEERS else ():
                if point.name == name:
                    older = partial(build, on_older_gpu, point)
                    yield Case(str(point), older, OLDER_GPU, batch=f"{OLDER_GPU}: {point.weights}")
