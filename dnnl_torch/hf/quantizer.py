"""The stored format of a quantized model, as a transformers quantizer. docs/quantization.md specifies it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..core.errors import InvalidArguments, Unimplemented
from ..formats.schemes import SCHEMES, scheme_name
from ..formats.stored import with_tables
from ..layout.packed import Packed, form_of, from_stored, stored
from ..layout.scales import check_block
from ..ops.quantize import allocate, k_fastest
from ..ops.reorder import reorder
from .dense import dense_projections, tied_groups
from .internals import Entry, Load, Rules, WeightTransform, only_renamings, save_as_held
from .projections import Projection, Role, layers_of, projections_of

METHOD = "dnnl"
VERSION = 1
DENSE_VERSION = 2  # It is written only if more than the experts are quantized, so that older readers open the rest.
CODES, SCALES, ZERO_POINTS = "", "_scales", "_zero_points"  # What follows a projection's name in a file.


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`quantization_config` in config.json. It may come from a file, so all of it is checked."""

    dense: str | None = None
    head: str | None = None

    def __init__(
        self,
        version: int | None = None,
        scheme: str | None = None,
        block: Sequence[int] | None = None,
        dense: str | None = None,
        head: str | None = None,
        **_: object,
    ) -> None:
        if version not in (VERSION, DENSE_VERSION):
            advice = "; install a newer one" if isinstance(version, int) and version > DENSE_VERSION else ""
            raise InvalidArguments(
                f"the checkpoint is in version {version!r} of its format, "
                f"and this dnnl_torch reads versions {VERSION} and {DENSE_VERSION}{advice}"
            )
        self.quant_method, self.version, self.scheme = METHOD, version, scheme_name(scheme)
        sizes = check_block(block, 3)
        if (sizes is None) != (SCHEMES[self.scheme].block is None):
            raise InvalidArguments(f"block is {block!r}; scheme {self.scheme} has {SCHEMES[self.scheme].block}")
        self.block = None if sizes is None else list(sizes)
        if version == DENSE_VERSION:
            self.dense, self.head = (None if name is None else scheme_name(name) for name in (dense, head))

    @staticmethod
    def of(model: torch.nn.Module) -> Config | None:
        """What describes the model's quantized weights, going by the first in each role. None if it has none."""
        first: dict[Role, Packed] = {}
        for projection in _all_projections(model):
            if isinstance(weights := projection.get(), Packed):
                if not form_of(weights).scheme:
                    raise InvalidArguments(
                        f"{projection.path} is a Packed that no scheme describes; make it with quantize"
                    )
                first.setdefault(projection.role, weights)
        if not first:
            return None
        schemes, main = {role: form_of(weights).scheme for role, weights in first.items()}, next(iter(first.values()))
        version = VERSION if schemes.keys() == {"experts"} else DENSE_VERSION
        return Config(version, form_of(main).scheme, main.block, schemes.get("dense"), schemes.get("head"))

    def scheme_of(self, role: Role) -> str | None:
        return {"experts": self.scheme, "dense": self.dense, "head": self.head}[role]

    def blank_for(self, projection: Projection, dtype: torch.dtype | None = None) -> Packed:
        """The projection's weights in the scheme of its role, on the meta device."""
        like, scheme = projection.get(), self.scheme_of(projection.role)
        if scheme is None:
            raise InvalidArguments(f"{projection.path} is quantized, and the config has no {projection.role} scheme")
        block = self.block if projection.role == "experts" else SCHEMES[scheme].block
        return allocate(scheme, like.shape, dtype or like.dtype, torch.device("meta"), block)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Packed:
        """Weights [G, K, N] in this scheme, on the meta device."""
        return allocate(self.scheme, torch.Size(shape), dtype, torch.device("meta"), self.block)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Reads and writes our format. A subclass reads another by overriding `find_experts` and `read_experts`."""

    requires_calibration = True  # That is, from_pretrained cannot quantize as it loads.
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Config, **options: object) -> None:
        super().__init__(quantization_config, **options)
        self._element_sizes: dict[str, float] = {}  # In bytes, by the projection's path.
        self._pending: dict[Projection, Packed] = {}

    def is_serializable(self) -> bool:
        return True

    def find_experts(self, entries: Mapping[str, Entry], rules: Rules) -> Mapping[str, list[str]]:
        """For each projection that is to be quantized, by its path, the keys of the weights that make it up."""
        paths = {projection.path for projection in _all_projections(rules.model)}
        keys = [key for key, entry in entries.items() if entry.dtype == torch.uint8 or key + SCALES in entries]
        return {rules.route(key).target: [key] for key in keys if rules.route(key).target in paths}

    def read_experts(self, load: Load) -> dict[Projection, Packed]:
        """Take the quantized tensors out of `load`, and make weights [G, K, N] or [K, N] of them."""
        found, experts = self.find_experts(load.entries, load.rules), {}
        for projection in _all_projections(load.model):
            if projection.path in found:
                (key,), device = found[projection.path], device_of(load, projection.path)
                dtype = None if projection.role == "experts" else load.dtype_of(projection.path)
                blank = self.quantization_config.blank_for(projection, dtype)
                tensors = {end: _take(load, key + end, like).to(device) for end, like in split(blank).items()}
                experts[projection] = join(blank, tensors)
        return experts

    def fill_experts(self, load: Load) -> None:
        """The modules hold only the codes until the load ends, because accelerate cannot dispatch a `Packed`."""
        self._pending = self.read_experts(load)
        for projection, weights in self._pending.items():
            # Tying a head pads its bias to the number of rows that it sees.
            has_rows = projection.role == "head" and weights.buffer.numel() == weights.numel()
            load.fill(projection.path, weights.buffer.view(weights.mT.shape) if has_rows else weights.buffer)

    def adopt(self, model: PreTrainedModel) -> None:
        """Have `save_pretrained` write this format."""
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config
        model.is_quantized = False  # transformers would refuse to cast or train it, and a Packed allows both.
        save_as_held(model)
        for module in {each.module for each in _all_projections(model) if isinstance(each.get(), Packed)}:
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
        entries = {key: entry for file in checkpoint_files or () for key, entry in self._read_header(file).items()}
        model.set_experts_implementation(METHOD)
        found = {} if device_map is None else self.find_experts(entries, Rules(model))
        for projection in _all_projections(model):
            if projection.path in found:
                blank = self.quantization_config.blank_for(projection)
                self._element_sizes[projection.path] = blank.nbytes / blank.numel()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> PreTrainedModel:
        pending = self._pending
        self._pending = {}
        ties = {projection: group for group in tied_groups(model) for projection in group}
        for projection, weights in pending.items():
            codes = getattr(projection.module, projection.name)
            if codes.is_meta and not weights.is_meta:
                raise _offloaded(projection.path)
            projection.freeze(weights.to(codes.device), ties.get(projection, ()))
        if pending:
            Quantizer(self.quantization_config).adopt(model)
        else:
            self.remove_quantization_config(model)
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, config = model.state_dict(), self.quantization_config
        for layer in (*layers_of(model), *tied_groups(model)):
            if any(isinstance(projection.get(), Packed) for projection in layer):
                for projection in layer:
                    if model.all_tied_weights_keys.get(projection.path) in [each.path for each in layer]:
                        del state[projection.path]  # Loading ties it again.
                    else:
                        tensors = split(_in_stored_layout(projection, config))
                        state |= {projection.path + end: tensor for end, tensor in tensors.items()}
        return state, {METHOD: self._description()}

    def _read_header(self, file: str) -> dict[str, Entry]:
        """Tensors of two schemes can be alike in shape and type, so each of our files repeats the configuration."""
        try:
            with safe_open(file, "pt") as opened:
                described, keys = (opened.metadata() or {}).get(METHOD), opened.keys()
                entries = {key: Entry.of(opened.get_slice(key)) for key in keys}
        except SafetensorError as error:
            raise InvalidArguments(f"{file} is truncated or damaged ({error})") from None
        if described not in (None, self._description()):
            raise InvalidArguments(f"{file} holds {described:.200}, and config.json says {self._description()}")
        return entries

    def _description(self) -> str:
        return json.dumps(self.quantization_config.to_dict(), sort_keys=True)


def _all_projections(model: torch.nn.Module) -> list[Projection]:
    return projections_of(model) + dense_projections(model)


def split(weights: Packed) -> dict[str, Tensor]:
    """The tensors that a file holds. The codes are flat, so a reader without this format fails on their shape."""
    return {CODES: weights.buffer} | {f"_{name}": table.mT for name, table in stored(weights).tables().items()}


def join(blank: Packed, tensors: Mapping[str, Tensor]) -> Packed:
    """The reverse of `split`, with the shape, scheme and dtype of `blank`."""
    tables = {end[1:]: table.mT for end, table in tensors.items() if end != CODES}
    return from_stored(with_tables(tensors[CODES], tables, str(form_of(blank))), blank.dtype)


def device_of(load: Load, path: str) -> torch.device:
    if (device := load.device(path)) == "disk":
        raise _offloaded(path)
    return torch.device(device)


def _offloaded(path: str) -> Unimplemented:
    return Unimplemented(f"{path} is offloaded; quantized weights need a device_map that keeps them in memory")


def _take(load: Load, key: str, like: Tensor) -> Tensor:
    if key not in load.entries:
        raise InvalidArguments(f"the checkpoint lacks {key}")
    tensor = load.take(key).read()
    is_castable = tensor.is_floating_point() and like.is_floating_point()
    if tensor.shape != like.shape or not (is_castable or tensor.dtype == like.dtype):
        raise InvalidArguments(
            f"the checkpoint's {key} is {tensor.dtype} of shape {list(tensor.shape)}; "
            f"config.json calls for {like.dtype} of shape {list(like.shape)}"
        )
    return tensor.to(like.dtype)


def _in_stored_layout(projection: Projection, config: Config) -> Packed:
    weights, blank = projection.get(), config.blank_for(projection)
    scheme = form_of(blank).scheme
    if not isinstance(weights, Packed) or form_of(weights).scheme != scheme or weights.block != blank.block:
        raise InvalidArguments(f"{projection.path} is not in the scheme of the model, {scheme}")
    stored = weights if weights.tag == (tag := k_fastest(weights.ndim)) else reorder(weights, tag)
    assert isinstance(stored, Packed)
    return stored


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
            state[key] = projection.turned(weights)
