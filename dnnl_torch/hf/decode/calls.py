"""Tell a plain one-token call of a model from all the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..internals import cache_argument
from .recurrent import is_recurrent

ATTENDING = (DynamicLayer, DynamicSlidingWindowLayer)
_INDEX_TYPES = (torch.int64, torch.int32)
_READ = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict"}
_OFF_UNLESS_TRUE = {"output_attentions", "output_hidden_states", "output_router_logits"}
CACHE = cache_argument()
CACHE_NAMES = {CACHE, "past_key_values"}  # A transformers that has the new name still takes the old one.


class Call(NamedTuple):
    tokens: Tensor  # [B, 1]
    positions: Tensor | None  # [B or 1, 1]
    mask: Tensor | None  # [B, length + 1]
    cache: DynamicCache
    attending: list[DynamicLayer]  # The cache's layers of keys and values.
    recurrent: list[object]  # Its other layers.
    length: int  # How many tokens the cache has seen.
    returns_dict: bool


def read_call(args: Sequence[object], kwargs: Mapping[str, object], config: PreTrainedConfig) -> Call | None:
    """None for a call that asks for anything more than the next logits, or that the model may want to refuse."""
    if len(args) + ("input_ids" in kwargs) != 1:
        return None
    tokens = args[0] if args else kwargs["input_ids"]
    cache: DynamicCache | None = None
    if not _is_column(tokens):
        return None
    for name, value in kwargs.items():
        if value is None or name in _READ or (value is False and name in _OFF_UNLESS_TRUE):
            continue
        if name not in CACHE_NAMES or cache is not None or not isinstance(value, DynamicCache):
            return None
        cache = value
    if cache is None or type(cache) is not DynamicCache or cache.offloading:
        return None
    attending = [layer for layer in cache.layers if type(layer) in ATTENDING]
    recurrent = [layer for layer in cache.layers if type(layer) not in ATTENDING]
    if not attending or not all(map(is_recurrent, recurrent)):
        return None
    batch, length = len(tokens), attending[0].get_seq_length()
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if not (positions is None or (_is_column(positions) and len(positions) in (1, batch))):
        return None
    if mask is not None and (type(mask) is not Tensor or mask.shape != (batch, length + 1)):
        return None
    kept, uses_cache, returns_dict = kwargs.get("logits_to_keep", 0), kwargs.get("use_cache"), kwargs.get("return_dict")
    if type(kept) is not int or kept < 0 or not batch or not length:
        return None
    if not (getattr(config, "use_cache", False) if uses_cache is None else uses_cache):
        return None
    return Call(
        tokens,
        positions,
        mask,
        cache,
        attending,
        recurrent,
        length,
        bool(config.return_dict if returns_dict is None else returns_dict),
    )


def _is_column(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.shape[1:] == (1,) and value.dtype in _INDEX_TYPES
