"""The private names of transformers that we use, and our patches of it. Check a new release against this file."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading, modeling_utils
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming, WeightTransform
from transformers.integrations.accelerate import get_device
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import HfQuantizer
from transformers.utils import ModelOutput
from transformers.utils.loading_report import LoadStateDictInfo
from transformers.utils.quantization_config import QuantizationConfigMixin

from .entries import Entry
from .mapped import mapped_entries

Requested: TypeAlias = QuantizationConfigMixin | dict[str, object] | None
"""The `quantization_config` argument of `from_pretrained`."""

_OffloadIndex = dict[str, dict[str, str]]
"""For each weight on disk, the file and the name under which accelerate reads it, and the type to give it."""

_ROW_OPERATIONS = (
    core_model_loading.MergeModulelist,
    core_model_loading.Concatenate,
    core_model_loading.Interleave,
    core_model_loading.ErnieFuseAndSplitTextVisionExperts,
)


class _Slice(Protocol):
    """safetensors' handle on a tensor that is not yet read."""

    def get_dtype(self) -> str: ...
    def get_shape(self) -> list[int]: ...
    def __getitem__(self, index: types.EllipsisType) -> Tensor: ...


def entry_of(stored: _Slice | Tensor) -> Entry:
    if isinstance(stored, Tensor):
        return Entry(stored.dtype, tuple(stored.shape), lambda: stored)
    dtype = modeling_utils.str_to_torch_dtype.get(stored.get_dtype())
    return Entry(dtype, tuple(stored.get_shape()), lambda: stored[...])


