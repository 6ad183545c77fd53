"""An operator's kernel for the Autograd key.

torch.library.register_autograd costs several microseconds a call, refuses torch.func.grad and drops tangents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import torch_internals
from ..core.dispatch import restriction, using
from ..core.errors import InvalidArguments, Unimplemented


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments, those in lists included."""
    items = (item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


def recorder(
    op: Any, setup_context: Callable[..., None] | None, backward: Callable[..., Any] | None
) -> Callable[..., Any]:
    """A function of (dispatch keys, every argument) that runs `op` and adds it to the graph."""
    name, parameters = op.__name__.removesuffix(".default"), torch_internals.parameters(op)
    positional = sum(not parameter.is_keyword_only for parameter in parameters)
    keywords = [parameter.name for parameter in parameters[positional:]]

    def run(keys: Any, inputs: Sequence[Any]) -> Any:
        named = dict(zip(keywords, inputs[positional:], strict=True))
        return torch_internals.below_autograd(op, keys, *inputs[:positional], **named)

    def run_unrecorded(keys: Any, inputs: Sequence[Any]) -> Any:
        for tensor in tensors_in(inputs):
            if (tensor.requires_grad and torch.is_grad_enabled()) or torch_internals.has_tangent(tensor):
                raise InvalidArguments(f"{name}: an argument needs a gradient; a call with out= has no autograd")
        return run(keys, inputs)

    if any(parameter.is_written for parameter in parameters):
        return run_unrecorded

    def forward(ctx: Any, call: tuple[Any, Sequence[Any], tuple[bool, bool]], *_: Tensor) -> Any:
        keys, inputs, modes = call
        with torch_internals.in_autograd_modes(*modes):  # Transforms further out have yet to record this call.
            output = run(keys, inputs)
        ctx.restriction = restriction()  # A GPU's backward runs on autograd's own thread, which `using` does not reach.
        ctx.needs = tuple(map(_needs_gradient, inputs))
        if setup_context:
            _with_needs(ctx, setup_context, inputs, output)
        return tuple(output) if isinstance(output, list) else output

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if backward is None:
            raise Unimplemented(f"{name} has no derivative, so what it computed cannot be differentiated again")
        with using(restriction() or ctx.restriction), torch_internals.without_autocast():
            results = _with_needs(ctx, backward, *grads)
        return None, *_for_each_tensor(ctx.needs, results if isinstance(results, tuple) else (results,))

    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise Unimplemented(f"{name}: forward-mode differentiation is not supported; use reverse mode")

    methods = {"forward": forward, "backward": differentiate, "jvp": jvp}
    node: Any = type(f"dnnl_torch_{name}", (torch_internals.Node,), {k: staticmethod(f) for k, f in methods.items()})

    def record(keys: Any, inputs: Sequence[Any]) -> Any:
        with torch_internals.recording_one_level():
            return node.apply((keys, inputs, torch_internals.autograd_modes()), *tensors_in(inputs))

    return record


def _needs_gradient(value: Any) -> bool | list[bool] | None:
    """None for an argument that holds no tensor."""
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        return [tensor.requires_grad for tensor in value]
    return value.requires_grad if isinstance(value, Tensor) else None


def _with_needs(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with a `needs_input_grad` that follows the schema, where the node's follows its tensors."""
    flat, ctx.needs_input_grad = ctx.needs_input_grad, tuple(need or False for need in ctx.needs)
    try:
        return function(ctx, *args)
    finally:
        ctx.needs_input_grad = flat


def _for_each_tensor(needs: Sequence[Any], results: Sequence[Any]) -> list[Tensor | None]:
    flat: list[Tensor | None] = []
    for position, need in enumerate(needs):
        result = results[position] if position < len(results) else None
        if isinstance(need, list):
            flat += result or [None] * len(need)
        elif need is not None:
            flat.append(result)
    return flat
