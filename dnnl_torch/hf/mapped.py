"""The header of a safetensors file, and where its tensors lie.

The library takes 8 µs to hand over a tensor, which is as long as converting a small expert takes, and a quantized
expert has a dozen. With their places known, a batch of them is one copy.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open

from ..core.errors import InvalidArguments
from .entries import Entry

_LENGTH_BYTES = 8


def metadata_of(file: str) -> dict[str, str]:
    """safetensors checks the whole header on the way, and its error does not name the file."""
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() or {}
    except SafetensorError as error:
        raise InvalidArguments(f"{file} is truncated or damaged ({error})") from None


def mapped_entries(file: str, dtypes: Mapping[str, torch.dtype]) -> dict[str, Entry]:
    """Of a file that `metadata_of` has accepted. Empty tensors are left out, and so are types that `dtypes` lacks."""
    data = torch.from_file(file, shared=False, size=os.path.getsize(file), dtype=torch.uint8, device="cpu").numpy().data
    first = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    header = json.loads(bytes(data[_LENGTH_BYTES:first]))
    header.pop("__metadata__", None)
    return {
        key: Entry(dtypes[each["dtype"]], tuple(each["shape"]), data, first + each["data_offsets"][0])
        for key, each in header.items()
        if each["dtype"] in dtypes and 0 not in each["shape"]
    }
