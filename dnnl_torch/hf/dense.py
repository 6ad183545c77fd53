"""The weights of a model's linear layers and embeddings, and which of them `quantize` takes."""

from __future__ import annotations

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType

from torch import nn
from transformers import PreTrainedModel

from ..formats.schemes import SCHEMES
from .other_libraries import holder_of
from .projections import Projection
from .wrappers import is_from_peft

_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
_DESCRIPTIONS = ("dtype", "device", "shape")  # What a Packed gives as any tensor does.


def head_scheme(dense: str) -> str:
    """The output head keeps at least 8 bits."""
    if SCHEMES[dense].codes.bits >= 8:
        return dense
    return "w8a8" if SCHEMES[dense].activations else "int8"


def dense_projections(model: nn.Module) -> list[Projection]:
    """Of every linear layer and embedding, unless another library has quantized it.

    An embedding is quantized only by being tied, so it counts as a head.
    """
    heads = {part.get_output_embeddings() for part in model.modules() if isinstance(part, PreTrainedModel)}
    return [
        Projection(module, "weight", f"{path}.weight", "dense" if _is_inner(module, heads) else "head")
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding) and "weight" in dict(module.named_parameters(recurse=False))
        if not holder_of(module.weight)
    ]


def _is_inner(module: nn.Module, heads: set[nn.Module | None]) -> bool:
    return isinstance(module, nn.Linear) and module not in heads


def tied_groups(model: nn.Module) -> list[list[Projection]]:
    """`dense_projections`, with those that share a parameter together."""
    groups = defaultdict(list)
    for projection in dense_projections(model):
        groups[id(projection.module.weight)].append(projection)
    return list(groups.values())


def declared_groups(model: PreTrainedModel) -> list[list[Projection]]:
    """`tied_groups` by what the model declares. A load ties weights late, and offloading unties them."""
    groups = defaultdict(list)
    for projection in dense_projections(model):
        groups[model.all_tied_weights_keys.get(projection.path, projection.path)].append(projection)
    return list(groups.values())


def quantizable(model: PreTrainedModel) -> list[list[Projection]]:
    """The tied groups that hold a linear layer's weight, and in which every module can work with a Packed."""
    groups = _working_with_packed(model, tied_groups(model))
    return [group for group in groups if any(isinstance(each.module, nn.Linear) for each in group)]


def packable(model: PreTrainedModel) -> list[list[Projection]]:
    """The same for a model that is being loaded, whose weights are not tied yet. Lone embeddings count too."""
    return _working_with_packed(model, declared_groups(model))


def _working_with_packed(model: PreTrainedModel, groups: list[list[Projection]]) -> list[list[Projection]]:
    body = set(model.base_model.modules())
    return [
        group
        for group in groups
        if len({each.role for each in group}) == 1
        # Any other head, such as a classifier, is small and often has yet to be trained.
        and all((each.role == "head" or each.module in body) and _can_be_packed(model, each) for each in group)
    ]


def _can_be_packed(model: nn.Module, projection: Projection) -> bool:
    *names, _ = projection.path.split(".")
    own_name, module = names[-1], model
    for name in names:
        if is_from_peft(module):
            if name != "base_layer":  # The rest is an adapter.
                return False
        elif own_name in _weights_read(type(module)):  # type: ignore[arg-type]
            return False
        module = module.get_submodule(name)
        kind = type(module).__name__
        if "Router" in kind or kind.endswith(("Gate", "Gating")):
            return False
    is_router = own_name in _ROUTER_NAMES or (own_name == "base_layer" and names[-2] in _ROUTER_NAMES)
    return not is_router and "self" not in _weights_read(type(module))  # type: ignore[arg-type]


@functools.cache
def _weights_read(kind: type[nn.Module]) -> frozenset[str]:
    """Each `name` for which the class computes with `name.weight` by itself, as Mamba's layers do."""
    return frozenset(
        name
        for base in kind.__mro__
        if base not in (nn.Linear, nn.Embedding, PreTrainedModel)
        for method, function in vars(base).items()
        if isinstance(function, FunctionType) and not any(word in method for word in ("init", "reset", "resize"))
        for name in _owners_of_weights(inspect.unwrap(function))
    )


def _owners_of_weights(function: FunctionType) -> Iterator[str]:
    if "weight" not in function.__code__.co_names:  # Taking every method apart would add 0.1 s to a load.
        return
    steps = [step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG"]
    for owner, step, use in zip(steps, steps[1:], steps[2:], strict=False):
        if (step.opname, step.argval) == ("LOAD_ATTR", "weight") and use.argval not in _DESCRIPTIONS:
            # Since Python 3.13 one instruction may load two variables.
            yield owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval
