"""The way from a warm eager call to its kernel, past the dispatcher and past the reading of each tensor's spec."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..core import dispatch, faults, torch_internals, verbose
from ..core.dispatch import Run
from ..core.spec import ALIGNMENT
from .autograd import Needs
from .operator import allows_tf32, is_plain

Prepare = Callable[..., Run]
"""Plans a call from an operator's arguments. The result takes such arguments too, and must hold none of the first."""

_CALLS_WITH_ONE_KEY = 8
_address = Tensor.data_ptr


class _Known(NamedTuple):
    present: Callable[[Sequence[Tensor | None]], Sequence[Tensor]]
    are_alike: Callable[..., bool]
    run: Run
    needs: Needs | None  # None unless the call is recorded for autograd.


class Shortcut:
    """Does what `operator` does, calling it only where a mode, transform, subclass or tracer has to see the call.

    describe    takes the same arguments, and raises if they are malformed
    node        if given, records calls that need a gradient; those are planned by `prepare_training`, or `prepare`
    """

    def __init__(
        self,
        operator: Run,
        describe: Run,
        prepare: Prepare,
        node: Any = None,
        prepare_training: Prepare | None = None,
    ) -> None:
        self._operator, self._describe, self._prepare = operator, describe, prepare
        self._node, self._prepare_training = node, prepare_training or prepare

    def __call__(self, arguments: Sequence[Any], tensors: Sequence[Any], attributes: Hashable) -> Any:
        """`tensors` are those among `arguments`, in order and with None for an absent one. `attributes` is the rest."""
        if is_compiling():
            return self._operator(*arguments)
        if torch_internals.is_observed():
            return self._dispatch(arguments)
        try:
            modes = dispatch.request(), torch.is_grad_enabled(), allows_tf32(tensors[0])
            key = self, modes, tensors[0].shape, attributes, tuple(map(type, arguments))
            candidates = dispatch.recall(key) or ()
        except (AttributeError, TypeError, RuntimeError):
            return self._dispatch(arguments)
        for pick, are_alike, run, needs in candidates:
            if are_alike(*(present := pick(tensors))) and _are_aligned(present):
                faults.raise_pending()
                return run(*arguments) if needs is None else self._node.apply((run, arguments, needs), *present)
        return self._first_call(key, candidates, arguments, tensors)

    def _first_call(self, key: Any, others: Sequence[_Known], arguments: Sequence[Any], tensors: Sequence[Any]) -> Any:
        positions = [position for position, tensor in enumerate(tensors) if tensor is not None]
        present = [tensors[position] for position in positions]
        if not all(map(is_plain, present)):
            return self._dispatch(arguments)
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present)
        if recorded and self._node is None:
            return self._dispatch(arguments)
        run = (self._prepare_training if recorded else self._prepare)(*arguments)
        needs = Needs.of(arguments) if recorded else None
        if _are_aligned(present) and not verbose.TOPICS:
            known = _Known(itemgetter(*positions), torch_internals.matcher(present), run, needs)
            dispatch.keep(key, (known, *others)[:_CALLS_WITH_ONE_KEY])
        return run(*arguments) if needs is None else self._node.apply((run, arguments, needs), *present)

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        try:
            return self._operator(*arguments)
        except RuntimeError:
            self._describe(*arguments)  # If the dispatcher could not parse an argument, this says which.
            raise


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    addresses = [*map(_address, tensors)]
    return math.gcd(ALIGNMENT, *addresses) == ALIGNMENT and all(addresses)
