"""A prompt's attention on a CPU, on `attend_prompt`.

An attention module asks transformers' registry for a function at every call. An optimized one asks a view of that
registry, which puts ours in front of the functions that it knows. The model's setting stays as it is, and so do its
masks, its checkpoints and all that it does on another device.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations import sdpa_attention

from ...backends.cpu import attention_gains
from ...core.errors import InvalidArguments, Unimplemented
from ...core.torch_internals import has_interceptor, in_autocast, in_forward_ad
from ...ops.attend_prompt import attend_prompt
from ...runtime.operator import needs_gradient
from ..internals import attention_implementation, records_outputs
from ..model_internals import may_want_attention_weights
from ..recognition import Facts
from ..torch_internals import forward_hooks, global_forward_hooks, has_function_mode
from .fingerprints import fingerprint
from .guards import is_ordinary
from .scopes import globals_read

Attention = Callable[..., object]
"""Takes a module, queries, keys, values and a mask, and gives the result and perhaps the weights."""
Options = Mapping[str, object]
Shortcut = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor | None, Options], Tensor | None]

_REGISTRY, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
# The file matters too: we give no weights, and another family with a copy of the function may use them.
_EAGER_WITH_SINKS = "transformers.models.gpt_oss.modeling_gpt_oss", "a0557dadc0810fdf"
_SDPA_OPTIONS = {
    *("dropout", "scaling", "is_causal"),
    # These pass by on their way to other attention functions. Windows and packed sequences are in the mask.
    *("sliding_window", "position_ids", "cache_position", "use_cache", "num_items_in_batch", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}


def asks_registry(forward: Callable[..., object]) -> bool:
    return _REGISTRY in globals_read(forward)


def attention_globals(facts: Facts, forward: FunctionType) -> dict[str, object]:
    """The view of the registry, if `forward` asks transformers' own."""
    registry = facts.entry(forward.__globals__, _REGISTRY) if asks_registry(forward) else None
    if type(registry) is not AttentionInterface:
        return {}
    return {_REGISTRY: _RegistryView(registry, _eager_with_sinks(facts, forward))}


def present_objection(facts: Facts, forward: Callable[..., object]) -> str | None:
    """Why a module with the view would not use our kernel, as its type and its settings are now."""
    inner, module = inspect.unwrap(forward), facts.module
    config = getattr(module, "config", None)
    name = (attention_implementation(config) or "eager") if isinstance(config, PreTrainedConfig) else "sdpa"
    if name == "eager" and _eager_with_sinks(facts, inner) is None:
        return "its attention is 'eager', which also gives the weights"
    if name != "eager" and not _is_stock_sdpa(inner.__globals__[_REGISTRY].get(name)):
        return f"its attention is {name!r}, and not transformers' own 'sdpa'"
    dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
    return attention_gains.objection(next(dtypes, torch.float32))


class _RegistryView(Mapping[str, Attention]):
    def __init__(self, registry: AttentionInterface, eager_with_sinks: object) -> None:
        self._registry, self._eager_with_sinks = registry, eager_with_sinks

    def get_interface(self, *arguments: object, **options: object) -> Attention:
        own: Attention = self._registry.get_interface(*arguments, **options)
        if self._eager_with_sinks and own is self._eager_with_sinks:
            return functools.partial(_attend, _with_sinks, own)
        return functools.partial(_attend, _sdpa, own) if _is_stock_sdpa(own) else own

    def __getitem__(self, name: str) -> Attention:
        return self._registry[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._registry)

    def __len__(self) -> int:
        return len(self._registry)

    def __getattr__(self, name: str) -> object:
        return getattr(self._registry, name)


def _eager_with_sinks(facts: Facts, forward: FunctionType) -> object:
    """The eager function of `forward` if it is gpt-oss's, which has no "sdpa" to choose. Otherwise None."""
    file, digest = _EAGER_WITH_SINKS
    eager = facts.entry(forward.__globals__, _EAGER) if forward.__globals__.get("__name__") == file else None
    return eager if fingerprint(facts, eager) == digest else None


