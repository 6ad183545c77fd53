"""An operator's node in the autograd graph.

torch.library.register_autograd costs several microseconds a call, refuses torch.func.grad and drops tangents.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from ..core import torch_internals
from ..core.chain import operand_name
from ..core.errors import Unimplemented
from ..core.request import restriction, using
from ..core.spec import Spec, spec_of
from .signature import Signature

C = TypeVar("C")

Runner = Callable[[C, Sequence[Tensor], Tensor | None], Any]
"""Runs a planned call, given its record, its tensors in the record's order, and `out`. It returns the results."""


class Saved(NamedTuple, Generic[C]):
    """What a backward pass knows of its forward call. Names are those of the schema."""

    call: C  # With None for each tensor that was not kept.
    results: Mapping[str, Tensor]  # Those that were kept.
    needs: Collection[str]  # The tensors that need a gradient.
    specs: Mapping[str, Spec]  # Of every tensor that was given, kept or not.
    dtypes: Mapping[str, torch.dtype]


class Gradients(abc.ABC, Generic[C]):
    """An operator's derivative."""

    constant_results: ClassVar[Collection[str]] = ()  # Those that have none.

    @abc.abstractmethod
    def keeps(self, call: C, needs: Collection[str]) -> Collection[str]:
        """The arguments and results that `backward` will read. The answer must hold for any call like this one."""

    @abc.abstractmethod
    def backward(self, saved: Saved[C], grad: Any, /) -> Mapping[str, Tensor | None]:
        """The gradients of at least `saved.needs`.

        `grad` is the result's gradient. With several results it is a tuple, with None for each that nobody used.
        """


class Recording(Generic[C]):
    """All that a node saves of a call but the tensors. Warm calls share one."""

    def __init__(
        self, signature: Signature[C], results: Sequence[str], gradients: Gradients[C] | None, call: C
    ) -> None:
        tensors = signature.tensors(call)
        self.names = tuple(tensors)
        self.needs = frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)
        self._specs = {name: spec_of(tensor, has_data=False) for name, tensor in tensors.items()}
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        kept = gradients.keeps(call, self.needs) if gradients else ()
        self._signature, self._attributes = signature, [_attribute(field.of(call)) for field in signature.fields]
        # For each tensor that is kept: its position among the call's tensors, and that of its field.
        self._places = [
            (self.names.index(name), position)
            for position, field in enumerate(signature.fields)
            if field.holds_tensors and field.name in kept and field.of(call) is not None
            for name in (map(operand_name, range(len(field.of(call)))) if field.is_list else (field.name,))
        ]
        self._lists = [position for position, field in enumerate(signature.fields) if field.is_list]
        self._results = {name: position for position, name in enumerate(results) if name in kept}

    def to_save(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return [results[at] for at in self._results.values()] + [tensors[at] for at, _ in self._places]

    def restore(self, saved: Sequence[Tensor]) -> Saved[C]:
        remaining, values = iter(saved), list(self._attributes)
        results = {name: next(remaining) for name in self._results}
        for (_, field), tensor in zip(self._places, remaining, strict=True):
            values[field] = [*(values[field] or ()), tensor] if field in self._lists else tensor
        return Saved(self._signature.build(*values), results, self.needs, self._specs, self._dtypes)


def _attribute(value: Any) -> Any:
    """None for tensors, and a copy of any other list, which its owner may change."""
    if isinstance(value, Tensor) or (isinstance(value, (list, tuple)) and any(isinstance(v, Tensor) for v in value)):
        return None
    return tuple(value) if isinstance(value, list) else value


def define_node(name: str, results: Sequence[str], gradients: Gradients[C] | None) -> Any:
    """A class whose apply((recording, runner, call), *tensors) runs the call, and adds it to the graph."""
    constant = [results.index(result) for result in gradients.constant_results] if gradients else []

    def forward(ctx: Any, recorded: tuple[Recording[C], Runner[C], C], *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        recording, runner, call = recorded
        output = runner(call, tensors, None)
        ctx.recording = recording
        ctx.restriction = restriction()  # A GPU's backward runs on autograd's own thread, which `using` does not reach.
        if isinstance(output, Tensor):
            ctx.save_for_backward(*recording.to_save(tensors, (output,)))
            return output
        ctx.save_for_backward(*recording.to_save(tensors, output))
        ctx.mark_non_differentiable(*[output[position] for position in constant])
        ctx.set_materialize_grads(False)
        return tuple(output)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if gradients is None:
            raise Unimplemented(f"{name} has no derivative, so what it computed cannot be differentiated again")
        if ctx.restriction and not restriction():
            with using(ctx.restriction):
                return backward(ctx, *grads)
        if torch_internals.in_autocast():
            with torch_internals.without_autocast():
                return backward(ctx, *grads)
        found = gradients.backward(ctx.recording.restore(ctx.saved_tensors), grads if len(results) > 1 else grads[0])
        return None, *map(found.get, ctx.recording.names)

    def jvp(ctx: object, *tangents: Tensor) -> None:
        raise Unimplemented(f"{name}: forward-mode differentiation is not supported; use reverse mode")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(f"dnnl_torch_{name}", (torch_internals.Node,), methods)
