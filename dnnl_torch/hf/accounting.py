"""A load accounts for every tensor of the checkpoint, or fails naming one that it cannot."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NoReturn

import torch
from transformers import PreTrainedModel

from ..core.errors import InvalidArguments
from .internals import Load, Report
from .projections import layers_of, projections_of
from .settings import SIDE_FILES
from .stacking import Sources

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

# These serve to quantize activations or the cache. The weights are whole without them.
_ACTIVATION_SCALE = re.compile(r"[._]activation_scale$|[._](input|output|q|k|v|kv)(_global)?_(scale|zero_point)$")
_CODES = re.compile(r"\.(qweight|weight_packed)$")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class UnstatedFormat(InvalidArguments):
    """config.json does not say how the weights are quantized. Another file may."""


def refuse_raw_codes(load: Load) -> None:
    """transformers would cast the codes of a format that nobody decoded, and run them as if they were the weights."""
    for key, entry in load.entries.items():
        if entry.dtype not in FLOATS and (route := load.rules.route(_CODES.sub(".weight", key))).moves_whole_rows:
            target = load.rules.targets.get(route.target)
            if isinstance(target, torch.nn.Parameter) and target.dtype in FLOATS:
                raise UnstatedFormat(
                    f"the checkpoint's {key} is {entry.dtype}, and config.json names no format that decodes it "
                    f"(dnnl_torch.hf.load also looks in {' and '.join(SIDE_FILES)})"
                )


def refuse_gaps(load: Load) -> None:
    """transformers stacks the float experts that it finds, whatever their numbers are."""
    sources: dict[str, list[str]] = {each.path: [] for each in projections_of(load.model)}
    for key in load.keys if sources else ():
        if (target := load.rules.route(key).target) in sources:
            sources[target].append(key)
    for keys in filter(None, sources.values()):
        Sources.of(load.rules, keys)


def check_layers(load: Load, report: Report) -> None:
    """What `from_pretrained` requires: every part that the model has is loaded, with all that the file has for it.

    The caller chose the class and the number of layers, so a head may be new, and a part of the file may go unused.
    """
    model = load.model
    if not layers_of(model) and load.quantizer is None:
        return
    if strays := {name for name in _needed(model, report.unexpected) if _is_within_a_part(model, name)}:
        _refuse_strays([key for key in load.entries if load.rules.route(key).target in strays] or strays)
    if not load.ignores_mismatches:
        _check_shapes(report)
    body = set(model.base_model.modules())
    _check_present([name for name in report.missing if _owner(model, name) in body])


def check_whole(model: PreTrainedModel, report: Report) -> None:
    """What `hf.load` requires, which builds the very class that the checkpoint names."""
    _check_shapes(report)
    _check_present(report.missing)
    if strays := _needed(model, report.unexpected):
        _refuse_strays(strays)


def require_shape(path: str, found: Sequence[int], expected: Sequence[int]) -> None:
    """For a weight that we put together ourselves."""
    if tuple(found) != tuple(expected):
        raise InvalidArguments(
            f"the checkpoint's tensors for {path} make up {list(found)}; config.json calls for {list(expected)}"
        )


def _needed(model: PreTrainedModel, names: Collection[str]) -> list[str]:
    """All but the activations' scales, and the draft layers that the configuration puts after the model's own."""
    config = model.config.get_text_config(decoder=True)
    first = getattr(config, "num_hidden_layers", 0)
    count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0

    def is_draft(name: str) -> bool:
        layer = _LAYER.search(name)
        return layer is not None and first <= int(layer[1]) < first + count

    return [name for name in names if not (is_draft(name) or _ACTIVATION_SCALE.search(name))]


def _is_within_a_part(model: PreTrainedModel, name: str) -> bool:
    """A head or a tower that the model lacks would hang from a whole model, and a further layer from a list."""
    return not isinstance(_owner(model, name), PreTrainedModel | torch.nn.ModuleList)


def _owner(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """The innermost module on the way to `name`."""
    first, _, rest = name.partition(".")
    child = dict(module.named_children()).get(first)
    return module if child is None else _owner(child, rest)


def _refuse_strays(names: Collection[str]) -> NoReturn:
    raise InvalidArguments(f"the model has no place for {len(names)} of the checkpoint's tensors, such as {min(names)}")


def _check_present(missing: Collection[str]) -> None:
    if missing:
        raise InvalidArguments(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {min(missing)}")


def _check_shapes(report: Report) -> None:
    if report.mismatched:
        name, found, expected = min(report.mismatched)
        raise InvalidArguments(
            f"the checkpoint has {name} of shape {list(found)}; config.json calls for {list(expected)}"
        )
