"""transformers' RMS norms, on `rms_norm`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...ops.rms_norm import rms_norm
from .guards import is_ordinary


class Norm(nn.Module):
    """For type checking: the attributes that one family's norm or another's has."""

    weight: Tensor
    variance_epsilon: float
    eps: float
    with_scale: bool


def _scaled(x: Tensor, weight: Tensor | None, eps: float) -> Tensor | None:
    return rms_norm(x, weight, eps) if weight is None or is_ordinary(weight) else None


def _llama(norm: Norm, x: Tensor) -> Tensor | None:
    """It multiplies by the weight last, so a wider weight makes the result wider."""
    weight = norm.weight
    if weight.dtype is not x.dtype:
        x = x.to(torch.promote_types(x.dtype, weight.dtype))
    return _scaled(x, weight, norm.variance_epsilon)


def _in_input_type(norm: Norm, x: Tensor) -> Tensor | None:
    return _scaled(x, norm.weight, norm.variance_epsilon)


def _zero_centred(norm: Norm, x: Tensor) -> Tensor | None:
    return _scaled(x, norm.weight.float() + 1, norm.eps)


def _gemma4(eps: str) -> Callable[[Norm, Tensor], Tensor | None]:
    return lambda norm, x: _scaled(x, norm.weight if norm.with_scale else None, getattr(norm, eps))


NORMS: dict[str | None, Callable[[Norm, Tensor], Tensor | None]] = {
    "8235f1d84826b325": _llama,  # Llama, Mixtral, Qwen, DeepSeek and most others
    "d82d04b7c42ac631": _in_input_type,  # gpt-oss
    "683ef8b42a096ffd": _in_input_type,  # Nemotron-H
    "22551a7272499ca8": _zero_centred,  # Qwen3-Next, Qwen3.5
    "bbb5e64676497c0c": _gemma4("eps"),  # Gemma 4 in transformers 5.17
    "e96c6b411087cdbf": _gemma4("variance_epsilon"),  # Gemma 4
}
"""By the fingerprint of `forward`."""
