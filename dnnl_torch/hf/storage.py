"""The stored format of a quantized model: its config, and a weight's tensors. See docs/quantization.md."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..core.errors import InvalidArguments
from ..formats.schemes import SCHEMES, scheme_name
from ..formats.stored import TABLES, with_tables
from ..layout.form import Form
from ..layout.packed import Packed, form_of, from_stored, is_scaled, stored
from ..layout.scales import check_block
from ..ops.quantize import allocate, k_fastest
from ..ops.reorder import reorder
from .dense import dense_projections
from .internals import Load
from .projections import Projection, Role, projections_of

METHOD = "dnnl"
# The lowest version that can hold a model is written, so that older readers open all that they can.
VERSION = 1
DENSE_VERSION = 2  # More than the experts are quantized.
DESCRIBED_VERSION = 3  # Each weight has a description of its own.
CODES, SCALES, FORMAT = "", "_scales", "_format"  # What follows a projection's name in a file.


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`quantization_config` in config.json. It may come from a file, so all of it is checked."""

    scheme: str | None = None
    block: list[int] | None = None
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
        if version not in (VERSION, DENSE_VERSION, DESCRIBED_VERSION):
            advice = "; install a newer one" if isinstance(version, int) and version > DESCRIBED_VERSION else ""
            raise InvalidArguments(
                f"the checkpoint is in version {version!r} of its format, "
                f"and this dnnl_torch reads versions {VERSION} to {DESCRIBED_VERSION}{advice}"
            )
        self.quant_method, self.version = METHOD, version
        if version == DESCRIBED_VERSION:
            return
        self.scheme, sizes = scheme_name(scheme), check_block(block, 3)
        if (sizes is None) != (SCHEMES[self.scheme].block is None):
            raise InvalidArguments(f"block is {block!r}; scheme {self.scheme} has {SCHEMES[self.scheme].block}")
        self.block = None if sizes is None else list(sizes)
        if version == DENSE_VERSION:
            self.dense, self.head = (None if name is None else scheme_name(name) for name in (dense, head))

    @staticmethod
    def of(model: torch.nn.Module) -> Config | None:
        """What describes the model's quantized weights. None if it has none."""
        quantized = {each: weights for each in all_projections(model) if isinstance(weights := each.get(), Packed)}
        first: dict[Role, Form] = {}
        for projection, weights in quantized.items():
            _require_storable(projection.path, weights)
            first.setdefault(projection.role, form_of(weights))
        if not first:
            return None
        schemes, main = {role: form.scheme for role, form in first.items()}, next(iter(first.values()))
        if all(name in SCHEMES for name in schemes.values()):
            version = VERSION if schemes.keys() == {"experts"} else DENSE_VERSION
            config = Config(version, main.scheme, main.block, schemes.get("dense"), schemes.get("head"))
            if all(_format(weights) == _format(config.blank_for(each)) for each, weights in quantized.items()):
                return config
        return Config(DESCRIBED_VERSION)

    def blank_for(self, projection: Projection, dtype: torch.dtype | None = None) -> Packed:
        """The projection's weights in the scheme of its role, on the meta device."""
        like = projection.get()
        scheme = {"experts": self.scheme, "dense": self.dense, "head": self.head}[projection.role]
        if scheme is None:
            raise InvalidArguments(f"{projection.path} is quantized, and the config has no {projection.role} scheme")
        block = self.block if projection.role == "experts" else SCHEMES[scheme].block
        return allocate(scheme, like.shape, dtype or like.dtype, torch.device("meta"), block)

    def write(self, projection: Projection) -> dict[str, Tensor]:
        """The tensors that a file holds for it, by what follows its name."""
        weights, is_described = projection.get(), self.version == DESCRIBED_VERSION
        if not isinstance(weights, Packed) or not (
            is_described or _format(weights) == _format(self.blank_for(projection))
        ):
            scheme = "" if is_described else f", {form_of(self.blank_for(projection)).scheme}"
            raise InvalidArguments(f"{projection.path} is not in the scheme of the model{scheme}")
        _require_storable(projection.path, weights)
        laid_out = weights if weights.tag == (tag := k_fastest(weights.ndim)) else reorder(weights, tag)
        assert isinstance(laid_out, Packed)
        return split(laid_out) | ({FORMAT: _description(laid_out)} if is_described else {})

    def read(self, load: Load, key: str, projection: Projection, device: torch.device) -> Packed:
        """The way back from `write`. It takes the tensors out of `load`."""
        like = projection.get()
        dtype = like.dtype if projection.role == "experts" else load.dtype_of(projection.path)
        if self.version != DESCRIBED_VERSION:
            blank = self.blank_for(projection, dtype)
            tensors = {end: _take_like(load, key + end, part).to(device) for end, part in split(blank).items()}
            return _join(form_of(blank), tensors, dtype)
        form, tables = _parse_description(key + FORMAT, _take(load, key + FORMAT))
        if form.shape != like.shape:
            raise InvalidArguments(
                f"the checkpoint has {key} of shape {list(form.shape)}; config.json calls for {list(like.shape)}"
            )
        tensors = {end: _take(load, key + end).to(device) for end in (CODES, *(f"_{name}" for name in tables))}
        try:
            if any(table.ndim != like.ndim for end, table in tensors.items() if end != CODES):
                raise InvalidArguments(f"each table must have {like.ndim} dimensions")
            return _join(form, tensors, dtype)
        except InvalidArguments as error:
            raise InvalidArguments(f"the checkpoint's tensors for {key} do not fit together: {error}") from None


