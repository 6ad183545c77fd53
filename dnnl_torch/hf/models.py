"""Quantize, save and load a whole model."""

from __future__ import annotations

import os
import re
import tempfile
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers.utils.logging import tqdm

from ..core.errors import InvalidArguments
from ..formats.schemes import SCHEMES, scheme_name
from ..layout.packed import Packed, form_of
from ..ops import quantize as quantization
from .projections import Projection, layers_of, projections_of
from .quantizer import METHOD, VERSION, Config, Quantizer

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def quantize(model: Any, scheme: str) -> Any:
    """Quantize and freeze the experts of a transformers model, in place, and return it. They then run on `moe`.

    Every layer is checked before any is changed, and each is freed before the next is begun.
    """
    name = scheme_name(scheme)
    _require_model(model, "quantize")
    if not (layers := layers_of(model)):
        raise InvalidArguments(f"quantize: {type(model).__name__} has no experts that experts_implementation serves")
    if not isinstance(other := getattr(model, "hf_quantizer", None), Quantizer | None):
        raise InvalidArguments(f"quantize: the model is already quantized by {type(other).__name__}")
    layers = [[projection for projection in layer if _needs_quantizing(projection, name)] for layer in layers]

    model.set_experts_implementation(METHOD)
    for layer in tqdm(layers, desc=f"Quantizing experts to {name}", unit="layer"):
        for projection, weights in [(each, quantization.quantize(each.get(), name)) for each in layer]:
            projection.freeze(weights)
    (other or Quantizer(Config(VERSION, name, SCHEMES[name].block))).adopt(model)
    return model


def _needs_quantizing(projection: Projection, scheme: str) -> bool:
    """A second call with the same scheme finishes an interrupted one."""
    weights = projection.get()
    if isinstance(weights, Packed) and (present := form_of(weights).scheme):
        if present != scheme:
            raise InvalidArguments(f"quantize: {projection.path} is already {present}; start from the original weights")
        return False
    if weights.is_meta:
        raise InvalidArguments(f"quantize: {projection.path} is offloaded or on the meta device; expected its values")
    quantization.check_weights(weights, f"quantize: {projection.path}")
    return True


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write the model's configuration and safetensors. A model already in `folder` stays until the new one is whole."""
    _require_model(model, "save")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise InvalidArguments(f"save: {path} is a file; expected a folder")
    if getattr(model, "hf_quantizer", None) is None:
        _describe_experts(model)
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path, prefix=".saving-") as scratch:
        model.save_pretrained(scratch)
        written = {file.replace(path / file.name) for file in list(Path(scratch).iterdir())}
    for file in set(path.iterdir()) - written:
        if _WEIGHT_FILE.fullmatch(file.name):  # An earlier save's shards would be read in place of these.
            file.unlink()


def _describe_experts(model: Any) -> None:
    """`quantize` may have been given a part of this model, the whole of which it is a part, or one with its config."""
    forms = [form_of(weights) for each in projections_of(model) if isinstance(weights := each.get(), Packed)]
    if forms and forms[0].scheme:
        Quantizer(Config(VERSION, forms[0].scheme, forms[0].block)).adopt(model)
    elif isinstance(getattr(model.config, "quantization_config", None), Config):
        raise InvalidArguments(
            "save: the experts are not quantized, and the model's config, which it took from another, says that they "
            "are; quantize it, or give it a config without quantization_config"
        )


def load(folder: str | os.PathLike[str], **options: Any) -> Any:
    """The model that `save` wrote, or a block-fp8 or MXFP4 checkpoint. `options` go to `from_pretrained`."""
    path = Path(folder).expanduser()
    if not (path / "config.json").is_file():
        raise InvalidArguments(f"load: {path} is not a folder with a config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        if (path / "generation_config.json").exists():  # from_pretrained would put defaults in a damaged one's place.
            transformers.GenerationConfig.from_pretrained(path)
        options = {"experts_implementation": METHOD, "use_safetensors": True} | options
        reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}  # The faults are worded below.
        model, report = _model_class(config).from_pretrained(path, **reporting, **options)
    except KeyError as error:
        raise InvalidArguments(f"load: {path} names {error}, which transformers does not know") from error
    except (OSError, SafetensorError, StrictDataclassError, TypeError, ValueError) as error:
        cause = f" {error.__context__}" if isinstance(error.__context__, JSONDecodeError | UnicodeError) else ""
        raise InvalidArguments(f"load: {path}: {error}{cause}") from error
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise InvalidArguments(
            f"load: {path} has {name} of shape {list(found)}; config.json calls for {list(expected)}"
        )
    if missing := sorted(report["missing_keys"]):
        raise InvalidArguments(f"load: {path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model


def _model_class(config: Any) -> Any:
    found = getattr(transformers, str(next(iter(config.architectures or ()), "")), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise InvalidArguments(f"architectures is {config.architectures!r}; expected a model of transformers")
    return found


def _require_model(model: Any, function: str) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise InvalidArguments(f"{function}: model is a {type(model).__name__}; expected a transformers model")
