"""Take a model's one-token calls, and leave it every call that a faster way cannot honour."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...core.request import current_request
from ...core.torch_internals import current_stream, has_interceptor, in_autocast
from ...runtime.operator import allows_tf32
from ..host import link
from ..host.crossing import cross, crossing_by
from ..host.placement import is_kept
from ..internals import patch_forward
from ..torch_internals import has_function_mode
from . import graphs, tape
from .calls import CACHE, CACHE_NAMES, Call, read_call
from .recurrent import outline
from .slots import Layout, Slot, Slots, shapes_of
from .snapshot import Snapshot
from .steps import Fused, Own, Step
from .stock import Declined, check_experts, check_stock

_ATTRIBUTE = "_dnnl_decoder"
_MOST_CHANGES = 4
"""A model that has changed after this many steps in a row changes itself, and is left alone until its next prompt."""


def install(model: PreTrainedModel) -> None:
    """Nothing is examined until the first one-token call, so the model may still be moved, quantized or adapted."""
    if model.can_generate():
        vars(model)[_ATTRIBUTE] = Decoder(type(model))


def uninstall(model: PreTrainedModel) -> None:
    vars(model).pop(_ATTRIBUTE, None)


def is_installed(model: PreTrainedModel) -> bool:
    return _ATTRIBUTE in vars(model)


def describe(model: PreTrainedModel) -> list[str]:
    """How the next one-token call runs once the model is optimized, and why it runs no faster."""
    if not model.can_generate():
        return []
    if (decoder := decoder_of(model)) is None:
        return State(model, lambda lost: None, is_forecast=True).describe()
    with decoder.lock:
        return decoder.examined(model).describe()


def decoder_of(model: PreTrainedModel) -> Decoder | None:
    decoder: Decoder | None = vars(model).get(_ATTRIBUTE)
    return decoder


class State:
    """What was found out about a model, and built for it. All of it goes when the model changes."""

    def __init__(self, model: PreTrainedModel, on_loss: Callable[[object], None], is_forecast: bool = False) -> None:
        """A forecast is of a model whose experts have yet to be switched to ours."""
        self.step: Step | None = None
        self.device = torch.device("cpu")
        self.why_not_fused = self.why_no_graph = ""
        try:
            self.device = check_stock(model)
            try:
                if not is_forecast:
                    check_experts(model)
                self.step = Fused(model, self.device)
            except Declined as reason:
                self.why_not_fused = str(reason)
                self.step = Own(model, self.device)
            self.why_no_graph = self.step.why_no_graph
        except Declined as reason:
            self.why_not_fused, self.why_no_graph = self.why_not_fused or str(reason), str(reason)
        self.has_host_experts = link.is_remote(self.device) and any(map(is_kept, model.modules()))
        self.slots = Slots(keeps_idle=not self.why_no_graph)
        self.snapshot = Snapshot(model, on_loss)
        self._sample = torch.empty(0, dtype=torch.float32, device=self.device)

    def describe(self) -> list[str]:
        replays = "replays the step" + (", between the host's layers of experts" if self.has_host_experts else "")
        return [
            f"decode step: not fused, as {self.why_not_fused}" if self.why_not_fused else "decode step: fused",
            f"CUDA graph: none, as {self.why_no_graph}" if self.why_no_graph else f"CUDA graph: {replays}",
        ]

    @property
    def has_tapes(self) -> bool:
        return self.step is not None and (self.step.is_taped or self.has_host_experts)

    def context(self, call: Call) -> Hashable:
        """What else decides which kernels a step runs, and where."""
        stream = current_stream(self.device.index) if self.device.type == "cuda" else None
        modes = torch.is_inference_mode_enabled(), allows_tf32(self._sample), current_request()
        return stream, call.positions is None, modes

    def replay(self, call: Call) -> Tensor | None:
        """The usual token. The graph starts at once, and the model is checked while it runs."""
        if self.step is None or self.step.is_taped:  # A tape runs on this thread, so the check has to come first.
            return None
        slot = self.slots.continued_by(call, self.context(call))
        if slot is None or slot.graph is None or call.tokens.device != self.device:
            return None
        slot.load(call)
        slot.graph.replay()
        logits = slot.graph.result.clone()
        if not self.snapshot.is_current():
            return None
        slot.commit(call)
        return logits

    def run(self, model: PreTrainedModel, call: Call) -> Tensor | None:
        """Any other token, of a model that is known to be unchanged."""
        if self.step is None or call.tokens.device != self.device:
            return None
        context = self.context(call)
        if (slot := self.slots.continued_by(call, context)) is None:
            shapes = shapes_of(call, self.device)
            if shapes is None or not self.step.takes(shapes, call):
                return None
            recurrent = outline(call.recurrent, self.device)
            layout = Layout(len(call.tokens), shapes, recurrent, self.device, self.step.drops_past, context)
            slot = self.slots.seat(call, layout)
        slot.load(call)
        try:
            logits = self._compute(model, self.step, slot, call)
        except Declined as reason:
            self.why_no_graph = str(reason)
            if isinstance(self.step, Own):
                self.step, self.slots = None, Slots(keeps_idle=False)
            return None
        slot.commit(call)
        return logits

    def _compute(self, model: PreTrainedModel, step: Step, slot: Slot, call: Call) -> Tensor:
        """A slot's first step is the warm-up that a capture needs, so a lone call captures nothing."""
        if slot.graph is None:
            run = step.bind(model, slot, call)
            if step.is_taped:
                slot.graph = graphs.Graph(*tape.record(run), nbytes=0)
                return slot.graph.result.clone()
            if slot.has_run and not self.why_no_graph:
                slot.graph = graphs.capture_if_alone(run, self.device)
                self.slots.trim()
            if slot.graph is None:
                with crossing_by(cross):  # As a graph will, whatever the size of the batch.
                    logits, slot.has_run = run(), True
                return logits
        slot.graph.replay()
        return slot.graph.result.clone()


