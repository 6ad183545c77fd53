"""The private names of the `kernels` package. Where it is installed, transformers' rotary functions are modules.

Such a module calls the function in its closure, until `kernelize` gives it another `forward`. In later releases it
first looks for a twin of itself in the attention module, and that is what `kernelize` changes.
"""

from __future__ import annotations

from types import FunctionType, MethodType

from torch import nn

from ..recognition import Facts


def plain_function(facts: Facts, value: object) -> object:
    """The function that `value` would call for the facts' module, if it is such a wrapper. Otherwise `value`."""
    kind = type(value)
    if not (isinstance(value, nn.Module) and kind.__name__ == "Func"):
        return value
    twins = facts.attribute(facts.module, "_kernel_funcs")
    wrappers = [facts.entry(twins, name) for name in twins] if isinstance(twins, dict) else []
    forward = facts.attribute(kind, "forward")
    if type(forward) is not FunctionType or not forward.__module__.startswith("kernels."):
        return value
    if not all(
        _runs(facts, each, forward) for each in (value, *wrappers) if isinstance(each, nn.Module) and type(each) is kind
    ):
        return value
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else value


def _runs(facts: Facts, wrapper: nn.Module, forward: FunctionType) -> bool:
    method = facts.attribute(wrapper, "forward")
    return type(method) is MethodType and method.__func__ is forward and facts.calls_only_forward(wrapper)
