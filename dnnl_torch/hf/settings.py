"""A checkpoint's quantization settings, wherever its tool left them and however it spelled them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from .internals import Requested
from .readers.reader import Settings, section

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
"""Older tools describe a format only here. Each has the method that it means if it names none."""

_ATTRIBUTES = ("quantization_config", "compression_config")  # compressed-tensors once used the second.
_METHODS = {"compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}


def stated_in(config: PreTrainedConfig) -> Settings:
    """With all text in lower case, and the method under its usual name."""
    holders = config, config.get_text_config(decoder=True)
    found = next(filter(None, (getattr(each, name, None) for name in _ATTRIBUTES for each in holders)), None)
    settings = {name: _plain(value) for name, value in as_dict(found).items()}
    if method := settings.get("quant_method") or ("quant_algo" in settings and "modelopt"):
        settings["quant_method"] = _METHODS.get(str(method), method)
    return settings


def forget(config: PreTrainedConfig) -> None:
    """They would be saved again, and no longer be true."""
    for each in config, config.get_text_config(decoder=True):
        for name in _ATTRIBUTES:
            vars(each).pop(name, None)


def stated_beside(source: Path, fetching: Mapping[str, object]) -> Settings:
    """What the first of SIDE_FILES says, for a folder or a name on the Hub."""
    for name, method in SIDE_FILES.items():
        with contextlib.suppress(OSError):
            if file := cached_file(str(source), name, **fetching):
                settings = dict(json.loads(Path(file).read_bytes()))
                return {"quant_method": method, **(section(settings, "quantization") or settings)}
    return {}


def as_dict(settings: Requested) -> Settings:
    if settings is None or isinstance(settings, dict):
        return settings or {}
    return settings.to_dict() | {
        "quant_method": getattr(settings.quant_method, "value", settings.quant_method),
        "dequantize": getattr(settings, "dequantize", False),
    }


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, str):
        return int(value) if value.removeprefix("-").isdecimal() else value.lower()
    return value
