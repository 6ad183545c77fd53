"""Checkpoints published in block-fp8 or MXFP4, whose experts keep their codes and scales."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer

from ..core.errors import InvalidArguments, Unimplemented
from ..formats.schemes import SCHEMES
from ..layout.packed import Packed, form_of
from ..layout.scales import check_block
from ..ops.quantize import K_FASTEST
from ..ops.reorder import reorder
from .internals import was_loaded
from .projections import Projection, projections_of
from .quantizer import METHOD, VERSION, Config, Quantizer

_SCALES = "_scale_inv"


class _Foreign(Quantizer):
    """The model's own rules stack the experts, and their scales with them."""

    update_weight_conversions = HfQuantizer.update_weight_conversions


class _Mxfp4(_Foreign):
    """gpt-oss: `_blocks` [G, N, K / 32, 16] and `_scales` [G, N, K / 32], which are our bytes under other names."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(Config(VERSION, "mxfp4", SCHEMES["mxfp4"].block))

    def split(self, projection: Projection, weights: Packed) -> dict[str, Tensor]:
        tensors = super().split(projection, weights)
        return {"_blocks": tensors[""].view(*tensors["_scales"].shape, -1), "_scales": tensors["_scales"]}

    def join(self, projection: Projection, like: Packed, tensors: dict[str, Tensor]) -> Packed:
        return super().join(projection, like, {"": tensors["_blocks"].flatten(), "_scales": tensors["_scales"]})


class _BlockFp8(_Foreign):
    """DeepSeek's format: beside each e4m3 `weight`, a `weight_scale_inv` for each block.

    The few weights outside the experts are dequantized, so that they run on any device.
    """

    serialized_names: ClassVar = {"weight": ("weight", f"weight{_SCALES}")}  # Those rules must cover both.

    def __init__(self, settings: dict[str, Any]) -> None:
        block = check_block(settings.get("weight_block_size", (128, 128)), 2)
        if block is None or settings.get("activation_scheme", "dynamic") != "dynamic":
            raise _unsupported("has no blocks, or has static activation scales")
        super().__init__(Config(VERSION, "fp8_block", block[::-1]))
        self._block = block  # Along N and K.

    def prepare(self, model: Any) -> None:
        if getattr(model.config, "expert_dtype", "fp8") != "fp8":
            raise _unsupported(f"has experts in {model.config.expert_dtype}")
        for key, dtype in self.dtypes.items():
            if dtype == "F8_E4M3" and key + _SCALES not in self.dtypes:
                raise InvalidArguments(f"the checkpoint lacks {key + _SCALES}")
        self._fused = any("experts.gate_up_proj" in key for key in self.dtypes)
        # Blocks start afresh where gate and up were joined. Finer ones express that, with each scale repeated.
        halves = (self._run_length(each, each.get()) for each in projections_of(model) if self._is_joined(each))
        self.quantization_config.block[1] = math.gcd(self._block[0], *halves)

        self._dense = [module for module in model.modules() if getattr(getattr(module, "weight", 0), "ndim", 0) == 2]
        for module in self._dense:
            counts = [math.ceil(size / block) for size, block in zip(module.weight.shape, self._block, strict=True)]
            module.weight_scale_inv = torch.nn.Parameter(torch.empty(counts, dtype=torch.float32), requires_grad=False)
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), f"weight{_SCALES}$"}

    def _is_joined(self, projection: Projection) -> bool:
        return projection.name == "gate_up_proj" and not self._fused

    def _run_length(self, projection: Projection, weights: Tensor) -> int:
        """How many columns were one matrix in the checkpoint."""
        return weights.shape[2] // (1 + self._is_joined(projection))

    def _source_blocks(self, projection: Projection, weights: Tensor) -> list[int]:
        """For each of our blocks along N, the checkpoint's that holds it."""
        run, width = self._run_length(projection, weights), self._block[0]
        starts = range(0, weights.shape[2], self.quantization_config.block[1])
        return [start // run * math.ceil(run / width) + start % run // width for start in starts]

    def split(self, projection: Projection, weights: Any) -> dict[str, Tensor]:
        codes = torch.empty(weights.shape, dtype=torch.float8_e4m3fn)
        scales = weights.scales[..., : self._source_blocks(projection, weights)[-1] + 1]
        return {"": projection.turned(codes), _SCALES: projection.turned(scales)}

    def join(self, projection: Projection, like: Packed, tensors: dict[str, Tensor]) -> Packed:
        codes, scales = projection.turned(tensors[""]), projection.turned(tensors[_SCALES])
        codes = codes if codes.mT.is_contiguous() else reorder(codes, K_FASTEST)
        scales = scales.mT[:, self._source_blocks(projection, like)].contiguous().mT
        return Packed(codes.mT.flatten().view(torch.uint8), str(form_of(like)), like.dtype, scales)

    def finish(self, model: Any) -> None:
        names = {module: name for name, module in model.named_modules()}
        for module in self._dense:
            weight, scales = module.weight, module.weight_scale_inv
            dtype = self.expected.get(f"{names[module]}.weight", (None, weight.dtype))[1]
            if was_loaded(scales):
                values = reorder(weight.detach(), src_scales=scales.detach(), block=self._block, out_dtype=dtype)
                module.weight = torch.nn.Parameter(values)
            elif weight.dtype != torch.float32:  # A renamed weight comes in the file's type, whatever was asked for.
                weight.data = weight.data.to(dtype)
            del module.weight_scale_inv
        self._dense = []


def _unsupported(cause: str) -> Unimplemented:
    return Unimplemented(
        f"this fp8 checkpoint {cause}; load it with quantization_config=FineGrainedFP8Config(dequantize=True), "
        "and then use dnnl_torch.hf.quantize"
    )


_READERS = {"fp8": _BlockFp8, "mxfp4": _Mxfp4}


def preferring_ours(get_hf_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """transformers' choice of a quantizer, unless the experts are to be ours and the format is one of the above.

    Its own would dequantize them or fetch kernels, and it has no way to register a second for a format.
    """

    @functools.wraps(get_hf_quantizer)
    def choose(config: Any, requested: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        settings: Any = getattr(config, "quantization_config", None)
        is_ours = config._experts_implementation == METHOD and requested is None and isinstance(settings, dict)
        if is_ours and (reader := _READERS.get(settings.get("quant_method"))) and not settings.get("dequantize"):
            return reader(settings), config, device_map
        return get_hf_quantizer(config, requested, device_map, *args, **kwargs)

    return choose
