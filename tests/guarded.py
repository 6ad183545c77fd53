"""Tensors beside a page that cannot be touched, so that a kernel which strays ends the process."""

import ctypes
import mmap

import torch

_LIBC = ctypes.CDLL(None, use_errno=True)
_NO_ACCESS = 0


def guarded(tensor, *, at_start=False):
    """A copy with the same strides, whose last element ends a page, or whose first one starts it."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size, page = span * tensor.itemsize, mmap.PAGESIZE
    usable = size + -size % page
    memory = torch.frombuffer(mmap.mmap(-1, usable + 2 * page), dtype=torch.uint8)
    for guard in (0, page + usable):
        if _LIBC.mprotect(ctypes.c_void_p(memory.data_ptr() + guard), ctypes.c_size_t(page), _NO_ACCESS):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    first = page if at_start else page + usable - size
    return memory[first : first + size].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)
