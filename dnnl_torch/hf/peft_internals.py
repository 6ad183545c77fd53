"""The private names of PEFT that we use, and our patches of it. Check a new release against this file."""

from __future__ import annotations

import functools
from collections.abc import Callable

from peft import LoraConfig
from peft.tuners.lora.layer import Embedding, Linear, LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens.layer import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper, save_and_load
from torch import Tensor, nn

from ..core.errors import Unimplemented
from ..layout.packed import Packed
from .adapters import dequantize, in_floats, joined, keyword_for
from .experts import Factors
from .host.placement import conversion_for
from .linear_adapters import add_update, is_bare, narrows
from .offloading import was_taken_over
from .projections import layers_of
from .torch_internals import Conversion, patch_conversions


def patch() -> None:
    """Each patch leaves a layer to PEFT unless it is optimized, has experts on "dnnl", or holds a `Packed`."""
    if not hasattr(ParamWrapper, "get_delta_factors"):  # Older releases may lay the factors out in another way.
        return
    ParamWrapper.forward = _passing_factors(ParamWrapper.forward)
    Linear.forward = _narrowing_factors(Linear.forward)
    patch_conversions(ParamWrapper, _converting_like_the_base)
    for kind in (Embedding, Linear, ParamWrapper):
        kind.merge = _merging_in_floats(kind.merge)
        kind.update_layer = _refusing_by_name(kind.update_layer)
    TrainableTokensLayer.update_layer = _reading_floats(TrainableTokensLayer.update_layer)
    TrainableTokensLayer.get_merged_weights = _reading_floats(TrainableTokensLayer.get_merged_weights)
    TrainableTokensLayer.merge = _merging_in_floats(TrainableTokensLayer.merge, "trainable_tokens_delta")
    ModulesToSaveWrapper.update = _copying_in_floats(ModulesToSaveWrapper.update)
    save_and_load.has_valid_embedding_base_layer = _unless_quantized(save_and_load.has_valid_embedding_base_layer)


def _converting_like_the_base(wrapper: ParamWrapper, convert: Conversion) -> Conversion:
    """An adapter stays on the host with its experts."""
    return conversion_for(wrapper.get_base_layer(), convert)


def _factors(wrapper: ParamWrapper, adapter: str) -> Factors:
    """Views of A [G * r, K] and B [N, r * G], as they are. `get_delta_factors` copies them to the weight's type."""
    a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    rank = a.shape[0] // wrapper.num_experts
    a, b = a.reshape(-1, rank, a.shape[1]).mT, b.reshape(b.shape[0], rank, -1).permute(2, 1, 0)
    return Factors(a, b, wrapper.scaling[adapter])


def _passing_factors(own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The factors travel as a keyword argument, through any inner wrapper, to `experts_forward`."""

    @functools.wraps(own)
    def forward(self: ParamWrapper, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        keyword = keyword_for(self.get_base_layer(), self.parameter_name)
        if keyword is None or self.disable_adapters or self.merged or "adapter_names" in kwargs:
            return own(self, x, *args, **kwargs)
        if active := [_factors(self, name) for name in self.active_adapters if name in self.lora_A]:
            kwargs[keyword] = joined(active)
        return self.base_layer(x, *args, **kwargs)

    return forward


def _plain_adapter(layer: Linear) -> str | None:
    """The name of the one adapter that acts on the layer, if it only adds a product of its factors times a number."""
    if layer.lora_variant or layer.disable_adapters or layer.merged:
        return None
    match [name for name in layer.active_adapters if name in layer.lora_A]:
        case [name] if is_bare(layer.lora_A[name]) and is_bare(layer.lora_B[name]):
            return None if isinstance(layer.scaling[name], Tensor) else name  # Hotswapping keeps it on the device.
    return None


def _narrowing_factors(own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(own)
    def forward(self: Linear, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or not narrows(self.base_layer, x) or (name := _plain_adapter(self)) is None:
            return own(self, x, *args, **kwargs)
        a, b = self.lora_A[name].weight, self.lora_B[name].weight
        return add_update(self.base_layer(x), self.lora_dropout[name](x), a, b, self.scaling[name])

    return forward


def _weight_name(layer: LoraLayer) -> str:
    return layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"


def _merging_in_floats(own: Callable[..., None], by_adapter: str = "r") -> Callable[..., None]:
    """`by_adapter` is an attribute of the layer that has a key for each of its adapters."""

    @functools.wraps(own)
    def merge(self: LoraLayer, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = self.active_adapters if adapter_names is None else adapter_names
        if any(name in getattr(self, by_adapter) for name in names):
            dequantize(self.get_base_layer(), _weight_name(self))
        own(self, safe_merge, adapter_names)

    return merge


def _reading_floats(own: Callable[..., object]) -> Callable[..., object]:
    """Trainable tokens replace rows in a copy of the whole weight, which PEFT makes at every call anyway."""

    @functools.wraps(own)
    def method(self: TrainableTokensLayer, *args: object, **kwargs: object) -> object:
        with in_floats(self.get_base_layer()):
            return own(self, *args, **kwargs)

    return method


def _copying_in_floats(own: Callable[..., None]) -> Callable[..., None]:
    """A module of `modules_to_save` is trained whole, so its copy cannot stay quantized."""

    @functools.wraps(own)
    def update(self: ModulesToSaveWrapper, adapter_name: str, *args: object, **kwargs: object) -> None:
        own(self, adapter_name, *args, **kwargs)
        for module in self.modules_to_save[adapter_name].modules():
            for name, weights in list(module.named_parameters(recurse=False)):
                is_trained = weights.requires_grad
                dequantize(module, name)
                getattr(module, name).requires_grad_(is_trained)

    return update


def _unless_quantized(own: Callable[[nn.Module], bool]) -> Callable[[nn.Module], bool]:
    """PEFT saves an adapted embedding's own weight too, in case it was resized. A quantized one was not."""
    return functools.wraps(own)(lambda layer: own(layer) and not isinstance(layer.base_layer.weight, Packed))


def _refusing_by_name(own: Callable[..., None]) -> Callable[..., None]:
    """Adding an adapter to a quantized weight fails at once, and names the option, if it needs the weight's values."""

    @functools.wraps(own)
    def update_layer(self: LoraLayer, *args: object, **kwargs: object) -> None:
        base: nn.Module = self.get_base_layer()
        if not isinstance(getattr(base, _weight_name(self), None), Packed):
            return own(self, *args, **kwargs)
        weight = f"{type(base).__name__}.{_weight_name(self)}"
        if was_taken_over(base):  # transformers' load_adapter would leave the adapter unread, and not say so.
            raise Unimplemented(f"{weight} is quantized and offloaded, so it takes no adapter; keep it in memory")
        if isinstance(self, ParamWrapper) and not layers_of(base):
            raise Unimplemented(
                f"target_parameters names {weight}, which is quantized; name its layer in target_modules"
            )
        try:
            return own(self, *args, **kwargs)
        except Unimplemented as error:
            config = next(each for each in (*args, *kwargs.values()) if isinstance(each, LoraConfig))
            option = "use_dora=True" if config.use_dora else f"init_lora_weights={config.init_lora_weights!r}"
            raise Unimplemented(f"{option} computes with {weight}, which is quantized; leave it in floats") from error

    return update_layer
