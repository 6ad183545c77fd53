"""Quantize a float checkpoint as it loads, one projection at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..core.errors import InvalidArguments
from ..formats.schemes import SCHEMES, scheme_name
from ..layout.packed import Packed
from ..ops import quantize as quantization
from .accounting import FLOATS, require_shape
from .dense import head_scheme, packable
from .entries import Entry, read_stacked
from .internals import Load, Rules, WeightTransform
from .models import quantize
from .offloading import DISK, device_of, is_offloaded, offloaded_values, on_disk, take_over
from .projections import Projection, projections_of
from .quantizer import Quantizer
from .stacking import Sources, Tables, batches
from .storage import DESCRIBED_VERSION, METHOD, Config


class QuantizationConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=...)`: the model that `quantize(model, scheme, dense)` would give.

    Each projection is quantized as it is read, so the float model never has to fit in memory.
    """

    def __init__(self, scheme: str, dense: str | None = None) -> None:
        self.quant_method, self.scheme = METHOD, scheme_name(scheme)
        self.dense = None if dense is None else scheme_name(dense)


class LoadingQuantizer(Quantizer):
    def __init__(self, requested: QuantizationConfig, stored: Mapping[str, object]) -> None:
        if stored:
            raise InvalidArguments(
                f"quantization_config is given, and the checkpoint is already in {stored.get('quant_method')}; "
                "leave it out, or start from the float checkpoint"
            )
        super().__init__(Config(DESCRIBED_VERSION))
        self._scheme, self._dense = requested.scheme, requested.dense
        self._on_disk: set[str] = set()
        self._offload_folder: str | None = None

    def update_weight_conversions(
        self, transforms: list[WeightTransform], model: PreTrainedModel | None = None
    ) -> list[WeightTransform]:
        return transforms

    def planned_bytes(self, entries: Mapping[str, Entry], rules: Rules) -> dict[str, int]:
        return {
            each.path: quantization.allocate(
                scheme, each.get().shape, torch.float32, torch.device("meta"), SCHEMES[scheme].block
            ).nbytes
            for each, scheme in self._schemes(rules.model).items()
        }

    def read_weights(self, load: Load) -> Iterator[tuple[Projection, Packed]]:
        schemes, sources = self._schemes(load.model), defaultdict(list)
        projections = {projection.path: projection for projection in schemes}
        for key, entry in load.entries.items():
            route = load.rules.route(key)
            projection = projections.get(route.target)
            if projection and entry.dtype in FLOATS and (projection.role == "experts" or route.moves_whole_rows):
                sources[route.target].append(key)
        self._on_disk = {
            each.path for group in packable(load.model) for each in group if load.device(each.path) == DISK
        }
        self._offload_folder = load.offload_folder
        for keys in tqdm(sources.values(), desc=f"Quantizing to {self._scheme}", unit="weight"):
            yield from [
                (projections[path], _quantized(projections[path], weights, schemes[projections[path]]))
                for path, weights in _read(load, keys).items()
            ]

    def _schemes(self, model: PreTrainedModel) -> dict[Projection, str]:
        """The head waits until the load has tied it."""
        schemes = dict.fromkeys(projections_of(model), self._scheme)
        if self._dense:
            lone = (first for first, *tied in packable(model) if first.role == "dense" and not tied)
            schemes |= dict.fromkeys(lone, self._dense)
        return schemes

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        super()._process_model_after_weight_loading(model)
        if self._dense:
            self._quantize_offloaded(model, self._dense)
        return quantize(model, self._scheme, self._dense)

    def _quantize_offloaded(self, model: PreTrainedModel, dense: str) -> None:
        """Those that waited for the load to end, and that `quantize` cannot reach."""
        for group in packable(model):
            first = next(filter(is_offloaded, group), None)
            if first is not None and any(isinstance(each.module, torch.nn.Linear) for each in group):
                scheme = head_scheme(dense) if first.role == "head" else dense
                weights = _quantized(first, offloaded_values(first), scheme)
                is_on_disk = first.path in self._on_disk
                take_over(group, on_disk(weights, first.path, self._offload_folder) if is_on_disk else weights)


def _read(load: Load, keys: Sequence[str]) -> dict[str, Tensor]:
    """The model's weights that these tensors make up, as transformers would load them."""
    route = load.rules.route(keys[0])
    device, dtype = device_of(load, route.target), load.dtype_of(route.target)
    entries = {key: load.take(key) for key in keys}
    sources = Sources.of(load.rules, keys)
    runs = batches(sources.keys, lambda key: {"weight": entries[key]})

    def each_batch() -> Iterator[Tables]:
        return ({"weight": read_stacked([entries[key] for key in run]).to(dtype)} for run in runs)

    combined = {path: tables["weight"] for path, tables in sources.combine(each_batch, lambda _: device).items()}
    return {
        path: weights.mT if route.transposes(weights.shape, load.rules.targets[path].shape) else weights
        for path, weights in combined.items()
    }


def _quantized(projection: Projection, weights: Tensor, scheme: str) -> Packed:
    require_shape(projection.path, weights.shape, projection.turned(projection.get()).shape)
    try:
        return quantization.quantize(projection.turned(weights), scheme)
    except InvalidArguments:  # Checking takes two passes over the weights, so it is repeated only to name them.
        quantization.check_weights(projection.turned(weights), f"the checkpoint's {projection.path}")
        raise
