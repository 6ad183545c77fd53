"""`load`, and our part in `from_pretrained`."""

from __future__ import annotations

import os
import re
from contextvars import ContextVar
from json import JSONDecodeError
from pathlib import Path
from typing import cast

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ..core.errors import InvalidArguments
from . import splitting
from .accounting import FLOATS, UnstatedFormat, check_layers, check_whole, refuse_gaps, refuse_raw_codes
from .collector import collector_paused
from .folders import CONFIG, GENERATION_CONFIG, current_files
from .foreign import choose_quantizer, request_reader
from .gguf.architectures import describe
from .gguf.file import read_shards, shard_names
from .gguf.tensors import model_tensors
from .host.placement import keep_on_host
from .internals import Load, Report, Requested
from .mapped import metadata_of
from .model_internals import Unread
from .quantizer import METHOD, Quantizer
from .readers.ggml import Ggml
from .settings import stated_beside

MIXED_TYPES = "dnnl_mixed_dtypes"
"""`save` sets this in config.json when a float model's tensors were of more than one type."""

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FETCHING = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_IS_REHEARSAL = ContextVar("is_rehearsal", default=False)


def load(
    source: str | os.PathLike[str], *, experts_device: str | torch.device | None = None, **options: object
) -> PreTrainedModel:
    """The model in a folder, in a .gguf file or on the Hub. `options` go to `from_pretrained`.

    With `experts_device="cpu"` the routed experts stay in the host's memory. The rest goes to the one device that
    `device_map` names, or else to the current GPU if there is one.
    """
    if experts_device is None:
        return _load(source, options)
    device = splitting.main_device(experts_device, options)
    with splitting.on_host():
        model = _load(source, {name: value for name, value in options.items() if name != "device_map"})
    keep_on_host(model)
    return model.to(device)


def _load(source: str | os.PathLike[str], options: dict[str, object]) -> PreTrainedModel:
    path, gguf_file = Path(source).expanduser(), options.pop("gguf_file", None)
    is_on_hub = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.exists()
    if path.suffix.lower() == ".gguf" and not (gguf_file or path.is_dir()):
        if not path.is_file():
            raise InvalidArguments(f"load: there is no file {path}")
        path, gguf_file = path.parent, path.name
    elif not (is_on_hub or (path / str(options.get("subfolder", "")) / str(gguf_file or CONFIG)).is_file()):
        advice = "".join(f"; name a file, such as {file}" for file in sorted(path.glob("*.gguf"))[:1])
        raise InvalidArguments(f"load: {path} is not a folder with a {gguf_file or CONFIG}{advice}")
    try:
        return _open_gguf(path, str(gguf_file), **options) if gguf_file else _open(path, **options)
    except KeyError as error:
        raise InvalidArguments(f"load: {path} names {error}, which transformers does not know") from error
    except (OSError, SafetensorError, StrictDataclassError, TypeError, ValueError) as error:
        cause = f" {error.__context__}" if isinstance(error.__context__, JSONDecodeError | UnicodeError) else ""
        raise InvalidArguments(f"load: {path}: {error}{cause}") from error


def rehearse(path: Path) -> None:
    """Fail as `load` would over any name or shape. The weights go to the meta device, so this takes no memory."""
    token = _IS_REHEARSAL.set(True)
    try:
        with torch.device("cpu"):
            _open(path, use_kernels=False)
    finally:
        _IS_REHEARSAL.reset(token)


