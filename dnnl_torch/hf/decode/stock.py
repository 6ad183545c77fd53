"""Whether a model's Python may be skipped: all its code is from libraries that we know, and nothing watches it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...layout.packed import Packed
from ..host.placement import is_kept
from ..internals import attention_implementation, implementation_of, records_outputs
from ..quantizer import METHOD
from ..shortcuts import own_class
from ..torch_internals import forward_hooks, global_forward_hooks
from ..wrappers import is_from_peft

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PEFT = getattr(importlib.util.find_spec("peft"), "submodule_search_locations", ())
_FOLDERS = tuple(folder + os.sep for folder in (*torch.__path__, *transformers.__path__, *_PEFT, _OURS))
_PACKAGES = ("torch", "transformers", "peft", "dnnl_torch", "builtins", "functools")
_LORA_LAYERS = tuple(f"peft.tuners.lora.layer.{name}" for name in ("Embedding", "Linear", "ParamWrapper"))
_TENSOR_TYPES = (torch.Tensor, nn.Parameter, Packed)
_ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Declined(Exception):
    """A faster way does not apply to a model. The message says why."""


def check_stock(model: PreTrainedModel) -> torch.device:
    """Raises `Declined`, or gives the one device that the model is on."""
    if any(global_forward_hooks()):
        raise Declined("a hook is set for all modules")
    devices, classes, on_host = set(), set(), _modules_on_host(model)
    for name, module in model.named_modules():
        if module.training:
            raise Declined(f"{name or 'the model'} is in training mode")
        if is_from_peft(module) and not _is_plain_lora(module):
            raise Declined(f"{name} is an adapter other than plain LoRA")
        if type(module) not in classes and not all(map(_is_stock_class, {type(module), own_class(module)})):
            raise Declined(f"{name or 'the model'} is a {type(module).__name__} whose code is not transformers' own")
        classes.add(type(module))
        if module is not model:  # What is attached to the model itself runs outside its class's `forward`.
            _check_attachments(name, module)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if type(tensor) not in _TENSOR_TYPES:
                raise Declined(f"{name} holds a {type(tensor).__name__}")
            if module not in on_host:
                devices.add(tensor.device)
            elif not tensor.is_cpu:
                raise Declined(f"{name} belongs on the host, and has a tensor on {tensor.device}")
        if isinstance(module, PreTrainedModel):
            _check_config(module.config)
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        raise Declined(f"the model is on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop()


def check_experts(model: PreTrainedModel) -> None:
    """The fused step runs `moe`, which must not overrule the user's choice of another implementation."""
    for module in model.modules():
        if hasattr(module, "has_gate") and (implementation := implementation_of(module)) != METHOD:
            raise Declined(f"the experts' implementation is {implementation!r}")


def _modules_on_host(model: PreTrainedModel) -> set[nn.Module]:
    """Experts that the host keeps, with their parts and their adapters."""
    found: set[nn.Module] = set()
    for name, module in model.named_modules():
        is_adapter = is_from_peft(module) and _is_plain_lora(module)
        if is_kept(module.get_base_layer() if is_adapter else module):  # type: ignore[operator]
            if is_adapter and len(module.active_adapters) > 1:  # type: ignore[arg-type]
                raise Declined(f"{name} joins several adapters on the host, which a graph would not repeat")
            found.update(module.modules())
    return found


def _is_plain_lora(module: nn.Module) -> bool:
    """Other adapters, and variants such as DoRA, may keep state from one call to the next."""
    return f"{type(module).__module__}.{type(module).__name__}" in _LORA_LAYERS and not module.lora_variant


def _check_attachments(name: str, module: nn.Module) -> None:
    if not all(records_outputs(hook) for hooks in forward_hooks(module) for hook in hooks.values()):
        raise Declined(f"{name} has a hook")
    for attribute, value in vars(module).items():
        if callable(value) and not _is_stock(value):
            raise Declined(f"{name}.{attribute} has been replaced")
    if "forward" in vars(module):
        raise Declined(f"{name}.forward has been replaced")
    if getattr(module, "max_norm", None) is not None:
        raise Declined(f"{name} renormalizes its weight as it runs")


def _check_config(config: PreTrainedConfig) -> None:
    for name in _EXTRA_OUTPUTS:
        if getattr(config, name, False):
            raise Declined(f"the configuration sets {name}")
    if not getattr(config, "is_causal", True):
        raise Declined("attention is not causal")
    name = attention_implementation(config) or "eager"
    if name not in _ATTENTIONS or not _is_stock(ALL_ATTENTION_FUNCTIONS.get(name, len)):
        raise Declined(f"the attention implementation {name!r} is not transformers' own")


def _is_stock_class(kind: type[nn.Module]) -> bool:
    """Its `forward` and `__call__`, and the methods and functions of its file that they name, however indirectly."""
    if not _is_stock(kind):
        return False
    waiting: list[object] = [kind.forward, kind.__call__]
    seen = set()
    while waiting:
        if id(function := waiting.pop()) in seen:
            continue
        seen.add(id(function))
        if not _is_stock(function):
            return False
        for layer in _layers(function):
            if isinstance(layer, FunctionType) and layer.__globals__.get("__name__") == kind.__module__:
                named = (layer.__globals__.get(name, vars(kind).get(name)) for name in layer.__code__.co_names)
                waiting += [value for value in named if callable(value) and not isinstance(value, type)]
    return True


def _layers(function: object) -> Iterator[object]:
    """A callable, and what it wraps."""
    while function is not None:
        if isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, nn.Module) and not any(forward_hooks(function)):
            function = function.forward
        elif isinstance(function, FunctionType) and function.__globals__ is vars(contextlib):
            function = vars(function).get("__wrapped__")
        elif (inner := _inside_kernels_wrapper(function)) is not None:
            function = inner
        else:
            yield function
            function = getattr(function, "__wrapped__", None)


def _inside_kernels_wrapper(forward: object) -> object:
    """Where the `kernels` package is installed, it wraps attention's `forward`, and makes modules of functions."""
    if isinstance(forward, FunctionType) and forward.__globals__.get("__name__", "").startswith("kernels."):
        return getattr(forward, "__wrapped__", None) or inspect.getclosurevars(forward).nonlocals.get("func")
    return None


def _is_stock(function: object) -> bool:
    """Judged by the file of its code, since `functools.wraps` gives a patch the names of the original."""
    for layer in _layers(function):
        if isinstance(layer, FunctionType):
            if not layer.__code__.co_filename.startswith(_FOLDERS):
                return False
        elif not isinstance(layer, BuiltinFunctionType):
            kind = layer if isinstance(layer, type) else type(layer)
            if kind.__module__.partition(".")[0] not in _PACKAGES:
                return False
    return True
