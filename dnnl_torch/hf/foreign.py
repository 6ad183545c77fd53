"""Loads a format that others publish. The experts keep their codes and scales, and the other weights are decoded."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.errors import InvalidArguments
from ..layout.packed import Packed
from ..ops.reorder import reorder
from .formats import FORMATS, Reader, Rows, Settings, Weight
from .internals import Entry, Load, Requested, Rules, WeightTransform
from .projections import Projection, layers_of, projections_of
from .quantizer import CODES, VERSION, Config, Quantizer, device_of, join, split


def choose_quantizer(config: PreTrainedConfig, requested: Requested) -> Quantizer | None:
    """Our quantizer for the checkpoint's format, or None for transformers' own choice."""
    text = config.get_text_config(decoder=True)
    stored = _as_dict(getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None))
    if (row := FORMATS.get(str(stored.get("quant_method")))) is None:
        return None
    dequantize = bool(stored.get("dequantize") or _as_dict(requested).get("dequantize"))
    if dequantize and getattr(config, "distributed_config", None):
        return None  # Only transformers' quantizers shard as they load.
    reader = row({**stored, "dequantize": dequantize, "expert_dtype": getattr(text, "expert_dtype", "fp8")})
    if reader is None:
        return None
    vars(text).pop("quantization_config", None)  # It would be saved again, and no longer be true.
    return _ForeignQuantizer(reader, dequantize)


def _as_dict(settings: Requested) -> Settings:
    if settings is None or isinstance(settings, dict):
        return settings or {}
    return settings.to_dict() | {
        "quant_method": getattr(settings.quant_method, "value", settings.quant_method),
        "dequantize": getattr(settings, "dequantize", False),
    }


class _Source(NamedTuple):
    """A quantized weight that has been taken out of a load, and is not yet read."""

    reader: Reader
    entries: dict[str, Entry]
    shape: tuple[int, ...]
    k_first: bool

    def rows(self) -> Rows:
        return self.reader.read({key: entry.read() for key, entry in self.entries.items()}, self.k_first)

    def turned(self, table: Tensor) -> Tensor:
        """From a row for each output to the order of a float checkpoint, or back."""
        return table.mT if self.k_first else table

    def values(self, dtype: torch.dtype) -> Tensor:
        """As a float checkpoint would hold them."""
        rows = self.rows()
        *stack, outputs, _ = rows[CODES].shape
        inputs = math.prod(self.shape[-2:]) // outputs
        by_row = Config(VERSION, self.reader.scheme, (self.reader.block[0], 1))
        tables = {end: table.reshape(-1, *table.shape[-2:]) for end, table in rows.items()}
        weights = _pack(by_row.blank((math.prod(stack), inputs, outputs), dtype), tables)
        return self.turned(reorder(weights.mT, out_dtype=dtype).view(*stack, outputs, inputs)).contiguous()


class _Stack(NamedTuple):
    """A projection's tables. All but the codes keep one row for each `width` outputs, which share it."""

    tables: Rows
    width: int

    @staticmethod
    def of(rows: Rows, widest: int) -> _Stack:
        """Blocks start afresh where gate and up were joined, so those of the whole may have to be narrower."""
        width = widest
        for end, table in rows.items():
            if end != CODES and width > 1:
                differs_from_next = (table[:, :-1] != table[:, 1:]).any(2).any(0)
                width = math.gcd(width, *(differs_from_next.nonzero().flatten() + 1).tolist())
        tables = {end: table if end == CODES else table[:, ::width].contiguous() for end, table in rows.items()}
        return _Stack(tables, width)

    def narrowed(self, width: int) -> Rows:
        """The tables for blocks of `width` outputs, on the device of the codes."""
        codes = self.tables[CODES]
        blocks = torch.arange(0, codes.shape[1], width) // self.width
        return {end: table if end == CODES else table[:, blocks].to(codes.device) for end, table in self.tables.items()}