def _open(path: Path, **options: object) -> PreTrainedModel:
    fetching = {name: options[name] for name in _FETCHING if name in options}
    config = transformers.AutoConfig.from_pretrained(str(path), trust_remote_code=False, **fetching)
    names = config.architectures
    if not names or (kind := model_class(str(names[0]))) is None:
        raise InvalidArguments(f"architectures is {names!r}; expected a model of transformers")
    defaults = {"experts_implementation": METHOD, "use_safetensors": True}
    files = current_files(path)
    if (files / GENERATION_CONFIG).exists():  # from_pretrained would put defaults in a damaged one's place.
        generation = transformers.GenerationConfig.from_pretrained(files)
        if files != path:
            defaults["generation_config"] = generation
    try:
        return _from_pretrained(kind, str(path), defaults | options)
    except SafetensorError:
        for file in sorted(Path(cached_file(str(path), CONFIG, **fetching)).parent.glob("model*.safetensors")):
            metadata_of(str(file))
        raise
    except UnstatedFormat:  # Only now, since such a file may be left from a checkpoint that the folder once held.
        config.quantization_config = stated_beside(path, fetching)
        requested = cast(Requested, options.get("quantization_config"))
        if not config.quantization_config or (quantizer := choose_quantizer(config, requested)) is None:
            raise
    return _from_pretrained(kind, str(path), defaults | options | {"quantization_config": quantizer})


def _open_gguf(folder: Path, name: str, **options: object) -> PreTrainedModel:
    fetching = {option: options.pop(option) for option in _FETCHING if option in options}
    contents = read_shards([Path(cached_file(str(folder), each, **fetching)) for each in shard_names(name)])
    architecture, config = describe(contents)
    entries = model_tensors(contents.tensors, architecture, config)
    if (reader := Ggml(architecture.is_transposed)).find(entries):
        options["quantization_config"] = request_reader(reader, entries, options.get("quantization_config"))
    elif options.get("quantization_config") == {"dequantize": True}:  # All its tensors are read as floats anyway.
        del options["quantization_config"]
    tensors = {key: Unread(entry) for key, entry in entries.items()}
    defaults = {"experts_implementation": METHOD, "config": config, "state_dict": tensors}
    model = _from_pretrained(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], None, defaults | options)
    model.name_or_path = model.config.name_or_path = ""  # It is "None", which PEFT would look for on the Hub.
    return model


def _from_pretrained(kind: type[PreTrainedModel], name: str | None, options: dict[str, object]) -> PreTrainedModel:
    # We word a mismatch ourselves, below. transformers would only log it, and then raise without the name.
    model, info = kind.from_pretrained(name, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    check_whole(model, Report(info["missing_keys"], info["unexpected_keys"], info["mismatched_keys"]))
    return model


def model_class(name: str) -> type[PreTrainedModel] | None:
    found = getattr(transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


@collector_paused()
def fill(load: Load) -> None:
    """Load the tensors of a model that asked for our experts, whoever reads their format."""
    if _IS_REHEARSAL.get():
        load.onto_meta()
    quantizer = load.quantizer
    is_ours = isinstance(quantizer, Quantizer)
    if isinstance(quantizer, Quantizer):
        load.files = quantizer.files
    splitting.check(load)
    if isinstance(quantizer, Quantizer):
        quantizer.fill_weights(load)
    is_exact = type(quantizer) is Quantizer or getattr(load.model.config, MIXED_TYPES, False)
    if is_ours or is_exact:
        _keep_stored_types(load, parameters_too=is_exact)
    as_floats = is_ours or quantizer is None
    if as_floats:
        refuse_raw_codes(load)
        refuse_gaps(load)
    if report := load.run(as_floats=as_floats):
        check_layers(load, report)


def _keep_stored_types(load: Load, *, parameters_too: bool) -> None:
    """transformers gives nearly every tensor the model's type. Exempt those that the file sets apart on purpose.

    An f32 buffer among narrower weights stays f32, since a router with a rounded bias chooses other experts. In our own
    files the parameters keep their types too, unless the caller asks for the model in another type.
    """
    targets = load.rules.targets
    stored = {load.rules.route(key).target: entry.dtype for key, entry in load.entries.items() if entry.dtype in FLOATS}
    main = next((stored[name] for name, _ in load.model.named_parameters() if name in stored), None)
    for name, dtype in stored.items():
        if dtype is None or dtype == main or name not in targets or not targets[name].is_floating_point():
            continue
        if parameters_too and main == load.dtype:
            load.retype(name, dtype)
        elif dtype == torch.float32 and not isinstance(targets[name], torch.nn.Parameter):
            load.retype(name, torch.promote_types(dtype, targets[name].dtype))
