"""Where `attend_prompt` beats PyTorch's attention. See the benchmarks `cpu_attention` and `rv64_attention`."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.types import FLOAT_DTYPES
from . import isa

_FAMILY = next(iter(isa.usable_families()), "")

LEAST_ROWS = {"avx2": 32, "avx512": 64, "rvv": 16}.get(_FAMILY, 0)
"""Of queries for each key head. A query takes a lane, so fewer leave too much of each vector idle."""

WINS_UNMASKED = _FAMILY == "rvv"
"""On x86 the gain comes from the keys that are skipped. Where every token sees them all, PyTorch is about as fast."""


def objection(dtype: torch.dtype) -> str | None:
    """Why PyTorch keeps all attention in this type."""
    if not LEAST_ROWS:
        return "PyTorch's attention is known to be slower only with AVX2, AVX-512 or RVV"
    if dtype not in FLOAT_DTYPES:
        return f"it is in {dtype}"
    # CPUs that multiply f16 in tiles are among those with AMX for bf16. AVX-512's bf16 does not make up the difference.
    if dtype is not torch.float32 and "amx_bf16" in isa.FEATURES:
        return f"PyTorch's attention may use this CPU's matrix instructions for {dtype}"
    return None


def is_faster(q: Tensor, keys: Tensor) -> bool:
    """For q [B, H, T, D] and keys [B, KV, S, D]. A single token is no prompt."""
    _, heads, tokens, _ = q.shape
    return tokens > 1 and tokens * heads >= LEAST_ROWS * keys.shape[1] and objection(q.dtype) is None
