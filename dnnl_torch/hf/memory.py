"""What memory costs a load: faults on fresh pages, and collections of Python's garbage."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21
_OWN_MAPPING = 32 << 20  # malloc reuses smaller blocks, whose pages may be there already.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def empty_to_fill(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a tensor that is about to be written whole. Its page faults would take several times as long as the writing,
    so Linux is asked for huge pages wherever they fit within it.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _OWN_MAPPING and hasattr(mmap, "MADV_HUGEPAGE"):
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        start, stop = start + -start % _HUGE_PAGE, stop - stop % _HUGE_PAGE
        _madvise(start, stop - start, mmap.MADV_HUGEPAGE)
    return tensor


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A checkpoint's 100,000 names make so many objects that Python would search the whole process for cycles, several
    times. They are in none, and go as soon as they are dropped.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
