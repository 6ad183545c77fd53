"""What `load` checks for `experts_device`. The model is put together on the host, and all but its experts moved."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import torch

from ..core.errors import InvalidArguments, Unimplemented
from .host.memory import require_room
from .internals import Load
from .projections import projections_of
from .quantizer import METHOD, Quantizer

_PLACING_OPTIONS = ("distributed_config", "tp_plan", "max_memory")
_IS_SPLITTING = ContextVar("is_splitting", default=False)


def main_device(experts_device: object, options: Mapping[str, object]) -> torch.device:
    """Where the rest of the model goes."""
    if (given := _device(experts_device)) is None or given.type != "cpu":
        raise InvalidArguments(f"load: experts_device is {experts_device!r:.60}; expected 'cpu' or None")
    if (implementation := options.get("experts_implementation", METHOD)) != METHOD:
        raise InvalidArguments(f"load: experts_implementation is {implementation!r}; experts_device needs {METHOD!r}")
    for name in _PLACING_OPTIONS:
        if options.get(name) is not None:
            raise InvalidArguments(f"load: {name} is given, and experts_device places the model itself; leave one out")
    places = options.get("device_map")
    if places is None or places == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = _device(places[""] if isinstance(places, dict) and places.keys() == {""} else places)
    if device is None or device.type not in ("cpu", "cuda"):
        raise InvalidArguments(
            f"load: device_map is {places!r:.100}; with experts_device, expected one GPU or 'cpu' for all the rest"
        )
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InvalidArguments(f"load: device_map is {places!r}, and PyTorch finds {count} GPUs")
    return device


def _device(given: object) -> torch.device | None:
    with contextlib.suppress(RuntimeError):
        if type(given) is int:
            return torch.device("cuda", given)
        if isinstance(given, str | torch.device):
            return torch.device(given)
    return None


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Around a load for `experts_device`, whatever the default device is."""
    token = _IS_SPLITTING.set(True)
    try:
        with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            yield
    finally:
        _IS_SPLITTING.reset(token)


def check(load: Load) -> None:
    """If the load is one for `experts_device`, refuse what that cannot serve. No weight has been read yet."""
    if not _IS_SPLITTING.get():
        return
    quantizer, projections = load.quantizer, projections_of(load.model)
    if not projections:
        raise InvalidArguments(f"experts_device is given, and {type(load.model).__name__} has no experts that we run")
    if not isinstance(quantizer, Quantizer | None):
        raise Unimplemented(f"load: experts_device cannot place a model that {type(quantizer).__name__} loads")
    planned = quantizer.planned_bytes(load.entries, load.rules) if quantizer else {}
    floats = {each.path: load.rules.targets[each.path].nbytes for each in projections}
    require_room([planned.get(path, nbytes) for path, nbytes in floats.items()], working=max(floats.values()))
