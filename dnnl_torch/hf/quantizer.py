"""Reads and writes the stored format of a quantized model, as a transformers quantizer."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from ..core.errors import InvalidArguments, Unimplemented
from ..formats.stored import TABLES
from ..layout.packed import Packed
from ..ops.reorder import reorder
from .dense import declared_groups, tied_groups
from .entries import Entry
from .internals import Load, Rules, WeightTransform, entry_of, only_renamings, save_as_held, saves_only_an_adapter
from .mapped import metadata_of
from .model_internals import published_transforms, save_as_published
from .offloading import DISK, device_of, is_offloaded, on_disk, take_over
from .other_libraries import refuse_mixture
from .projections import Projection, layers_of, projections_of
from .storage import CODES, FORMAT, METHOD, SCALES, Config, all_projections, split


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Reads and writes our format. A subclass reads another by overriding `planned_bytes` and `read_weights`."""

    requires_calibration = True  # That is, a `Config` describes a checkpoint, and cannot ask for quantizing.
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Config, **options: object) -> None:
        super().__init__(quantization_config, **options)
        self.files: list[str] = []  # The checkpoint's safetensors.
        self._element_sizes: dict[str, float] = {}  # In bytes, by the projection's path.
        self._pending: dict[Projection, Packed] = {}

    def is_serializable(self) -> bool:
        return True

    def planned_bytes(self, entries: Mapping[str, Entry], rules: Rules) -> dict[str, int]:
        """About how much memory each quantized projection will take, by its path."""
        ends = CODES, *(f"_{name}" for name in TABLES)
        return {
            projection.path: sum(entries[key + end].nbytes for end in ends if key + end in entries)
            for projection, key in _quantized_keys(entries, rules).items()
        }

    def read_weights(self, load: Load) -> Iterator[tuple[Projection, Packed]]:
        """Take the quantized tensors out of `load`, and make weights [G, K, N] or [K, N] of them, one at a time."""
        for projection, key in _quantized_keys(load.entries, load.rules).items():
            yield projection, self.quantization_config.read(load, key, projection, device_of(load, projection.path))

    def fill_weights(self, load: Load) -> None:
        """The modules hold only the codes until the load ends, because accelerate cannot dispatch a `Packed`."""
        self._pending = {
            each: on_disk(weights, each.path, load.offload_folder) if load.device(each.path) == DISK else weights
            for each, weights in self.read_weights(load)
        }
        for projection, weights in self._pending.items():
            # Tying a head pads its bias to the number of rows that it sees.
            has_rows = projection.role == "head" and weights.buffer.numel() == weights.numel()
            load.fill(projection.path, weights.buffer.view(weights.mT.shape) if has_rows else weights.buffer)

    def adopt(self, model: PreTrainedModel) -> None:
        """Have `save_pretrained` write this format."""
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config
        model.is_quantized = False  # transformers would refuse to cast or train it, and a Packed allows both.
        save_as_held(model)
        for module in {each.module for each in all_projections(model) if isinstance(each.get(), Packed)}:
            module.register_load_state_dict_pre_hook(_recognise_stored)

    # transformers calls the methods below.

    def update_weight_conversions(
        self, transforms: list[WeightTransform], model: PreTrainedModel | None = None
    ) -> list[WeightTransform]:
        """Names may change with transformers' version. The tensors are already as the modules hold them."""
        return only_renamings(transforms)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        """A device map is planned by this."""
        return self._element_sizes.get(param_name, param.element_size())

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: Sequence[str] | None, device_map: object = None, **_: object
    ) -> None:
        if getattr(model.config, "distributed_config", None):
            raise Unimplemented("quantized experts cannot be sharded as they load; leave distributed_config out")
        self.files = [file for file in checkpoint_files or () if file.endswith(".safetensors")]
        for file in self.files:
            self._check_header(file)
        model.set_experts_implementation(METHOD)
        if device_map is not None:
            entries = {key: entry for file in self.files for key, entry in _read_header(file).items()}
            rules = Rules(model, self.update_weight_conversions(published_transforms(model)))
            planned = self.planned_bytes(entries, rules)
            self._element_sizes = {path: size / rules.targets[path].numel() for path, size in planned.items()}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        pending = self._pending
        self._pending = {}
        ties = {projection: group for group in tied_groups(model) for projection in group}
        offloaded = (group for group in (*layers_of(model), *declared_groups(model)) if any(map(is_offloaded, group)))
        holders = {each: [each] if each.role == "experts" else group for group in offloaded for each in group}
        for projection, weights in pending.items():
            if projection in holders:
                take_over(holders[projection], weights)
            else:
                codes = getattr(projection.module, projection.name)
                projection.freeze(weights.to(codes.device), ties.get(projection, ()))
        if (config := Config.of(model)) is not None:
            Quantizer(config).adopt(model)
        else:
            self.remove_quantization_config(model)
            save_as_published(model)
        return model

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Each weight becomes an ordinary parameter, by default of the type that it stands for."""
        for first, *tied in (*([each] for each in projections_of(model)), *tied_groups(model)):
            if isinstance(weights := getattr(first.module, first.name), Packed):
                values = reorder(weights, "abc"[: weights.ndim], out_dtype=dtype or weights.dtype)
                parameter = torch.nn.Parameter(values)
                for holder in (first, *tied):
                    setattr(holder.module, holder.name, parameter)
        self.remove_quantization_config(model)
        save_as_published(model)
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not saves_only_an_adapter(model):
            refuse_mixture(model)
        state, config = model.state_dict(), self.quantization_config
        for layer in (*layers_of(model), *tied_groups(model)):
            if any(isinstance(projection.get(), Packed) for projection in layer):
                for projection in layer:
                    if model.all_tied_weights_keys.get(projection.path) in [each.path for each in layer]:
                        del state[projection.path]  # Loading ties it again.
                    else:
                        state |= {projection.path + end: tensor for end, tensor in config.write(projection).items()}
        return state, {METHOD: self._description()}

    def _check_header(self, file: str) -> None:
        """Tensors of two schemes can be alike in shape and type, so each of our files repeats the configuration."""
        described = metadata_of(file).get(METHOD)
        if described not in (None, self._description()):
            raise InvalidArguments(f"{file} holds {described:.200}, and config.json says {self._description()}")

    def _description(self) -> str:
        return json.dumps(self.quantization_config.to_dict(), sort_keys=True)


def _read_header(file: str) -> dict[str, Entry]:
    with safe_open(file, "pt") as opened:
        keys = opened.keys()
        return {key: entry_of(opened.get_slice(key)) for key in keys}


def _quantized_keys(entries: Mapping[str, Entry], rules: Rules) -> dict[Projection, str]:
    keys = [key for key, entry in entries.items() if entry.dtype == torch.uint8 or key + SCALES in entries]
    by_path = {rules.route(key).target: key for key in keys}
    return {each: by_path[each.path] for each in all_projections(rules.model) if each.path in by_path}


def _recognise_stored(module: torch.nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Let Trainer resume, which gives `load_state_dict` the tensors of a file.

    Those do not name their scheme, so they are accepted only if they equal the frozen weights that the module holds.
    """
    for projection in projections_of(module) or [Projection(module, "weight", "", "dense")]:
        key, weights = prefix + projection.name, projection.get()
        if key + SCALES in state and isinstance(weights, Packed):
            for end, own in split(weights).items():
                if key + end not in state or not torch.equal(state.pop(key + end).to(own.device), own):
                    raise InvalidArguments(f"{key} holds other quantized weights; open them with dnnl_torch.hf.load")
            state.pop(key + FORMAT, None)
            state[key] = projection.turned(weights)
