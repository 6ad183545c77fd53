"""Our whole expert layer against Humming's two products alone, with no sort, gate or sum, if it is installed."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator

import torch

from .. import models, peers, report
from ..case import Case, Contest, Figures
from . import _humming
from ._schemes import TOLERANCES, WEIGHT_ONLY_TOLERANCE, Layer, Point, plain_weights

DEVICES = ("cuda",)
FEWEST_GROUPED_TOKENS = 256
"""Below this, as in the recorded run, only its indexed form is timed."""


@functools.lru_cache(maxsize=1)
def _products(model: models.Model, scheme: str, device: torch.device) -> list[_humming.Product]:
    return [_humming.Product(weights, scheme, model.bias) for weights in plain_weights(model, device)]


def _both_products(layer: Layer, form: str) -> Callable[[], object]:
    gate_up, down = _products(layer.model, layer.scheme, layer.device)
    tolerance = TOLERANCES.get(layer.scheme, WEIGHT_ONLY_TOLERANCE)
    first, second = (
        gate_up.bind(form, layer.ids, layer.model.top_k, tolerance),
        down.bind(form, layer.ids, 1, tolerance),
    )
    return lambda: (first(), second())


def _beside_recorded(point: Point, seconds: dict[str, float]) -> Figures:
    """Its whole layer in the recorded run, less these products, is about what its other kernels take."""
    recorded = peers.figures(point.scheme, point.name, point.tokens)["Humming"]
    products = [time for name, time in seconds.items() if name != "ours"]
    return {"its layer, recorded us": recorded} | ({"x products": min(products) / seconds["ours"]} if products else {})


def beside_humming(point: Point, device: torch.device, tiny: bool) -> Contest:
    """A form that fails says why, and leaves the other columns."""
    layer, forms, failures = Layer(point, device, tiny), {}, {}
    wanted = {"indexed": _humming.INDEXED} | (
        {"grouped": _humming.GROUPED} if point.tokens >= FEWEST_GROUPED_TOKENS else {}
    )
    if not _humming.is_installed():
        wanted, failures = {}, {"Humming": "not installed"}
    for name, form in wanted.items():
        try:
            forms[name] = _both_products(layer, form)
        except Exception as error:
            traceback.print_exc()
            failures[name] = report.in_brief(error)
    contest = layer.contest(layer.call(layer.weights), forms)
    contest.figures, contest.derive = {**failures}, functools.partial(_beside_recorded, point)
    return contest


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    points = [Point(name, scheme, tokens) for scheme in _humming.FORMATS for name, tokens in peers.rows(scheme)]
    for point in sorted(points):
        yield Case(
            str(point), functools.partial(beside_humming, point, device, tiny), point.scheme, batch=point.weights
        )