def _is_stock_sdpa(function: object) -> bool:
    """Judged by its code, since `functools.wraps` gives a patch the names of the original."""
    return (
        type(function) is FunctionType
        and function.__code__.co_filename == sdpa_attention.__file__
        and function.__code__.co_name == "sdpa_attention_forward"
        and type(torch.nn.functional.scaled_dot_product_attention) is BuiltinFunctionType
    )


def _attend(shortcut: Shortcut, own: Attention, /, *arguments: Any, **options: Any) -> object:
    rest = dict(options)
    operands = (*arguments, rest.pop("attention_mask")) if "attention_mask" in rest else arguments
    if len(operands) == 5 and getattr(operands[1], "is_cpu", False):
        module, q, keys, values, mask = operands
        if _is_plain_prompt(module, q, keys, values, mask, rest):
            with contextlib.suppress(InvalidArguments, Unimplemented):
                if (result := shortcut(module, q, keys, values, mask, rest)) is not None:
                    return result, None
    return own(*arguments, **options)


def _is_plain_prompt(
    module: nn.Module, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: Options
) -> bool:
    """Whether only the result is wanted, and our kernel gives it sooner."""
    if has_interceptor() or has_function_mode() or in_autocast() or in_forward_ad():
        return False
    tensors = (q, keys, values) if mask is None else (q, keys, values, mask)
    if not all(is_ordinary(each) and not each.is_nested and each.ndim == 4 for each in tensors):
        return False
    # Checkpointing runs a training step once without gradients and once with them, and both have to round alike.
    if module.training or needs_gradient(*tensors) or options.get("dropout") or options.get("output_attentions"):
        return False
    if mask is not None and (mask.shape[1] != 1 or mask.shape[3] != keys.shape[2] or mask.stride(3) != 1):
        return False
    return attention_gains.is_faster(q, keys)


def _sdpa(
    module: nn.Module, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: Options
) -> Tensor | None:
    if any(value is not None for name, value in options.items() if name not in _SDPA_OPTIONS):
        return None
    if not torch.backends.cuda.flash_sdp_enabled():  # `sdpa_kernel` has chosen another. The switch covers CPUs too.
        return None
    scale = q.shape[3] ** -0.5 if (given := options.get("scaling")) is None else given
    if not isinstance(scale, (int, float)):
        return None
    if mask is not None:
        return attend_prompt(q, keys, values, scale=scale, mask=mask[:, 0]) if mask.dtype is torch.bool else None
    if getattr(module, "is_causal", True) if (is_causal := options.get("is_causal")) is None else is_causal:
        tokens = q.shape[2]  # With no mask, any later keys are the empty slots of a static cache.
        return attend_prompt(q, keys[:, :, :tokens], values[:, :, :tokens], scale=scale, causal=True)
    return attend_prompt(q, keys, values, scale=scale) if attention_gains.WINS_UNMASKED else None


def _with_sinks(
    module: nn.Module, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: Options
) -> Tensor | None:
    """The mask is added to the scores. Beside a sink, the lowest number of its type gives a key no weight at all."""
    hooks = (hook for table in (*forward_hooks(module), *global_forward_hooks()) for hook in table.values())
    if may_want_attention_weights() or not all(map(records_outputs, hooks)):
        return None
    sinks, scale = getattr(module, "sinks", None), options.get("scaling")
    if not (isinstance(sinks, Tensor) and is_ordinary(sinks) and isinstance(scale, float)) or needs_gradient(sinks):
        return None
    if mask is None or not mask.is_floating_point():
        return None
    seen = mask == 0
    if not (seen | (mask <= torch.finfo(mask.dtype).min)).all():
        return None
    return attend_prompt(q, keys, values, scale=scale, mask=seen[:, 0], sinks=sinks)
