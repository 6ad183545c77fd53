"""The private names of transformers that we use, and our patch of it. Check a new release against this file."""

from __future__ import annotations

from torch import Tensor


def was_loaded(parameter: Tensor) -> bool:
    """Whether `from_pretrained` filled it from a file. The answer holds until the missing ones are initialized."""
    return getattr(parameter, "_is_hf_initialized", False)
