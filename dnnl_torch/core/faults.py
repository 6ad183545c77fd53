"""Bad offsets and ids. The CPU raises at once; a GPU kernel leaves a note for a later call to raise."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from .errors import InvalidArguments

BAD_OFFSET, BAD_EXPERT_ID = 1, 2

_MESSAGES = {
    BAD_OFFSET: "grouped_gemm: offsets[{}] is {}; expected running ends that never fall, from 0 to the size cut",
    BAD_EXPERT_ID: "moe: expert_ids has {1} at flat position {0}; expected an expert's index, or -1 or G for none",
}

# The note is one word, so that two kernels cannot tear it: 2 bits of fault, 30 of position, 32 of value (saturated).
_note = ctypes.c_uint64(0)
_pinned: list[Tensor] = []


def error(fault: int, position: int, value: int) -> InvalidArguments:
    return InvalidArguments(_MESSAGES[fault].format(position, value))


def mailbox() -> Tensor:
    """The host word that kernels write to. It is never freed, as a CUDA graph may hold its address."""
    global _note
    if not _pinned:
        _pinned.append(torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=torch.cuda.is_available()))
    _note = ctypes.c_uint64.from_address(_pinned[0].data_ptr())
    return _pinned[0]


def raise_pending() -> None:
    """Raise what a kernel has reported, once. Graph capture leaves it for later."""
    if not (word := _note.value) or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    _note.value = 0
    fault, position = divmod(word >> 32, 1 << 30)
    found = error(fault, position, value=ctypes.c_int32(word).value)
    raise InvalidArguments(f"{found} (found on the GPU, in an earlier call)")


def synchronize() -> None:
    """Wait for the GPUs that have been used, and raise what their kernels found wrong."""
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if device == torch.cuda.current_device() or torch.cuda.memory_reserved(device):  # 0 without the cache.
                torch.cuda.synchronize(device)
    raise_pending()
