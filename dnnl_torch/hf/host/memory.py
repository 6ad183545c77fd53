"""Refuse a load whose experts the host has no room for, before the system ends the process over it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class _Controller(NamedTuple):
    """Where one version of Linux's control groups keeps its accounts of memory."""

    mount: str
    limit: str
    usage: str
    reclaimable: tuple[str, str]  # In memory.stat.


_CONTROLLERS = {
    "": _Controller("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Controller(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def require_room(held: Sequence[int], working: int) -> None:
    """For weights of these sizes in bytes, and what it takes to put one of them together."""
    if (needed := sum(held) + working) > (free := available()):
        raise MemoryError(
            f"load: experts_device='cpu' needs {_shown(needed)} of the host's memory ({_shown(sum(held))} for the "
            f"experts, and the rest while loading), and {_shown(free)} is available; free some, or take fewer bits"
        )


def available() -> float:
    """The bytes that this process can still take without swapping. Infinite if the system does not say."""
    amounts = [math.inf]
    with contextlib.suppress(OSError, KeyError, ValueError):
        amounts.append(_table(ROOT / "proc/meminfo")["MemAvailable:"] * 1024)
    for controller, folder in _groups():
        with contextlib.suppress(OSError, ValueError):  # A group without a limit has no file, or says "max".
            limit, usage = (int((folder / name).read_text()) for name in (controller.limit, controller.usage))
            statistics = _table(folder / "memory.stat")
            amounts.append(max(limit - usage + sum(statistics.get(name, 0) for name in controller.reclaimable), 0))
    return min(amounts)


def _groups() -> Iterator[tuple[_Controller, Path]]:
    """The process's control groups and those that hold them, each of which may have a limit."""
    with contextlib.suppress(OSError, ValueError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, name, path = line.split(":", 2)
            if controller := _CONTROLLERS.get(name):
                group = Path(path.lstrip("/"))
                yield from ((controller, ROOT / controller.mount / each) for each in (group, *group.parents))


def _table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}


def _shown(nbytes: float) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
