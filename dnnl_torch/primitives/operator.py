"""Registration with PyTorch, and the short cut past its dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import torch_internals
from ..core.dispatch import restriction, using
from ..core.errors import Unimplemented

LIBRARY = torch.library.Library("dnnl_torch", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Register an operator. The dispatcher omits trailing defaults, so `kernel` and `fake` repeat them."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if torch_internals.in_forward_ad():
            raise Unimplemented(f"{name}: forward-mode differentiation is not supported")
        return kernel(*args, **kwargs)

    LIBRARY.impl(name, guarded, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dnnl_torch::{name}", fake, lib=LIBRARY)
    if setup_context and backward:
        _register_autograd(name, setup_context, backward)
    return getattr(torch.ops.dnnl_torch, name).default


def _register_autograd(name: str, setup_context: Callable[..., None], backward: Callable[..., Any]) -> None:
    # A GPU's backward runs on autograd's own thread, which `using` does not reach.
    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.restriction = restriction()
        setup_context(ctx, inputs, output)

    def restricted(ctx: Any, *grads: Any) -> Any:
        with using(restriction() or ctx.restriction):
            return backward(ctx, *grads)

    torch.library.register_autograd(f"dnnl_torch::{name}", restricted, setup_context=remember, lib=LIBRARY)


def can_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether calling the kernel at once does all that the operator would."""
    if torch.compiler.is_compiling() or torch_internals.is_observed():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (recording and tensor.requires_grad) or tensor.is_meta or tensor.is_neg()
        ):
            return False
    return True
