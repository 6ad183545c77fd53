"""The stored format of a quantized model, as a transformers quantizer. docs/quantization.md specifies it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..core.errors import InvalidArguments, Unimplemented
from ..formats.schemes import SCHEMES, scheme_name
from ..layout.packed import Packed, form_of
from ..layout.scales import check_block
from ..ops.quantize import K_FASTEST, allocate
from ..ops.reorder import reorder
from .internals import was_loaded
from .projections import Projection, layers_of, projections_of

METHOD = "dnnl"
VERSION = 1


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`quantization_config` in config.json. It may come from a file, so all of it is checked."""

    def __init__(self, version: int | None = None, scheme: str | None = None, block: Any = None, **_: Any) -> None:
        if version != VERSION:
            raise InvalidArguments(
                f"the checkpoint is in version {version!r} of its format, and this dnnl_torch reads version {VERSION}"
                + "; install a newer one" * (isinstance(version, int) and version > VERSION)
            )
        self.quant_method, self.version, self.scheme = METHOD, VERSION, scheme_name(scheme)
        sizes = check_block(block, 3)
        if (sizes is None) != (SCHEMES[self.scheme].block is None):
            raise InvalidArguments(f"block is {block!r}; scheme {self.scheme} has {SCHEMES[self.scheme].block}")
        self.block = sizes and list(sizes)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Loading gives each projection plain tensors for transformers to fill, and then joins them into a `Packed`.

    A subclass reads another format, and saves in this one.
    """

    requires_calibration = True  # That is, from_pretrained cannot quantize as it loads.
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def split(self, projection: Projection, weights: Packed) -> dict[str, Tensor]:
        """The tensors that a file holds, by what follows the projection's name."""
        return _stored(weights)

    def join(self, projection: Projection, like: Packed, tensors: dict[str, Tensor]) -> Packed:
        """The reverse of `split`."""
        zero_points = tensors["_zero_points"].mT if "_zero_points" in tensors else None
        return Packed(tensors[""], str(form_of(like)), like.dtype, tensors["_scales"].mT, zero_points)

    def inspect(self, file: str, metadata: dict[str, str]) -> None:
        """Tensors of two schemes can be alike in shape and type, so each file repeats the configuration."""
        if metadata.get(METHOD, self._description()) != self._description():
            raise InvalidArguments(f"{file} holds {metadata[METHOD]:.200}, and config.json says {self._description()}")

    def update_weight_conversions(self, conversions: list[Any], model: Any = None) -> list[Any]:
        """Names may change with transformers' version. The tensors are already as the modules hold them."""
        return [conversion for conversion in conversions if not getattr(conversion, "operations", None)]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, config = model.state_dict(), self.quantization_config
        for projection in projections_of(model):
            weights = projection.get()
            form = form_of(weights) if isinstance(weights, Packed) else None
            if not form or form.scheme != config.scheme or (form.block and list(form.block)) != config.block:
                raise InvalidArguments(f"{projection.path} is not in the scheme of the model, {config.scheme}")
            tensors = _stored(weights if str(form.tag) == K_FASTEST else reorder(weights, K_FASTEST))
            state |= {projection.path + suffix: tensor for suffix, tensor in tensors.items()}
        return state, {METHOD: self._description()}

    def adopt(self, model: Any) -> None:
        """Have `save_pretrained` write this format."""
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config
        model._weight_conversions = []  # It would otherwise split the experts as the first checkpoint had them.
        model.is_quantized = False  # transformers would refuse to cast or train it, and a Packed allows both.
        for layer in layers_of(model):
            layer[0].module.register_load_state_dict_pre_hook(_recognise_stored)

    def _description(self) -> str:
        return json.dumps(self.quantization_config.to_dict(), sort_keys=True)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Sequence[str], **_: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise Unimplemented("quantized experts cannot be sharded as they load; leave distributed_config out")
        self.dtypes: dict[str, str] = {}
        for file in checkpoint_files or ():
            self._read_header(file)
        self.prepare(model)
        model.set_experts_implementation(METHOD)
        config, self._pending = self.quantization_config, []
        for projection in projections_of(model):
            weights, module = projection.get(), projection.module
            like = allocate(config.scheme, weights.shape, weights.dtype, weights.device, config.block)
            delattr(module, projection.name)
            tensors = self.split(projection, like)
            for suffix, tensor in tensors.items():
                setattr(module, projection.name + suffix, torch.nn.Parameter(tensor, requires_grad=False))
            module._is_hf_initialized = True  # What the files lack is refused, not drawn at random.
            self._pending.append((projection, like, list(tensors)))
        self.expected = {name: (tensor.shape, tensor.dtype) for name, tensor in model.named_parameters()}

    def prepare(self, model: Any) -> None:
        """Runs once the files' `dtypes` are known, on a model without weights."""

    def finish(self, model: Any) -> None:
        """Runs once the experts are joined."""

    def _read_header(self, file: str) -> None:
        try:
            with safe_open(file, "pt") as opened:
                self.inspect(file, opened.metadata() or {})
                self.dtypes |= {key: opened.get_slice(key).get_dtype() for key in opened.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise InvalidArguments(f"{file} is truncated or damaged ({error})") from None

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, parameter in model.named_parameters():  # transformers leaves this check to a quantizer.
            shape, dtype = self.expected.get(name, (parameter.shape, parameter.dtype))
            is_castable = parameter.is_floating_point() and dtype.is_floating_point
            if parameter.shape != shape or not (is_castable or parameter.dtype == dtype):
                raise InvalidArguments(
                    f"the checkpoint's {name} is {parameter.dtype} of shape {list(parameter.shape)}; "
                    f"config.json calls for {dtype} of shape {list(shape)}"
                )
        for projection, like, suffixes in self._pending:
            tensors = {suffix: self._take(projection, suffix) for suffix in suffixes}
            projection.freeze(self.join(projection, like, tensors))
        self.finish(model)
        self._pending, self.expected, self.dtypes = [], {}, {}
        self.adopt(model)
        return model

    def _take(self, projection: Projection, suffix: str) -> Tensor:
        tensor, path = getattr(projection.module, projection.name + suffix), projection.path + suffix
        if tensor.is_meta:
            raise Unimplemented(f"{path} is offloaded; quantized experts need a device_map that keeps them in memory")
        if not was_loaded(tensor):
            raise InvalidArguments(f"the checkpoint lacks {path}")
        delattr(projection.module, projection.name + suffix)
        return tensor.detach().to(self.expected[path][1]).contiguous()


def _recognise_stored(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Trainer resumes by load_state_dict on a file's tensors. Those do not name their scheme, so they must be ours."""
    for projection in projections_of(module):
        key, weights = prefix + projection.name, projection.get()
        if f"{key}_scales" in state and isinstance(weights, Packed):
            for suffix, own in _stored(weights).items():
                if key + suffix not in state or not torch.equal(state.pop(key + suffix).to(own.device), own):
                    raise InvalidArguments(f"{key} holds other quantized weights; open them with dnnl_torch.hf.load")
            state[key] = projection.turned(weights)


def _stored(weights: Any) -> dict[str, Tensor]:
    """The codes keep the weights' own name. Being flat, they make a reader without this format fail on their shape."""
    tables = {"_scales": weights.scales, "_zero_points": weights.zero_points}
    return {"": weights.buffer} | {suffix: table.mT for suffix, table in tables.items() if table is not None}
