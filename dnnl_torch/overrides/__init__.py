"""PyTorch's own operators on our kernels, wherever ours are faster and mean the same."""

from __future__ import annotations

import threading
from collections import Counter

import torch

from ..core.errors import Unimplemented
from ..core.request import restriction
from . import elementwise, gains, originals, products
from .interception import TALLIES, Interception

_RULES = products.RULES | elementwise.RULES
_interceptions: dict[tuple[str, str], Interception] = {}
_users: Counter[tuple[str, str]] = Counter()
_lock = threading.Lock()


class Override:
    """What `override` returns.

    operators   the names of the aten operators that it has taken over, such as "mm" and "add.Tensor"
    served      by operator, the calls that our kernels have run while it was on
    passed      by operator, those that went on to PyTorch's
    """

    def __init__(self, slots: list[tuple[str, str]]) -> None:
        self.operators = tuple(dict.fromkeys(name for name, _ in slots))
        self.served: Counter[str] = Counter()
        self.passed: Counter[str] = Counter()
        self._slots = slots
        with _lock:
            for name, device in slots:
                if not _users[name, device]:
                    _interceptions[name, device] = Interception(name, device, _RULES[name], gains.test(name, device))
                _users[name, device] += 1
            TALLIES.append(self)

    def remove(self) -> None:
        """Give PyTorch its operators back, unless another override holds them. A second call does nothing."""
        with _lock:
            if self not in TALLIES:
                return
            TALLIES.remove(self)
            for slot in self._slots:
                _users[slot] -= 1
                if not _users[slot]:
                    _interceptions.pop(slot).remove()

    def __enter__(self) -> Override:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        names = sorted(self.served | self.passed)
        rows = (f"\n  {name:20}{self.served[name]:8} served{self.passed[name]:8} passed on" for name in names)
        return f"override of {len(self.operators)} operators, {'on' if self in TALLIES else 'off'}{''.join(rows)}"


def override() -> Override:
    """Run PyTorch's own operators on our kernels, in the whole process, until `.remove()` or the end of a `with`.

    Calls that we would slow down, or that mean something else here, go on to PyTorch. Within `using(family)`, speed is
    no reason: every operator is taken over, and the family gets each call that it can take.
    """
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    wanted = [(name, on) for name in _RULES for on in devices if restriction() or gains.test(name, on)]
    slots = [slot for slot in wanted if originals.is_reachable(*slot)]
    if wanted and not slots:
        raise Unimplemented(f"override: torch {torch.__version__} cannot hand calls back to its own kernels; 2.9 can")
    return Override(slots)
