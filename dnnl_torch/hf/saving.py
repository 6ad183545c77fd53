"""`save`: afterwards `load` gives exactly the model that was saved, or else the one that was there before."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from ..core.errors import InvalidArguments
from ..layout.packed import Packed
from .dense import dense_projections
from .folders import CONFIG, WEIGHT_FILE, current_files, replacing
from .internals import offload_files, saves_only_an_adapter
from .loading import MIXED_TYPES, model_class, rehearse
from .other_libraries import refuse_mixture
from .projections import projections_of
from .quantizer import Quantizer
from .storage import Config
from .wrappers import is_from_peft, unwrapped

# Files that are not ours to delete, and that `from_pretrained` would heed over ours or on top of them.
_RIVALS = {"adapter_config.json": "a PEFT adapter", "shard-*-model-*-of-*.safetensors": "a distributed checkpoint"}


def save(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the model's configuration and safetensors. A model already in `folder` stays until the new one is whole.

    Under torch.distributed, rank 0 writes, and the other ranks leave the folder alone.
    """
    path, inner = Path(folder).expanduser(), _unwrapped(model)
    _check_model(inner)
    _check_tensors(inner)
    _check_folder(inner, path)
    _describe_weights(inner)
    if inner.should_save_on_this_rank(is_main_process=True):
        _write(inner, path)
    elif _is_sharded(inner):
        with tempfile.TemporaryDirectory() as unused:  # It writes nothing here, but sends its shards to rank 0.
            inner.save_pretrained(unused)


def _write(model: PreTrainedModel, path: Path) -> None:
    with replacing(path) as staging:
        model.save_pretrained(staging)
        if not hasattr(model.config, "quantization_config") and _has_mixed_types(model):
            config = json.loads((staging / CONFIG).read_bytes()) | {MIXED_TYPES: True}
            (staging / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        try:  # A model can differ from its configuration in more ways than could be listed.
            rehearse(staging)
        except (ValueError, RuntimeError) as error:
            raise InvalidArguments(
                f"save: the model is not what its config describes, so it could not be loaded again: {error}"
            ) from error


def _unwrapped(model: torch.nn.Module) -> PreTrainedModel:
    model = unwrapped(model)
    if isinstance(model, torch.nn.Module) and any(map(is_from_peft, model.modules())):
        raise _has_adapter()
    if not isinstance(model, PreTrainedModel):
        raise InvalidArguments(f"save: model is a {type(model).__name__}; expected a transformers model")
    return model


def _has_adapter() -> InvalidArguments:
    return InvalidArguments(
        "save: the model has a PEFT adapter, which a checkpoint does not hold; merge it with merge_and_unload, "
        "or write it to a folder of its own with save_pretrained"
    )


def _check_model(model: PreTrainedModel) -> None:
    if saves_only_an_adapter(model):
        raise _has_adapter()
    name = type(model).__name__.removeprefix("FSDP")
    if model_class(name) is None or model.is_remote_code():
        raise InvalidArguments(f"save: {name} is not a class of transformers, which load needs; use save_pretrained")
    refuse_mixture(model)
    if not isinstance(other := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise InvalidArguments(f"save: the model is quantized by {type(other).__name__}; use save_pretrained")


def _check_tensors(model: PreTrainedModel) -> None:
    storable = {projection.path for projection in projections_of(model) + dense_projections(model)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Packed) and name not in storable:
            raise InvalidArguments(
                f"save: {name} is a Packed, which a checkpoint holds only for a model's own experts and linear layers"
            )
        is_deepspeed_shard = hasattr(tensor, "ds_id")
        if is_deepspeed_shard or (isinstance(tensor, DTensor) and not _is_sharded(model)):
            raise InvalidArguments(f"save: {name} is sharded across ranks; gather the model's weights first")
        if isinstance(tensor, Tensor) and tensor.is_meta and not _is_offloaded(model):
            raise InvalidArguments(f"save: {name} is on the meta device; expected its values")


def _check_folder(model: PreTrainedModel, path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InvalidArguments(f"save: {path} is a file; expected a folder")
    if not path.exists():
        return
    for pattern, rival in _RIVALS.items():
        if file := next(path.glob(pattern), None):
            raise InvalidArguments(f"save: {path} holds {rival} ({file.name}), which load would use; choose another")
    replaced = path.resolve(), current_files(path).resolve()
    for file in map(Path, offload_files(model)):
        if WEIGHT_FILE.fullmatch(file.name) and file.parent.resolve() in replaced:
            raise InvalidArguments(f"save: the model reads its offloaded weights from {file}; choose another folder")


def _describe_weights(model: PreTrainedModel) -> None:
    """Go by the weights: `quantize` may have been given a part of this model, its whole, or one with its config."""
    quantizer = getattr(model, "hf_quantizer", None)
    if (config := Config.of(model)) is not None:
        if quantizer is None or not config.to_dict() == quantizer.quantization_config.to_dict() == _stated(model):
            Quantizer(config).adopt(model)
    elif isinstance(quantizer, Quantizer):  # Merging an adapter has turned the last of them into floats.
        quantizer.dequantize(model)
    elif quantizer is None and isinstance(getattr(model.config, "quantization_config", None), Config):
        raise InvalidArguments(
            "save: the experts are not quantized, and the model's config, which it took from another, says that they "
            "are; quantize it, or give it a config without quantization_config"
        )


def _stated(model: PreTrainedModel) -> dict[str, object] | None:
    config = getattr(model.config, "quantization_config", None)
    return config.to_dict() if isinstance(config, Config) else None


def _has_mixed_types(model: PreTrainedModel) -> bool:
    tensors = [value for value in model.state_dict().values() if isinstance(value, Tensor)]
    return len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1


def _is_sharded(model: PreTrainedModel) -> bool:
    """Whether transformers sharded it, and so knows how to gather it."""
    return getattr(model.config, "distributed_config", None) is not None


def _is_offloaded(model: PreTrainedModel) -> bool:
    """Whether `save_pretrained` will fetch the weights that are on the meta device."""
    return any(place in ("cpu", "disk") for place in getattr(model, "hf_device_map", {}).values())