class Decoder:
    """What an optimized model holds. It has no reference to the model, so that `del model` frees both at once."""

    def __init__(self, kind: type[PreTrainedModel]) -> None:
        patch_forward(kind, _ATTRIBUTE)
        self.lock = threading.Lock()
        self.state: State | None = None
        self._kind = kind
        self._changes = 0

    def __reduce__(self) -> tuple[type[Decoder], tuple[type[PreTrainedModel]]]:
        """A copy or a pickle of the model is optimized too, and starts with nothing built."""
        return Decoder, (self._kind,)

    def __call__(
        self,
        model: PreTrainedModel,
        forward: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        with graphs.calling():
            if self.lock.acquire(blocking=False):  # Otherwise another thread is in the middle of a step.
                try:
                    if (output := self._step(model, args, kwargs)) is not None:
                        return output
                    if state := self.state:
                        for name in CACHE_NAMES:
                            state.slots.release(kwargs.get(name))
                finally:
                    self.lock.release()
            return forward(model, *args, **kwargs)

    def examined(self, model: PreTrainedModel) -> State:
        state = self.state
        if state is not None and state.snapshot.is_of(model) and state.snapshot.is_current():
            self._changes = 0
            return state
        reference = weakref.ref(self)

        def on_loss(lost: object) -> None:
            if (decoder := reference()) is not None:
                decoder.state = None

        self._changes += 1
        state = self.state = State(model, on_loss)
        return state

    def _step(self, model: PreTrainedModel, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The model's output, or None if it has to compute that itself."""
        call = None if _is_observed() else read_call(args, kwargs, model.config)
        if call is None:
            self._changes = 0
            if (state := self.state) and state.has_tapes and not state.snapshot.is_current():
                self.state = None  # Its tapes would keep replaced weights alive.
            return None
        state = self.state
        logits = state.replay(call) if state is not None and state.snapshot.is_of(model) else None
        if logits is None and self._changes < _MOST_CHANGES:
            state = self.examined(model)
            logits = state.run(model, call)
        if logits is None or state is None or state.step is None:
            return None
        output = state.step.output_type(logits=logits, **{CACHE: call.cache})
        return output if call.returns_dict else output.to_tuple()


def _is_observed() -> bool:
    """Whether something has to see or change the model's operators one by one."""
    if torch.is_grad_enabled() or in_autocast() or has_interceptor() or has_function_mode():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
