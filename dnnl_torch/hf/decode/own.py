"""A model's own step, on a slot's buffers, so that it can be captured."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import CacheLayerMixin, DynamicCache
from transformers.utils import ModelOutput

from ...core.records import leaves
from ...core.torch_internals import Overload
from ..host.crossing import Layer, cross
from ..torch_internals import DispatchMode
from .calls import ATTENDING, CACHE, Call
from .slots import Buffers, Slot
from .stock import Declined

aten = torch.ops.aten
_MASK_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class _FixedLayer(CacheLayerMixin):
    """Shows attention a whole buffer, and keeps its length on the device, as transformers' static cache does."""

    is_compileable = True  # Otherwise the model would read the mask, to see whether it can do without one.

    def __init__(self, buffers: Buffers) -> None:
        super().__init__()
        self.keys, self.values, self.position = buffers.keys, buffers.values, buffers.span.position
        self.is_initialized, self.is_sliding, self.updates = True, buffers.window is not None, 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers exist already."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return self.keys.index_copy_(2, self.position, key_states), self.values.index_copy_(
            2, self.position, value_states
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Tensor:  # type: ignore[override]
        return self.position[0] + self.updates

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class FilledScalars(TorchFunctionMode):
    """Makes `torch.tensor(number)` with a kernel, as a copy from the host cannot be captured. Eager masks need it."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is torch.tensor and len(args) == 1 and isinstance(args[0], (int, float)):
            func, args = torch.full, ((), *args)
        return func(*args, **kwargs or {})


def run_own_step(forward: Callable[..., ModelOutput], slot: Slot, call: Call) -> ModelOutput:
    """Raises `Declined` if the step does more than append to each layer of the cache and give logits."""
    fixed = [_FixedLayer(buffers) for buffers in slot.layers]
    attending, recurrent, cache = iter(fixed), iter(slot.twins.layers), DynamicCache()
    cache.layers = [next(attending if type(layer) in ATTENDING else recurrent) for layer in call.cache.layers]
    cache.layer_class_to_replicate = None
    output = forward(
        input_ids=slot.tokens,
        attention_mask=slot.spans[None].mask,
        position_ids=None if call.positions is None else slot.positions,
        use_cache=True,
        return_dict=True,
        **{CACHE: cache},
    )
    if list(output) != ["logits", CACHE]:
        raise Declined(f"the model returns {', '.join(output)}")
    if any(layer.updates != 1 for layer in fixed) or not slot.twins.are_in_place():
        raise Declined("the model does more to its cache than add a token, or update a state in place")
    return output


class Rehearsal(DispatchMode):
    """Stops a step at the first operator that a graph could not replay, which is far safer than a failed capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._is_on_host = False

    def cross(self, layer: Layer, tokens: Sequence[Tensor], operands: Sequence[object]) -> Tensor:
        """Experts on the host run between two graphs, so they may do anything."""
        self._is_on_host = True
        try:
            return cross(layer, tokens, operands)
        finally:
            self._is_on_host = False

    def __torch_dispatch__(
        self, func: Overload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if self._is_on_host:
            return func(*args, **kwargs or {})
        if torch.is_inference_mode_enabled():  # There composite operators, such as the one for `bool`, arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        devices = {tensor.device for tensor in leaves([*args, *(kwargs or {}).values()], Tensor)}
        if self._device in devices and _reads_values(func, args, kwargs or {}):
            raise Declined(f"the host waits for the result of {func}")
        if func is aten.lift_fresh.default and devices != {torch.device("cpu")}:
            raise Declined("the step copies a constant to the device")
        result = func(*args, **kwargs or {})
        devices |= {tensor.device for tensor in leaves([result], Tensor)}
        is_copy = func in (aten.copy_.default, aten._to_copy.default)
        if len(devices) > 1 and (is_copy or any(each.is_cpu and each.ndim for each in leaves(args, Tensor))):
            raise Declined(f"{func} copies between the host and the device")
        return result


def _reads_values(func: Overload, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    if func in _MASK_INDEXING:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(args[1:2], Tensor))
    if kwargs.get("output_size") is not None or func is aten.one_hot.default:
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
