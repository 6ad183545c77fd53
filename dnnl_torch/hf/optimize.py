"""`optimize`: put our operators wherever a model is known to compute the same, and say what was left."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from ..core.errors import InvalidArguments
from ..core.request import Explained, Explanation, Kernel, current_request
from ..core.types import FLOAT_DTYPES
from ..layout.packed import Packed
from . import decode, linear_adapters, shortcuts
from .internals import experts_restorer
from .projections import Projection, layers_of
from .quantizer import METHOD
from .shortcuts import Finding
from .wrappers import unwrapped

Model = TypeVar("Model", bound=nn.Module)

_logger = logging.getLogger("dnnl_torch.hf")


class _Part(NamedTuple):
    module: nn.Module
    finding: Finding


def optimize(model: Model) -> Model:
    """Speed up a transformers model, in place, and return it. Only its speed and its rounding change.

    `explain(optimize, model)` says what this fuses and what it leaves, and changes nothing.
    """
    inner = unwrapped(model, adapters_too=True)
    if not isinstance(inner, PreTrainedModel):
        raise InvalidArguments(f"optimize: model is a {type(inner).__name__}; expected a transformers model")
    experts = list(_experts(inner))
    others = [_Part(module, finding) for module in inner.modules() for finding in shortcuts.inspect(module)]
    if current_request().explain:
        raise Explained(_explanation(inner, experts + others))

    with contextlib.ExitStack() as undo:
        if experts and not any(part.finding.objection for part in experts):
            undo.callback(experts_restorer(inner))
            inner.set_experts_implementation(METHOD)
        for module in inner.modules():
            if shortcuts.own_class(module) is type(module) and shortcuts.can_install(module):
                shortcuts.install(module)
                undo.callback(shortcuts.uninstall, module)
        if not decode.is_installed(inner):
            decode.install(inner)
            undo.callback(decode.uninstall, inner)
        if _logger.isEnabledFor(logging.INFO):
            _logger.info("%r", _explanation(inner, experts + others))
        undo.pop_all()
    linear_adapters.mark(inner)
    return model


def _experts(model: PreTrainedModel) -> Iterator[_Part]:
    """One setting switches every layer, so an objection to one holds for all."""
    layers = layers_of(model)
    objection = next((reason for layer in layers for each in layer if (reason := _objection(each))), None)
    return (_Part(layer[0].module, Finding("moe", objection)) for layer in layers)


def _objection(projection: Projection) -> str | None:
    weights = getattr(projection.module, projection.name, None)
    if isinstance(weights, Packed) or getattr(weights, "dtype", None) in FLOAT_DTYPES:
        return None
    return f"{projection.path} is {getattr(weights, 'dtype', 'missing')}, which moe does not read"


def _explanation(model: PreTrainedModel, parts: list[_Part]) -> Explanation:
    counts = Counter((type(module).__name__, finding) for module, finding in parts)
    fused: list[Kernel] = []
    left: dict[str, list[str]] = {}
    for (name, (kernel, objection)), count in counts.items():
        if objection is None:
            fused.append(Kernel(name, kernel, f"({count})"))
        else:
            prefix = "prompts: " if kernel == "attend_prompt" else ""  # The module's rotary embedding has its own line.
            left.setdefault(name, []).append(f"{prefix}{objection} ({count})")
    return Explanation("optimize", left, tuple(fused), type(model).__name__, "\n".join(decode.describe(model)))
