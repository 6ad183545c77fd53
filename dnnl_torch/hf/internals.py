"""The private names of transformers that we use, and our patch of it. Check a new release against this file."""

from __future__ import annotations

from torch import Tensor, nn


def was_loaded(parameter: Tensor) -> bool:
    """Whether `from_pretrained` filled it from a file. The answer holds until the missing ones are initialized."""
    return getattr(parameter, "_is_hf_initialized", False)


def gate_name(has_gate: bool) -> str:
    """The attribute of an experts module that is called between its two products."""
    return "_apply_gate" if has_gate else "act_fn"


def apply_post_expert_norm(experts: nn.Module, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)  # type: ignore[operator]


def implementation_of(experts: nn.Module) -> str | None:
    """The `experts_implementation` that the module's next call will use. `generate` switches it for a while."""
    return experts.config._experts_implementation  # type: ignore[union-attr, return-value]
