"""Quantize a float checkpoint as it loads, one projection at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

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
from .dense import packable
from .internals import Entry, Load, Rules, WeightTransform
from .models import quantize
from .projections import Projection, projections_of
from .quantizer import Quantizer, device_of
from .stacking import combine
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

    def read_weights(self, load: Load) -> dict[Projection, Packed]:
        schemes, sources = self._schemes(load.model), defaultdict(list)
        projections = {projection.path: projection for projection in schemes}
        for key, entry in load.entries.items():
            route = load.rules.route(key)
            projection = projections.get(route.target)
            if projection and entry.dtype in FLOATS and (projection.role == "experts" or route.moves_whole_rows):
                sources[route.target].append(key)
        quantized: dict[Projection, Packed] = {}
        for keys in tqdm(sources.values(), desc=f"Quantizing to {self._scheme}", unit="weight"):
            quantized |= {
                projections[path]: _quantized(projections[path], weights, schemes[projections[path]])
                for path, weights in _read(load, keys).items()
            }
        return quantized

    def _schemes(self, model: PreTrainedModel) -> dict[Projection, str]:
        """The head waits until the load has tied it."""
        schemes = dict.fromkeys(projections_of(model), self._scheme)
        if self._dense:
            lone = (first for first, *tied in packable(model) if first.role == "dense" and not tied)
            schemes |= dict.fromkeys(lone, self._dense)
        return schemes

    def _read_headers(self, files: Sequence[str]) -> dict[str, Entry]:
        return super()._read_headers([file for file in files if file.endswith(".safetensors")])

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        return quantize(super()._process_model_after_weight_loading(model), self._scheme, self._dense)


def _read(load: Load, keys: Sequence[str]) -> dict[str, Tensor]:
    """The model's weights that these tensors make up, as transformers would load them."""
    route = load.rules.route(keys[0])
    device, dtype = device_of(load, route.target), load.dtype_of(route.target)
    combined = combine(load.rules, {key: load.take(key).read().to(device, dtype) for key in keys})
    return {
        path: weights.mT if route.transposes(weights.shape, load.rules.targets[path].shape) else weights
        for path, weights in combined.items()
    }


def _quantized(projection: Projection, weights: Tensor, scheme: str) -> Packed:
    require_shape(projection.path, weights.shape, projection.turned(projection.get()).shape)
    quantization.check_weights(projection.turned(weights), f"the checkpoint's {projection.path}")
    return quantization.quantize(projection.turned(weights), scheme)
