"""An operator's node in the autograd graph.

torch.library.register_autograd costs several microseconds a call, refuses torch.func.grad and drops tangents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import torch_internals
from ..core.dispatch import restriction, using
from ..core.errors import InvalidArguments, Unimplemented


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments, those in lists included."""
    items = (item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


class Needs(NamedTuple):
    """Which arguments need a gradient. An operator's formulas follow its schema, and its node only its tensors."""

    by_argument: tuple[bool | list[bool], ...]
    places: tuple[tuple[int, int | None], ...]  # Of each tensor: its argument, and its index if that is a list.

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> Needs:
        flags: list[bool | list[bool]] = [False] * len(arguments)
        places: list[tuple[int, int | None]] = []
        for position, value in enumerate(arguments):
            if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
                flags[position] = [tensor.requires_grad for tensor in value]
                places += [(position, index) for index in range(len(value))]
            elif value is not None and isinstance(value, Tensor):
                flags[position] = value.requires_grad
                places.append((position, None))
        return cls(tuple(flags), tuple(places))

    def for_each_tensor(self, by_argument: Sequence[Any]) -> list[Any]:
        """`by_argument` may stop short, and may have None for a whole list."""
        values: Sequence[Any] = (*by_argument, *[None] * len(self.by_argument))
        return [values[at] if index is None or not values[at] else values[at][index] for at, index in self.places]


def define_node(name: str, setup_context: Callable[..., None] | None, backward: Callable[..., Any] | None) -> Any:
    """A class whose apply((run, arguments, needs), *tensors) gives run(*arguments), and adds it to the graph."""

    def forward(ctx: Any, call: tuple[Callable[..., Any], Sequence[Any], Needs], *_: Tensor) -> Any:
        run, arguments, ctx.needs = call
        output = run(*arguments)
        ctx.restriction = restriction()  # A GPU's backward runs on autograd's own thread, which `using` does not reach.
        if setup_context:
            _with_needs(ctx, setup_context, arguments, output)
        return tuple(output) if isinstance(output, list) else output

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if backward is None:
            raise Unimplemented(f"{name} has no derivative, so what it computed cannot be differentiated again")
        if ctx.restriction and not restriction():
            with using(ctx.restriction):
                return differentiate(ctx, *grads)
        if torch_internals.in_autocast():
            with torch_internals.without_autocast():
                return differentiate(ctx, *grads)
        results = _with_needs(ctx, backward, *grads)
        return None, *ctx.needs.for_each_tensor(results if isinstance(results, tuple) else (results,))

    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise Unimplemented(f"{name}: forward-mode differentiation is not supported; use reverse mode")

    methods: dict[str, Any] = {"forward": forward, "backward": differentiate, "jvp": jvp}
    return type(f"dnnl_torch_{name}", (torch_internals.Node,), {k: staticmethod(f) for k, f in methods.items()})


def recorder(
    op: Any, setup_context: Callable[..., None] | None, backward: Callable[..., Any] | None
) -> Callable[..., Any]:
    """A function of (dispatch keys, every argument) that runs `op` and adds it to the graph."""
    name, parameters = op.__name__.removesuffix(".default"), torch_internals.parameters(op)
    positional = sum(not parameter.is_keyword_only for parameter in parameters)
    keywords = [parameter.name for parameter in parameters[positional:]]
    node = define_node(name, setup_context, backward)

    def run(keys: Any, arguments: Sequence[Any]) -> Any:
        named = dict(zip(keywords, arguments[positional:], strict=True))
        return torch_internals.below_autograd(op, keys, *arguments[:positional], **named)

    def run_unrecorded(keys: Any, arguments: Sequence[Any]) -> Any:
        for tensor in Needs.of(arguments).for_each_tensor(arguments):
            if (tensor.requires_grad and torch.is_grad_enabled()) or torch_internals.has_tangent(tensor):
                raise InvalidArguments(f"{name}: an argument needs a gradient; a call with out= has no autograd")
        return run(keys, arguments)

    def record(keys: Any, arguments: Sequence[Any]) -> Any:
        modes, needs = torch_internals.autograd_modes(), Needs.of(arguments)

        def run_as_called(*arguments: Any) -> Any:
            with torch_internals.in_autograd_modes(*modes):  # Transforms further out have yet to record this call.
                return run(keys, arguments)

        with torch_internals.recording_one_level():
            return node.apply((run_as_called, arguments, needs), *needs.for_each_tensor(arguments))

    return run_unrecorded if any(parameter.is_written for parameter in parameters) else record


def _with_needs(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
    flat, ctx.needs_input_grad = ctx.needs_input_grad, ctx.needs.by_argument
    try:
        return function(ctx, *args)
    finally:
        ctx.needs_input_grad = flat
