"""Experts spread over the ranks of a DeviceMesh."""

from typing import TYPE_CHECKING

import torch

from ..core.errors import Unimplemented

if TYPE_CHECKING:
    from .expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]


def __getattr__(name: str) -> "type[ExpertParallel]":
    """Import on first use: torch.distributed.tensor is slow to load, and some builds of PyTorch lack it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not torch.distributed.is_available():
        raise Unimplemented(f"{name} needs torch.distributed, and this build of PyTorch lacks it")
    from .expert_parallel import ExpertParallel

    return ExpertParallel
