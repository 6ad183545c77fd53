"""Keeps Python's garbage collector out of a load."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A checkpoint's 100,000 names make so many objects that Python would search the whole process several times.

    Those objects are in no cycle, so they go as soon as they are dropped.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
