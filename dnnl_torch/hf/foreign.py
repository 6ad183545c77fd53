"""Loads a format that others publish. Experts and linear layers keep their codes, and the rest is decoded."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.logging import tqdm

from ..core.errors import InvalidArguments, Unimplemented
from ..layout.packed import Packed
from .accounting import UnstatedFormat, require_shape
from .dense import packable
from .entries import Entry
from .internals import Load, Requested, Rules, WeightTransform
from .model_internals import with_linear_experts
from .offloading import device_of
from .projections import Projection, layers_of
from .quantizer import Quantizer
from .quantizing import LoadingQuantizer, QuantizationConfig
from .readers import FORMATS
from .readers.reader import Parts, Reader, Weight, unreadable
from .readers.rows import CODES, Rows
from .settings import as_dict, forget, stated_in
from .stacking import Sources, batches, stack
from .storage import DESCRIBED_VERSION, METHOD, Config, all_projections


def choose_quantizer(config: PreTrainedConfig, requested: Requested) -> Quantizer | None:
    """Our quantizer for the checkpoint's format, or None for transformers' own choice."""
    if isinstance(requested, _ForeignQuantizer):
        return requested
    stored, requested = stated_in(config), _checked(requested)
    if isinstance(requested, QuantizationConfig):
        return LoadingQuantizer(requested, stored)
    method, asked = stored.get("quant_method"), as_dict(requested)
    if asked == {"dequantize": True} and method is None:
        raise UnstatedFormat("quantization_config asks to dequantize, and config.json names no format; leave it out")
    if asked == {"dequantize": True} and method == METHOD:
        raise Unimplemented("dnnl_torch's own format is not dequantized as it loads; call model.dequantize() after")
    if (row := FORMATS.get(str(method))) is None:
        return None
    dequantize = bool(stored.get("dequantize") or asked.get("dequantize"))
    if dequantize and getattr(config, "distributed_config", None):
        return None  # Only transformers' quantizers shard as they load.
    expert_dtype = getattr(config.get_text_config(decoder=True), "expert_dtype", "fp8")
    if (reader := row({**stored, "dequantize": dequantize, "expert_dtype": expert_dtype})) is None:
        return None
    forget(config)
    return _ForeignQuantizer(reader, dequantize)


def request_reader(reader: Reader, entries: Mapping[str, Entry], requested: Requested) -> Quantizer:
    """The `quantization_config` for tensors that `from_pretrained` is given as a `state_dict`."""
    dequantize = bool(as_dict(_checked(requested)).get("dequantize"))
    if requested is not None and not dequantize:
        raise InvalidArguments("quantization_config is given, and the checkpoint is already quantized; leave it out")
    return _ForeignQuantizer(reader, dequantize, entries)


def _checked(requested: Requested) -> Requested:
    """A configuration file gives `QuantizationConfig` as its `to_dict()`."""
    if isinstance(requested, dict) and requested.get("quant_method") == METHOD and "version" not in requested:
        return QuantizationConfig(requested.get("scheme"), requested.get("dense"))  # type: ignore[arg-type]
    if not (requested is None or isinstance(requested, dict) or hasattr(requested, "quant_method")):
        raise InvalidArguments(
            f"quantization_config is {requested!r:.60}; expected one such as dnnl_torch.hf.QuantizationConfig('int4')"
        )
    return requested


Layer = dict[str, list[str]]
"""The projections of a module, by their paths, with the keys that each has in a float checkpoint."""


class _Taken(NamedTuple):
    """The quantized weights that have been taken out of a load, and are not yet read."""

    reader: Reader
    weights: Mapping[str, Weight]
    entries: Mapping[str, Entry]
    k_first: set[str]  # The keys of those that a float checkpoint has as [..., K, N].

    def parts_of(self, key: str) -> dict[str, Entry]:
        return {name: self.entries[part] for name, part in self.weights[key].keys.items()}

    def rows(self, batch: Sequence[str]) -> Rows:
        return self.reader.read(Parts([self.weights[key] for key in batch], self.entries, batch[0] in self.k_first))

    def values(self, key: str, dtype: torch.dtype) -> Tensor:
        """As a float checkpoint would hold them."""
        values = self.rows([key]).first().values(dtype)
        return values.mT.contiguous() if key in self.k_first else values


class _ForeignQuantizer(Quantizer):
    quant_method = METHOD  # As a `quantization_config` has.

    def __init__(self, reader: Reader, dequantize: bool, given: Mapping[str, Entry] | None = None) -> None:
        super().__init__(Config(DESCRIBED_VERSION))
        self._reader, self._dequantize, self._given = reader, dequantize, given
        self._has_plain_experts = False

    def _process_model_before_weight_loading(self, model: PreTrainedModel, *args: Any, **options: Any) -> None:
        experts = [layer[0].module for layer in layers_of(model)]
        self._has_plain_experts = bool(experts) and all(
            each.has_gate and each.is_concatenated and not each.is_transposed for each in experts
        )
        super()._process_model_before_weight_loading(model, *args, **options)

    def update_weight_conversions(
        self, transforms: list[WeightTransform], model: PreTrainedModel | None = None
    ) -> list[WeightTransform]:
        return with_linear_experts(transforms) if self._has_plain_experts else transforms

    def planned_bytes(self, entries: Mapping[str, Entry], rules: Rules) -> dict[str, int]:
        entries = self._given or entries
        weights = self._reader.find(entries)
        return {
            path: sum(entries[part].nbytes for key in keys for part in weights[key].keys.values() if part in entries)
            for layer in self._kept_layers(weights, entries, rules)
            for path, keys in layer.items()
        }

    def read_weights(self, load: Load) -> Iterator[tuple[Projection, Packed]]:
        projections = {projection.path: projection for projection in all_projections(load.model)}
        weights = self._reader.find(load.entries)
        self._refuse_unplaced_experts(load, weights)
        layers = self._kept_layers(weights, load.entries, load.rules)
        waiting = {key: each for key, each in weights.items() if load.rules.route(key).target in load.rules.targets}
        k_first = {key for key, weight in waiting.items() if _is_k_first(load.rules, key, weight, projections)}
        taken = _Taken(self._reader, weights, _take(load, waiting), k_first)
        mixed = []
        for layer in tqdm(layers, desc="Reading quantized weights", unit="layer", disable=not layers):
            if (stacks := _stack(load, layer, taken)) is None:
                mixed.append(next(iter(layer)).rpartition(".")[0])
                continue
            for path in list(stacks):
                yield projections[path], _packed(load, projections[path], stacks.pop(path))
            for key in (key for keys in layer.values() for key in keys):
                del waiting[key]
        if mixed:
            warnings.warn(
                f"dequantizing {len(mixed)} of the checkpoint's layers, such as {mixed[0]}: the matrices of one "
                "projection differ in format or in the order of their inputs",
                stacklevel=2,
            )
        for key in waiting:
            load.supply(key, functools.partial(taken.values, key, load.dtype_of(load.rules.route(key).target)))

    def _refuse_unplaced_experts(self, load: Load, weights: Iterable[str]) -> None:
        """`with_linear_experts` has no rule for a model that holds its experts in another way."""
        if self._has_plain_experts:
            return
        within = tuple(f"{layer[0].path.rpartition('.')[0]}." for layer in layers_of(load.model))
        for key in weights:
            if (target := load.rules.route(key).target) not in load.rules.targets and target.startswith(within):
                model = type(load.model).__name__
                raise unreadable(
                    f"a form that splits {model}'s experts into linear layers ({key.removesuffix('.weight')})"
                )

    def _kept_layers(self, weights: Mapping[str, Weight], entries: Mapping[str, Entry], rules: Rules) -> list[Layer]:
        """A module stays quantized only if all of it is."""
        if self._dequantize:
            return []
        floats = entries.keys() - {key for weight in weights.values() for key in weight.keys.values()}
        sources = defaultdict(list)
        for key in (*weights, *floats):
            sources[rules.route(key).target].append(key)

        def is_kept(projection: Projection) -> bool:
            keys = sources[projection.path]
            if not keys or not all(key in weights and rules.route(key).moves_whole_rows for key in keys):
                return False
            is_turned = projection.is_transposed or rules.route(keys[0]).may_transpose
            return not is_turned or (projection.role == "experts" and weights[keys[0]].shape is not None)

        layers = layers_of(rules.model)
        for group in packable(rules.model) if self._reader.keeps_dense else ():
            # Where the checkpoint has both of two tied weights, transformers compares them.
            if len(stored := [projection for projection in group if sources[projection.path]]) == 1:
                layers.append(stored)
        return [{each.path: sources[each.path] for each in layer} for layer in layers if all(map(is_kept, layer))]


def _is_k_first(rules: Rules, key: str, weight: Weight, projections: Mapping[str, Projection]) -> bool:
    if weight.shape is None:
        return False
    projection = projections.get((route := rules.route(key)).target)
    if projection is None or projection.role != "experts":
        return False
    return projection.is_transposed != route.transposes(weight.shape, rules.targets[route.target].shape)


def _take(load: Load, weights: Mapping[str, Weight]) -> dict[str, Entry]:
    entries = {}
    for key, weight in weights.items():
        for part in weight.keys.values():
            if part not in load.entries:
                raise InvalidArguments(f"the checkpoint lacks {part}")
            entries[part] = load.take(part)
        if key in load.entries:
            raise InvalidArguments(
                f"the checkpoint has both {key} and {next(iter(weight.keys.values()))}; expected one"
            )
        _drop_empty_bias(load, key)
    return entries


def _stack(load: Load, layer: Layer, taken: _Taken) -> dict[str, Rows] | None:
    stacks: dict[str, Rows] = {}
    for path, keys in layer.items():
        sources = Sources.of(load.rules, keys)
        reads = [functools.partial(taken.rows, batch) for batch in batches(sources.keys, taken.parts_of)]
        if (stacked := stack(sources, reads, keys[0] in taken.k_first, device_of(load, path))) is None:
            return None
        stacks |= stacked
    return stacks


def _drop_empty_bias(load: Load, key: str) -> None:
    """AutoGPTQ gives every layer a bias, which is zero where the model has none."""
    bias = key.removesuffix("weight") + "bias"
    is_stray = bias in load.entries and load.rules.route(bias).target not in load.rules.targets
    if is_stray and not load.entries[bias].read().any():
        load.take(bias)


def _packed(load: Load, projection: Projection, rows: Rows) -> Packed:
    require_shape(projection.path, (*rows.tables[CODES].shape[:-1], rows.layout.inputs), projection.get().mT.shape)
    return rows.pack(projection.get().dtype if projection.role == "experts" else load.dtype_of(projection.path))
