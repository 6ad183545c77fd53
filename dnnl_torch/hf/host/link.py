"""The way between the host's memory and a GPU."""

from __future__ import annotations

import contextlib
import functools
import mmap
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...layout.packed import Packed, from_stored, stored

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU.


def is_remote(device: torch.device) -> bool:
    """Whether kernels there need their own copy of what the host holds."""
    return device.type == "cuda"


@functools.cache
def capacity(device: torch.device) -> int:
    total: int = torch.cuda.get_device_properties(device).total_memory
    return total


def waiter(device: torch.device) -> Callable[[], None]:
    """What blocks until the device has done all that is on its current stream."""
    return torch.cuda.current_stream(device).synchronize


def staging(nbytes: int) -> Tensor:
    """Zeros that a CUDA graph can copy to and from. It must not be called during a capture."""
    return torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class _Pages(mmap.mmap):
    """Memory that is pinned for as long as a tensor holds it.

    PyTorch's pinned allocator would round each size up to a power of two, and keep it after the model has gone. The
    mapping is shared, as CUDA's own are, so that a data loader's fork does not copy it.
    """

    _unpin: Callable[[], object] | None = None

    def pin(self, address: int) -> bool:
        if not _register(address, len(self)):
            return False
        self._unpin = _unregistering(address)
        return True

    def __del__(self) -> None:
        if self._unpin is not None:
            self._unpin()


def _register(address: int, nbytes: int) -> bool:
    if not int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE)):  # type: ignore[no-untyped-call]
        return True
    with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next launch to report.
        torch.ones(1, device="cuda")
    return False


def _unregistering(address: int) -> Callable[[], object]:
    """It is bound now, since it may run while the interpreter shuts down."""
    return functools.partial(torch.cuda.cudart().cudaHostUnregister, address)  # type: ignore[no-untyped-call]


def pinned(tensor: Tensor) -> Tensor:
    """The same values and strides, in memory that a GPU copies at full speed while the host goes on."""
    if isinstance(tensor, Packed):
        return from_stored(stored(tensor).map(pinned), tensor.dtype)
    if not tensor.numel() or tensor.is_pinned():
        return tensor
    pages = _Pages(-1, tensor.nbytes)
    flat = torch.frombuffer(pages, dtype=torch.uint8).view(tensor.dtype)
    copy = flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride()).copy_(tensor.detach())
    if not pages.pin(flat.data_ptr()):
        warnings.warn("the experts' memory could not be pinned, so long prompts will be slower", stacklevel=1)
    return copy


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Upload:
    """Copies of tensors on their way to a device, beside whatever is put on its current stream from now on.

    Their memory belongs to that stream, so it serves the next upload as soon as it is freed. `record_stream` would hold
    it back until the device had caught up with the host, which may be many layers ahead.
    """

    _is_awaited = True

    def __init__(self, sources: Mapping[str, Tensor], device: torch.device) -> None:
        self.sources, self.device = sources, device
        self._user, self._copier = torch.cuda.current_stream(device), _copy_stream(device)
        with torch.no_grad():
            self._copies = {name: torch.empty_like(source, device=device) for name, source in sources.items()}
            self._copier.wait_stream(self._user)  # Earlier kernels may still be using that memory.
            self._is_awaited = False
            with torch.cuda.stream(self._copier):
                for name, source in sources.items():
                    self._copies[name].copy_(source, non_blocking=True)

    def result(self) -> dict[str, Tensor]:
        """For kernels on the stream that was current at the start. They also wait for any upload begun since."""
        if not self._is_awaited:
            self._user.wait_stream(self._copier)
            self._is_awaited = True
        return self._copies

    def release_sources(self) -> None:
        """Block until the sources have been read, so that they may be changed or freed."""
        self._copier.synchronize()

    def __del__(self) -> None:
        if not self._is_awaited:
            self.release_sources()
