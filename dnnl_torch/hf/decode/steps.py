"""The two kinds of step that can run on a slot, and the choice between them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from ..host.crossing import crossing_by
from ..internals import attention_implementation, takes_static_cache, unpatched_forward
from . import graphs
from .calls import ATTENDING, CACHE, Call
from .own import FilledScalars, Rehearsal, run_own_step
from .reading import read_step
from .recurrent import is_recurrent
from .slots import Shape, Slot
from .stock import Declined

_MOST_PAST_WINDOW = 4096
"""The model's own step attends over all the text, masked. This far past a sliding window, a graph is not worth that."""


class Fused:
    """The fused step. It is read anew for each slot, as kept views would hold on to weights that are replaced."""

    drops_past = True

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        step = read_step(model)
        self._windows = [layer.attention.window for layer in step.layers]
        self._dtype, self.is_taped = step.norm.weight.dtype, not graphs.has_graphs(device)
        classes = vars(sys.modules[type(model).__module__])
        self.output_type: type[ModelOutput] = classes.get("MoeCausalLMOutputWithPast", CausalLMOutputWithPast)
        self.why_no_graph = "" if graphs.has_graphs(device) else "the model is not on a GPU"
        if "dynamic" in (rope_type := str(step.rotary.rope_type)) or rope_type == "longrope":
            self.why_no_graph = "the rotary embedding reads the positions on the host"

    def takes(self, shapes: tuple[Shape, ...], call: Call) -> bool:
        """A cache that was made without the configuration has no windows, and the step applies them all the same."""
        return len(shapes) == len(call.cache.layers) == len(self._windows) and all(
            shape.window in (None, window) and shape.dtype == self._dtype
            for shape, window in zip(shapes, self._windows, strict=True)
        )

    def bind(self, model: PreTrainedModel, slot: Slot, call: Call) -> Callable[[], Tensor]:
        return functools.partial(read_step(model).logits, slot.tokens, slot.positions, slot.layers)


class Own:
    """The model's own step, which is worth running on a slot only to capture it."""

    drops_past = is_taped = False
    why_no_graph = ""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        if not graphs.has_graphs(device):
            raise Declined("the model is not on a GPU")
        parameters = inspect.signature(model.forward).parameters
        if model.config.is_encoder_decoder or not {"position_ids", CACHE} <= set(parameters):
            raise Declined(f"{type(model).__name__} is not a decoder that takes positions and a cache")
        if not takes_static_cache(model):
            raise Declined(f"{type(model).__name__} does not support a cache of fixed size")
        if (name := attention_implementation(model.config)) not in ("sdpa", "eager"):
            raise Declined(f"the attention implementation is {name!r}")
        for layer in DynamicCache(config=model.config).layers:
            if type(layer) not in ATTENDING and not is_recurrent(layer):
                raise Declined(f"the model's cache has a {type(layer).__name__}")
        self._device = device
        self._mode = FilledScalars if name == "eager" else contextlib.nullcontext
        self.output_type: type[ModelOutput] = ModelOutput  # The rehearsal finds out which.

    def takes(self, shapes: tuple[Shape, ...], call: Call) -> bool:
        return all(shape.window is None or call.length - shape.window <= _MOST_PAST_WINDOW for shape in shapes)

    def bind(self, model: PreTrainedModel, slot: Slot, call: Call) -> Callable[[], Tensor]:
        def run() -> ModelOutput:
            with self._mode():
                return run_own_step(unpatched_forward(model), slot, call)

        return functools.partial(self._rehearse, run) if self.output_type is ModelOutput else lambda: run().logits

    def _rehearse(self, run: Callable[[], ModelOutput]) -> Tensor:
        rehearsal = Rehearsal(self._device)
        try:
            with rehearsal, crossing_by(rehearsal.cross):
                output = run()
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            # If the call itself is at fault, the model raises this again when it is given the caller's cache.
            raise Declined(f"the step fails on a cache of fixed size: {error}") from error
        self.output_type = type(output)
        return output.logits


Step: TypeAlias = Fused | Own