class _ForeignQuantizer(Quantizer):
    def __init__(self, reader: Reader, dequantize: bool) -> None:
        super().__init__(Config(VERSION, reader.scheme, reader.block))
        self._reader, self._dequantize = reader, dequantize

    def update_weight_conversions(
        self, transforms: list[WeightTransform], model: PreTrainedModel | None = None
    ) -> list[WeightTransform]:
        return transforms

    def find_experts(self, entries: Mapping[str, Entry], rules: Rules) -> Mapping[str, list[str]]:
        """A layer stays quantized only if all of it is, since `moe` takes its two weights in one scheme."""
        if self._dequantize:
            return {}
        weights, sources = self._reader.find(entries), defaultdict(list)
        floats = entries.keys() - {key for weight in weights.values() for key in weight.keys}
        for key in (*weights, *floats):
            sources[rules.route(key).target].append(key)
        found: dict[str, list[str]] = {}
        for layer in layers_of(rules.model):
            parts = {projection.path: sources[projection.path] for projection in layer}
            keys = [key for part in parts.values() for key in part]
            if all(parts.values()) and all(key in weights and rules.route(key).moves_whole_rows for key in keys):
                found |= parts
        return found

    def read_experts(self, load: Load) -> dict[Projection, Packed]:
        projections = {projection.path: projection for projection in projections_of(load.model)}
        found = self.find_experts(load.entries, load.rules)
        sources = {
            key: self._take(load, key, weight, projections.get(load.rules.route(key).target))
            for key, weight in self._reader.find(load.entries).items()
            if load.rules.route(key).target in load.rules.targets
        }
        stacks: dict[str, _Stack] = {}
        for path, keys in found.items():
            stacks |= self._stack(load, path, {key: sources.pop(key) for key in keys})
        for key, source in sources.items():
            load.supply(key, functools.partial(source.values, load.dtype_of(load.rules.route(key).target)))

        # The stored format has one block for the whole model.
        width = math.gcd(self._reader.block[1], *(stack.width for stack in stacks.values()))
        config = self.quantization_config = Config(VERSION, self._reader.scheme, (self._reader.block[0], width))
        experts = {}
        for path, stack in stacks.items():
            like = projections[path].get()
            blank, tables = config.blank(like.shape, like.dtype), stack.narrowed(width)
            _require_fit(path, tables, blank)
            experts[projections[path]] = _pack(blank, tables)
        return experts

    def _take(self, load: Load, key: str, weight: Weight, projection: Projection | None) -> _Source:
        for part in weight.keys:
            if part not in load.entries:
                raise InvalidArguments(f"the checkpoint lacks {part}")
        route, k_first = load.rules.route(key), False
        if projection is not None:
            k_first = projection.is_transposed != route.transposes(weight.shape, load.rules.targets[route.target].shape)
        return _Source(self._reader, {part: load.take(part) for part in weight.keys}, weight.shape, k_first)

    def _stack(self, load: Load, path: str, sources: Mapping[str, _Source]) -> dict[str, _Stack]:
        """Put each table through the model's rule for the float weights. One rule may fill several projections."""
        rows, turned = {key: source.rows() for key, source in sources.items()}, next(iter(sources.values())).turned
        device = device_of(load, path)
        stacked: dict[str, Rows] = defaultdict(dict)
        for end in next(iter(rows.values())):
            tables = {key: turned(each[end].to(device if end == CODES else "cpu")) for key, each in rows.items()}
            try:
                combined = load.rules.combine(tables)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise InvalidArguments(f"the checkpoint's tensors for {path} do not fit together: {error}") from error
            for name, table in combined.items():
                if table.ndim != 3:
                    raise InvalidArguments(f"the checkpoint's {name} has {table.ndim} dimensions; expected 3")
                stacked[name][end] = turned(table).contiguous()
        return {name: _Stack.of(tables, self._reader.block[1]) for name, tables in stacked.items()}


def _pack(blank: Packed, tables: Rows) -> Packed:
    return join(blank, {end: table.flatten() if end == CODES else table.contiguous() for end, table in tables.items()})


def _require_fit(path: str, tables: Rows, blank: Packed) -> None:
    groups, _, outputs = blank.shape
    for end, like in split(blank).items():
        shape = (groups, outputs, like.numel() // (groups * outputs)) if end == CODES else like.shape
        if tables[end].shape != shape:
            raise InvalidArguments(
                f"the checkpoint's tensors for {path}{end} make up {list(tables[end].shape)}; "
                f"config.json calls for {list(shape)}"
            )
