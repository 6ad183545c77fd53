"""Quantize a whole model."""

from __future__ import annotations

from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from ..core.errors import InvalidArguments
from ..formats.schemes import scheme_name
from ..layout.packed import Packed, form_of, is_scaled
from ..ops import quantize as quantization
from .dense import head_scheme, quantizable
from .host.placement import pin_new_weights
from .other_libraries import leaves_experts, share
from .projections import Projection, layers_of
from .quantizer import Quantizer
from .storage import METHOD, Config


def quantize(model: PreTrainedModel, scheme: str, dense: str | None = None) -> PreTrainedModel:
    """Quantize and freeze the experts of a transformers model, in place, and return it. They then run on `moe`.

    `dense` is a scheme for the other linear layers. Routers stay as they are, the output head keeps at least 8 bits,
    and an embedding that is tied to it shares its `Packed`. Layers that bitsandbytes or torchao hold stay theirs.

    Every layer is checked before any is changed, and each is freed before the next is begun.
    """
    name, dense = scheme_name(scheme), None if dense is None else scheme_name(dense)
    if not isinstance(model, PreTrainedModel):
        raise InvalidArguments(f"quantize: model is a {type(model).__name__}; expected a transformers model")
    layers, groups = layers_of(model), quantizable(model) if dense else []
    if not (layers or groups):
        raise InvalidArguments(f"quantize: {type(model).__name__} has no experts that experts_implementation serves")
    other = getattr(model, "hf_quantizer", None)
    is_shared = not isinstance(other, Quantizer | None)
    if is_shared and not leaves_experts(other):
        raise InvalidArguments(f"quantize: the model is already quantized by {type(other).__name__}")
    layers = [[projection for projection in layer if _needs_quantizing(projection, name)] for layer in layers]
    schemes = {"dense": dense, "head": head_scheme(dense)} if dense else {}
    groups = [group for group in groups if _needs_quantizing(group[0], schemes[group[0].role])]
    Config.of(model)  # It refuses any weights that could not be saved beside these.

    model.set_experts_implementation(METHOD)
    for layer in tqdm(layers, desc=f"Quantizing experts to {name}", unit="layer", disable=not any(layers)):
        # Both are ready before either is set, so that running out of memory leaves no layer half done.
        quantized = [quantization.quantize(projection.get(), name) for projection in layer]
        for projection, weights in zip(layer, quantized, strict=True):
            projection.freeze(weights)
    for first, *tied in tqdm(groups, desc=f"Quantizing dense layers to {dense}", unit="layer", disable=not groups):
        first.freeze(quantization.quantize(first.get(), schemes[first.role]), tied)
    pin_new_weights(model, model.device)
    config = Config.of(model)
    assert config is not None
    if is_shared:
        share(other, Quantizer(config))
    else:
        Quantizer(config).adopt(model)
    return model


def _needs_quantizing(projection: Projection, scheme: str) -> bool:
    """A second call with the same scheme finishes an interrupted one."""
    weights = projection.get()
    if isinstance(weights, Packed) and is_scaled(weights):
        if (present := form_of(weights).scheme or "quantized") != scheme:
            raise InvalidArguments(f"quantize: {projection.path} is already {present}; start from the original weights")
        return False
    if weights.is_meta:
        raise InvalidArguments(
            f"quantize: {projection.path} is offloaded or on the meta device; load the model with QuantizationConfig"
        )
    quantization.check_weights(weights, f"quantize: {projection.path}")
    return True
