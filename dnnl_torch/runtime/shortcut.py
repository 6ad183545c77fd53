"""The way from an eager product to its kernel and its autograd node, past the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from ..core import torch_internals
from ..core.dispatch import Run
from . import replay
from .autograd import Needs
from .operator import allows_tf32, is_plain

Prepare = Callable[..., Run]
"""Plans a call from an operator's arguments. The result takes such arguments too, and must hold none of the first."""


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

    def call(self, arguments: Sequence[Any], tensors: Sequence[Any], attributes: Sequence[Any]) -> Any:
        """`tensors` are those among `arguments`, in order and with None for an absent one. `attributes` is the rest."""
        if is_compiling():
            return self._operator(*arguments)
        if torch_internals.is_observed():
            return self._dispatch(arguments)
        inputs = [tensor for tensor in tensors if tensor is not None]
        key, known = replay.find((self, attributes, allows_tf32(tensors[0]), *map(type, tensors)), None, inputs)
        if known is None:
            if not (key and (known := self._plan(arguments, inputs))):
                return self._dispatch(arguments)
            replay.keep(key, None, inputs, known)
        run, needs = known
        return run(*arguments) if needs is None else self._node.apply((run, arguments, needs), *inputs)

    def _plan(self, arguments: Sequence[Any], inputs: Sequence[Any]) -> tuple[Run, Needs | None] | None:
        if not all(map(is_plain, inputs)):
            return None
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            return self._prepare(*arguments), None
        return (self._prepare_training(*arguments), Needs.of(arguments)) if self._node else None

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        try:
            return self._operator(*arguments)
        except RuntimeError:
            self._describe(*arguments)  # If the dispatcher could not parse an argument, this says which.
            raise
