"""Humming's kernels for an expert layer's products, with the tiles that it chooses itself."""

from __future__ import annotations

import functools
import importlib.util
import json
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .. import models

FORMATS = {
    "int4": ({"b_dtype": "uint4", "weight_scale_group_size": 32, "has_zero_point": True}, {}),
    "mxfp4": ({"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32}, {}),
    "fp8_block": (
        {"b_dtype": "float8e4m3", "weight_scale_group_size": 128, "weight_scale_group_size_n": 128},
        {"a_dtype": "float8e4m3", "input_scale_group_size": 128},
    ),
}
"""Each of our schemes as Humming's schemas for the weights and the input."""

INDEXED, GROUPED = "indexed", "grouped_contiguous"
"""It gathers and scatters rows through a table of slots, or takes them sorted by expert."""


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


class Product:
    """Humming quantizes the weights itself, to the same types and blocks as the scheme's."""

    def __init__(self, weights: Tensor, scheme: str, has_bias: bool) -> None:
        from humming.ops import get_stream_k_locks_numel
        from humming.schema import HummingInputSchema, HummingWeightSchema
        from humming.transform import prepare_and_transform_humming_tensors

        weight_format, input_format = FORMATS[scheme]
        schema, block = HummingWeightSchema(**weight_format), weight_format.get("weight_scale_group_size_n", 1)
        whole_blocks = functional.pad(weights.mT, (0, -weights.shape[1] % block, 0, -weights.shape[2] % block))
        experts, n, k = whole_blocks.shape
        tensors = schema.quant_tensor(whole_blocks.contiguous(), schema, weights.dtype)
        self._dequantized = schema.dequant_tensors(tensors).to(weights.dtype).mT
        self._bias = weights.new_empty(experts, n).normal_() if has_bias else None
        self._config, self._tensors = prepare_and_transform_humming_tensors(
            tensors | ({"bias": self._bias} if has_bias else {}),
            shape_n=n,
            shape_k=k,
            weight_schema=schema,
            input_schema=HummingInputSchema(**input_format) if input_format else None,
            num_experts=experts,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=has_bias,
            torch_dtype=weights.dtype,
        )
        self._locks = torch.zeros(get_stream_k_locks_numel(weights.device), dtype=torch.int32, device=weights.device)

    def bind(self, form: str, ids: Tensor, slots_of_a_row: int, tolerance: float) -> Callable[[], Tensor]:
        """The product of random rows, already sorted or with their table of slots made. It has been checked."""
        from humming.forward import humming_forward
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        groups, k, _ = self._dequantized.shape
        tuning = get_heuristics_config(self._config, shape_m=ids.numel(), gemm_type=form)
        _, *tables = generate_moe_tensors(ids.int(), groups, form, block_size_config=tuning["block_shape"][0])
        routing = dict(zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
        experts, slots = ids.flatten().sort()
        src = self._dequantized.new_empty(ids.numel() // slots_of_a_row, k).normal_()
        sorted_rows = src[slots // slots_of_a_row]
        multiply = functools.partial(
            humming_forward,
            self._config,
            src if form == INDEXED else sorted_rows,
            **self._tensors,
            **routing,
            locks=self._locks,
            top_k=slots_of_a_row if form == INDEXED else 1,
            compute_config=json.dumps({"gemm_type": form}),
            tuning_config=json.dumps(tuning),
        )
        result = multiply()[slots] if form == INDEXED else multiply()
        expected = functional.grouped_mm(sorted_rows, self._dequantized, offs=models.offsets(ids, groups))
        expected = expected if self._bias is None else expected + self._bias[experts]
        if not (error := float((result - expected).abs().max() / expected.abs().max())) <= tolerance:
            raise AssertionError(f"its result is off by {error:.3g}; allowed {tolerance:g}")
        return multiply
