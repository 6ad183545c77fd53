"""A model whose experts we hold, and whose other layers bitsandbytes or torchao do. No format describes the whole."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ..core.errors import InvalidArguments
from ..layout.packed import Packed
from .internals import saves_only_an_adapter

LIBRARIES = ("bitsandbytes", "torchao")
"""Each name is both a package and a `quant_method`."""


def holder_of(weights: Tensor) -> str | None:
    """The other library that has quantized these weights, if any."""
    package = type(weights).__module__.partition(".")[0]
    return package if package in LIBRARIES else None


def leaves_experts(quantizer: HfQuantizer) -> bool:
    return quantizer.quantization_config.quant_method in LIBRARIES


def refuse_mixture(model: nn.Module) -> None:
    """For whatever is about to save the model's weights."""
    held = {name: library for name, weights in model.named_parameters() if (library := holder_of(weights))}
    if held and any(isinstance(weights, Packed) for weights in model.parameters()):
        name, library = next(iter(held.items()))
        raise InvalidArguments(
            f"save: {library} holds {name}, and no checkpoint holds its weights beside dnnl_torch's; "
            "save the model before dnnl_torch.hf.quantize, or quantize these layers with its dense argument"
        )


def share(other: HfQuantizer, ours: HfQuantizer) -> None:
    """The other quantizer stays the model's, since PEFT and Trainer go by it. Two of its methods must know of us."""
    other.get_state_dict_and_metadata = functools.partial(_state_dict, other)
    other.dequantize = functools.partial(_dequantize, other, ours)


def _state_dict(other: HfQuantizer, model: PreTrainedModel) -> object:
    if saves_only_an_adapter(model):
        return None, {}  # transformers then takes the adapter from the model's own state_dict.
    refuse_mixture(model)
    return type(other).get_state_dict_and_metadata(other, model)


def _dequantize(
    other: HfQuantizer, ours: HfQuantizer, model: PreTrainedModel, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    # With AVX-512's bf16, bitsandbytes rearranges its codes at their first use, and would dequantize them as if it had
    # not. Asking for them puts them back.
    model.state_dict()
    return ours.dequantize(type(other).dequantize(other, model, dtype), dtype)