def all_projections(model: torch.nn.Module) -> list[Projection]:
    return projections_of(model) + dense_projections(model)


def split(weights: Packed) -> dict[str, Tensor]:
    """The codes are flat, so a reader without this format fails on their shape."""
    tables = stored(weights).tables()
    return {CODES: weights.buffer} | {f"_{name}": table.mT.contiguous() for name, table in tables.items()}


def _join(form: Form, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Packed:
    tables = {end[1:]: table.mT for end, table in tensors.items() if end != CODES}
    return from_stored(with_tables(tensors[CODES], tables, str(form)), dtype)


def _format(weights: Packed) -> object:
    form, tables = form_of(weights), stored(weights).tables()
    return form.scheme, form.block, form.second_block, {name: (each.shape, each.dtype) for name, each in tables.items()}


def _require_storable(path: str, weights: Packed) -> None:
    has_whole_tables = all(table.ndim == weights.ndim for table in stored(weights).tables().values())
    if not (is_scaled(weights) and has_whole_tables) or weights.compensation:
        raise InvalidArguments(f"{path} is a Packed that no scheme describes; make it with quantize")


def _description(weights: Packed) -> Tensor:
    """It is a tensor so that it is renamed along with the codes. It names the tables so that a lost one is missed."""
    fields = {"form": json.loads(str(form_of(weights))), "tables": list(stored(weights).tables())}
    return torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)


def _parse_description(key: str, text: Tensor) -> tuple[Form, list[str]]:
    try:
        fields = json.loads(bytes(text.tolist()))
        form, tables = Form.parse(json.dumps(fields["form"])), list(fields["tables"])
        if not set(tables) <= set(TABLES):
            raise InvalidArguments(f"it names the tables {tables!r:.200}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidArguments(f"the checkpoint's {key} is damaged: {error}") from error
    return form, tables


def _take(load: Load, key: str) -> Tensor:
    if key not in load.entries:
        raise InvalidArguments(f"the checkpoint lacks {key}")
    return load.take(key).read()


def _take_like(load: Load, key: str, like: Tensor) -> Tensor:
    tensor = _take(load, key)
    is_castable = tensor.is_floating_point() and like.is_floating_point()
    if tensor.shape != like.shape or not (is_castable or tensor.dtype == like.dtype):
        raise InvalidArguments(
            f"the checkpoint's {key} is {tensor.dtype} of shape {list(tensor.shape)}; "
            f"config.json calls for {like.dtype} of shape {list(like.shape)}"
        )
    return tensor.to(like.dtype)
