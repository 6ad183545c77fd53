"""The bounded caches of plans and of warm calls. Threads share them, and they hold no tensor of a call."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

CAPACITY = 32_768
"""Entries in each cache: a server's 4096 token counts, for eight shapes of layer."""

V = TypeVar("V")

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Cache(Generic[V]):
    """The oldest entry makes room for a new one. Reading takes no lock and changes nothing."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self.get = self._entries.get
        _CLEARERS.append(self._entries.clear)

    def put(self, key: Hashable, value: V) -> None:
        with _lock:
            self._entries[key] = value
            while len(self._entries) > CAPACITY:
                self._entries.popitem(last=False)

    def __len__(self) -> int:
        return len(self._entries)


_CLEARERS: list[Callable[[], None]] = []


def clear() -> None:
    """Empty every cache, since an implementation's objections have changed."""
    with _lock:
        for clear_one in _CLEARERS:
            clear_one()
