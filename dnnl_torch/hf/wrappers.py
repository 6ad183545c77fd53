"""Find the model inside the modules that wrap one."""

from __future__ import annotations

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .internals import uncompiled


def unwrapped(model: nn.Module, *, adapters_too: bool = False) -> nn.Module:
    """What torch.compile, data parallelism or PEFT was given. Anything else, even what is no module, is returned."""
    if not isinstance(model, nn.Module):
        return model
    inner = model.module if isinstance(model, DistributedDataParallel | DataParallel) else uncompiled(model)
    if adapters_too and is_from_peft(model):
        children = dict(model.named_children())
        inner = children.get("base_model", children.get("model", model))
    return model if inner is model else unwrapped(inner, adapters_too=adapters_too)


def replaced_forward(module: nn.Module) -> object:
    """A `forward` that was set on the module itself, or None. accelerate's device hook is looked through."""
    attributes = vars(module)
    return attributes.get("_old_forward" if "_hf_hook" in attributes else "forward")


def is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")