class Route(NamedTuple):
    """Where a tensor of the checkpoint goes in the model, and what is done to it on the way."""

    target: str
    converter: WeightConverter | None
    pattern: str | None  # The one of the converter's patterns that the tensor's name matched.

    @property
    def moves_whole_rows(self) -> bool:
        """Whether the tensor is at most stacked, joined, reordered or transposed, as quantized rows can be too."""
        operations = self.converter.operations if self.converter else []
        return self._transpose is not None or all(isinstance(each, _ROW_OPERATIONS) for each in operations)

    @property
    def stacked_patterns(self) -> list[str]:
        """The rule's patterns, if it only stacks each one's tensors and then joins their rows, as is usual."""
        if self.converter is None:
            return []
        steps = [(type(each), getattr(each, "dim", None)) for each in self.converter.operations]
        usual = [(core_model_loading.MergeModulelist, 0), (core_model_loading.Concatenate, 1)]
        return self.converter.source_patterns if steps == usual[: len(self.converter.source_patterns)] else []

    @property
    def may_transpose(self) -> bool:
        return self._transpose is not None

    def transposes(self, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
        return self._transpose is not None and not (self._transpose.check_dims and shape == target_shape)

    @property
    def _transpose(self) -> Transpose | None:
        operations = self.converter.operations if self.converter else []
        return operations[0] if len(operations) == 1 and isinstance(operations[0], Transpose) else None


class Rules:
    """A model's rules for renaming, stacking and joining the tensors of its published checkpoints."""

    def __init__(self, model: PreTrainedModel, transforms: list[WeightTransform]) -> None:
        self.model = model
        self.targets: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._routes: dict[str, Route] = {}

    def route(self, key: str) -> Route:
        if key not in self._routes:
            target, pattern = core_model_loading.rename_source_key(
                key, self._renamings, self._converters, self.model.base_model_prefix, self.targets
            )
            if target not in self.targets and key in self.targets:  # It has the model's own name already.
                target, pattern = key, None
            self._routes[key] = Route(target, self._by_pattern.get(pattern), pattern)
        return self._routes[key]

    def in_order(self, keys: Collection[str]) -> list[str]:
        """By the experts' numbers."""
        return sorted(keys, key=core_model_loading.dot_natural_key)

    def combine(self, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Stack and join tensors whose keys share a target and are `in_order`. The caller does any transposition."""
        keys = list(sources)
        route = self.route(keys[0])
        if route.converter is None or route._transpose is not None:
            return {route.target: sources[keys[0]]}
        converter = copy.deepcopy(route.converter)
        for key in keys:
            converter.add_tensor(route.target, key, self.route(key).pattern, sources[key])
        return converter.convert(route.target, model=self.model, config=self.model.config)


def only_renamings(transforms: list[WeightTransform]) -> list[WeightTransform]:
    return [each for each in transforms if not isinstance(each, WeightConverter)]


class Report(NamedTuple):
    """What did not fit in a load, less what the model's class says to ignore. The names are the model's."""

    missing: Collection[str]
    unexpected: Collection[str]
    mismatched: Collection[tuple[str, torch.Size, torch.Size]]  # With the file's shape, and then the model's.


class _Decoded(NamedTuple):
    """Stands where transformers expects a slice of a file."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: types.EllipsisType) -> Tensor:  # type: ignore[override]
        return self.read()[index]


class Load:
    """The step of `from_pretrained` that fills a model. We may take tensors out of it, or replace them, first."""

    def __init__(
        self,
        model: PreTrainedModel,
        tensors: Mapping[str, _Slice | Tensor],
        settings: LoadStateDictConfig,
        offloaded: _OffloadIndex | None,
    ) -> None:
        self.model = model
        self.quantizer: HfQuantizer | None = settings.hf_quantizer
        self.dtype: torch.dtype = settings.dtype
        self.ignores_mismatches: bool = settings.ignore_mismatched_sizes
        self.offload_folder: str | None = settings.disk_offload_folder
        self.files: Sequence[str] = ()  # The safetensors that it comes from, if known before `entries` is used.
        self._tensors: dict[str, _Slice | Tensor | _Decoded] = dict(tensors)
        self._stored, self._settings, self._offloaded = tensors, settings, offloaded
        self._filled: set[str] = set()

    @functools.cached_property
    def entries(self) -> dict[str, Entry]:
        """The checkpoint's tensors that we have neither taken nor replaced."""
        mapped: dict[str, Entry] = {}
        # transformers reads the files whole where they must not be mapped.
        if not isinstance(next(iter(self._stored.values()), None), Tensor):
            for file in self.files:
                mapped |= mapped_entries(file, modeling_utils.str_to_torch_dtype)
        return {key: mapped.get(key) or entry_of(stored) for key, stored in self._stored.items()}

    @property
    def keys(self) -> Collection[str]:
        """Of the tensors that transformers will load, with those that we have supplied."""
        return self._tensors.keys()

    @functools.cached_property
    def rules(self) -> Rules:
        return Rules(self.model, self._settings.weight_mapping or [])

    def device(self, name: str) -> torch.device | str | int:
        """Where the device map puts one of the model's tensors, which may be "disk"."""
        return get_device(self._settings.device_map, name)

    def dtype_of(self, name: str) -> torch.dtype:
        """The type that one of the model's tensors will be given. A model's class may ask to keep some in f32."""
        if plan := self._settings.dtype_plan:
            kept, *_ = core_model_loading.build_glob_alternation(list(plan))
            if kept.search(name):
                return torch.float32
        return self.rules.targets[name].dtype

    def onto_meta(self) -> None:
        """Keep no values. `device_map="meta"` would do the same, but needs accelerate."""
        self._settings = dataclasses.replace(self._settings, device_map={"": "meta"})

    def take(self, key: str) -> Entry:
        del self._tensors[key]
        return self.entries.pop(key)

    def supply(self, key: str, read: Callable[[], Tensor]) -> None:
        """Go on as if the checkpoint held `read()` under `key`."""
        self._tensors[key] = _Decoded(read)
        if self._offloaded:  # Otherwise an offloaded weight is read straight from the checkpoint.
            self._offloaded.pop(self.rules.route(key).target, None)

    def retype(self, name: str, dtype: torch.dtype) -> None:
        """Have one of the model's tensors loaded in this type."""
        self.rules.targets[name].data = self.rules.targets[name].data.to(dtype)
        if self._offloaded and name in self._offloaded:
            self._offloaded[name]["dtype"] = str(dtype).removeprefix("torch.")

    def fill(self, name: str, value: Tensor) -> None:
        """Set one of the model's parameters, so that it is neither missed nor drawn at random."""
        path, _, attribute = name.rpartition(".")
        module, parameter = self.model.get_submodule(path), nn.Parameter(value, requires_grad=False)
        module._is_hf_initialized = parameter._is_hf_initialized = True  # type: ignore[attr-defined]
        setattr(module, attribute, parameter)
        self._filled.add(name)

    def run(self, *, as_floats: bool) -> Report | None:
        """Have transformers load what is left. None means a failure that it is about to raise itself.

        With a quantizer, transformers checks no shapes and leaves some tensors in the file's type. `as_floats` hides
        the quantizer, so that the tensors are treated just as a float checkpoint's are.
        """
        settings = dataclasses.replace(self._settings, hf_quantizer=None) if as_floats else self._settings
        self._info, self._offloaded = _convert_and_load(self.model, self._tensors, settings, self._offloaded)
        self._info.missing_keys -= self._filled
        if self._info.conversion_errors:
            return None
        info = copy.deepcopy(self._info)
        for target, source in self.model.all_tied_weights_keys.items():
            if not {target, source} <= info.missing_keys:
                info.missing_keys -= {target, source}
        self.model._adjust_missing_and_unexpected_keys(info)
        return Report(info.missing_keys, info.unexpected_keys, info.mismatched_keys)


_get_hf_quantizer = modeling_utils.get_hf_quantizer
_convert_and_load = modeling_utils.convert_and_load_state_dict_in_model


def patch_from_pretrained(
    method: str, choose: Callable[[PreTrainedConfig, Requested], HfQuantizer | None], fill: Callable[[Load], None]
) -> None:
    """Step into `from_pretrained` in two places, for a model whose experts implementation or format is `method`.

    `choose` may give the quantizer, since transformers cannot register a second one for a format. `fill` must run the
    load that it is given, since no quantizer is shown the checkpoint's tensors or told which were left over.
    """

    @functools.wraps(_get_hf_quantizer)
    def get_hf_quantizer(
        config: PreTrainedConfig, requested: Requested, device_map: object, *rest: object, **options: object
    ) -> tuple[HfQuantizer | None, PreTrainedConfig, object]:
        named = (
            requested.get("quant_method") if isinstance(requested, dict) else getattr(requested, "quant_method", None)
        )
        if method in (named, *_experts_implementations(config)) and (quantizer := choose(config, requested)):
            return quantizer, config, device_map
        return _get_hf_quantizer(config, requested, device_map, *rest, **options)

    @functools.wraps(_convert_and_load)
    def convert_and_load(
        model: PreTrainedModel,
        state_dict: Mapping[str, _Slice | Tensor],
        load_config: LoadStateDictConfig,
        disk_offload_index: _OffloadIndex | None = None,
    ) -> tuple[LoadStateDictInfo, _OffloadIndex | None]:
        format = load_config.hf_quantizer and load_config.hf_quantizer.quantization_config.quant_method
        # `load_adapter` comes this way too, with an adapter's tensors alone.
        if method not in (format, *_experts_implementations(model.config)) or saves_only_an_adapter(model):
            return _convert_and_load(model, state_dict, load_config, disk_offload_index)
        fill(load := Load(model, state_dict, load_config, disk_offload_index))
        return load._info, load._offloaded

    modeling_utils.get_hf_quantizer = get_hf_quantizer
    modeling_utils.convert_and_load_state_dict_in_model = convert_and_load


def _experts_implementations(config: PreTrainedConfig) -> Iterator[str | None]:
    yield config._experts_implementation
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from _experts_implementations(part)


def saves_only_an_adapter(model: PreTrainedModel) -> bool:
    return model._hf_peft_config_loaded


def save_as_held(model: PreTrainedModel) -> None:
    """Keep `save_pretrained` from splitting and renaming the tensors back to how the first checkpoint had them."""
    model._weight_conversions = []


def offload_files(model: PreTrainedModel) -> set[str]:
    """The safetensors files that accelerate opens again, by name, whenever an offloaded module runs."""
    files = set()
    for module in model.modules():
        weights = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        index = getattr(getattr(weights, "dataset", weights), "index", None) or {}
        files |= {place["safetensors_file"] for place in index.values() if "safetensors_file" in place}
    return files


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, or else the module itself."""
    return dict(module.named_children()).get("_orig_mod", module)


def gate_name(has_gate: bool) -> str:
    """The attribute of an experts module that is called between its two products."""
    return "_apply_gate" if has_gate else "act_fn"


def apply_post_expert_norm(experts: nn.Module, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)  # type: ignore[operator]


def implementation_of(experts: nn.Module) -> str | None:
    """The `experts_implementation` that the module's next call will use. `generate` switches it for a while."""
    return experts.config._experts_implementation  # type: ignore[union-attr, return-value]


def experts_restorer(model: PreTrainedModel) -> Callable[[], None]:
    """What puts the experts implementation of the model, and of each model within it, back as it is now."""
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    before = [config._experts_implementation for config in configs]

    def restore() -> None:
        for config, implementation in zip(configs, before, strict=True):
            config._experts_implementation_internal = implementation

    return restore


def patch_forward(kind: type[PreTrainedModel], attribute: str) -> None:
    """Send the calls of a model of this class to its `attribute`, if it has one, along with the class's own `forward`.

    A `forward` set on the model would keep it alive until a collection, and a subclass would lose what transformers
    has registered for the class.
    """
    own = kind.forward
    if getattr(own, "_dnnl_patched", None) is kind:
        return

    @functools.wraps(own)
    def forward(self: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or type(self) is not kind or attribute not in vars(self):
            return own(self, *args, **kwargs)
        return vars(self)[attribute](self, own, args, kwargs)

    vars(forward).update(_dnnl_patched=kind, _dnnl_own=own)
    kind.forward = forward  # type: ignore[method-assign]


def unpatched_forward(model: PreTrainedModel) -> Callable[..., ModelOutput]:
    return types.MethodType(vars(type(model).forward)["_dnnl_own"], model)


def cache_argument() -> str:
    """What models call their cache, as an argument and in their output. It was renamed after 5.17."""
    return "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def takes_static_cache(model: PreTrainedModel) -> bool:
    return model._can_compile_fullgraph


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def function_registries() -> list[dict[str, object]]:
    """Where models look up their attention, its mask and their experts, at every call."""
    interfaces = modeling_utils.ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS, ALL_EXPERTS_FUNCTIONS
    return [table for each in interfaces for table in (each._global_mapping, each._local_mapping)]


def records_outputs(hook: object) -> bool:
    """Whether it is one of the hooks that `output_hidden_states` leaves behind. They idle in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
