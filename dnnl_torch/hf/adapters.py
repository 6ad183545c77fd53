"""Which low-rank adapters `moe` takes in a transformers model, and what merging one does to quantized weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from ..core.errors import Unimplemented
from ..layout.packed import Packed
from ..ops.reorder import reorder
from .experts import Factors
from .internals import implementation_of
from .projections import layers_of
from .quantizer import METHOD
from .wrappers import replaced_forward

_KEYWORDS = {"gate_up_proj": "gate_up_lora", "up_proj": "gate_up_lora", "down_proj": "down_lora"}
_DISPATCHING = use_experts_implementation(type("Experts", (nn.Module,), {})).forward.__code__


def _dispatches(forward: object) -> bool:
    """Whether it is the `forward` that hands all its arguments to the experts' implementation."""
    return getattr(forward, "__code__", None) is _DISPATCHING


def keyword_for(module: nn.Module, parameter: str) -> str | None:
    """The argument by which `module` takes an adapter on this parameter, or None if it needs merged weights."""
    if parameter not in _KEYWORDS or not _dispatches(type(module).forward):
        return None
    if implementation_of(module) != METHOD:
        return None
    forward = replaced_forward(module)
    sharding = getattr(forward, "__self__", None)
    if is_ours := hasattr(sharding, "own_forward"):  # ExpertParallel hands each rank its part of the factors.
        forward = sharding.own_forward  # type: ignore[union-attr]
    if forward is not None and not _dispatches(forward):
        return None
    weights = getattr(module, parameter)
    is_whole = type(weights) in (nn.Parameter, torch.Tensor, Packed) and not weights.is_meta
    return _KEYWORDS[parameter] if is_ours or is_whole else None


def joined(adapters: Sequence[Factors]) -> Factors:
    """Several adapters add up to one whose rank is the sum of theirs."""
    if len(adapters) == 1:
        return adapters[0]
    a = torch.cat([each.a for each in adapters], 2)
    return Factors(a, torch.cat([each.b * each.scale for each in adapters], 1), 1.0)


@contextlib.contextmanager
def in_floats(layer: nn.Module) -> Iterator[None]:
    """Meanwhile a linear layer or an embedding has its values in place of a quantized weight."""
    if not isinstance(weight := layer.weight, Packed):
        yield
        return
    dequantize(layer, "weight")
    try:
        yield
    finally:
        layer.weight = weight


def dequantize(module: nn.Module, parameter: str) -> None:
    """If the parameter is quantized, put floats in its place: quantizing a merged update would round most of it away.

    A checkpoint holds a layer's experts all in one way, so both of their projections change. A tied weight is untied.
    """
    given = getattr(module, parameter)
    if hasattr(given, "to_local") and isinstance(given.to_local(), Packed):
        raise Unimplemented(f"{parameter} is quantized and sharded; save the adapter, and merge it in one process")
    if not isinstance(given, Packed):
        return
    names = [projection.name for layer in layers_of(module) for projection in layer] or [parameter]
    packed = {name: weights for name in names if isinstance(weights := getattr(module, name), Packed)}
    floats = {name: reorder(weights, out_dtype=weights.dtype).contiguous() for name, weights in packed.items()}
    for name, weights in floats.items():
        setattr(module, name, nn.Parameter(weights, requires_grad=False))
