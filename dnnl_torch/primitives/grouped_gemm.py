"""grouped_gemm: the public function and its operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ordered
from ..core.chain import PostOp, encode
from ..core.describe_gemm import describe_grouped_gemm
from ..core.dispatch import Primitive
from ..core.types import data_type
from .operator import can_skip_dispatcher, define

GROUPED_GEMM = Primitive("grouped_gemm", describe_grouped_gemm, ordered.GROUPED_GEMM)


def grouped_gemm(
    src: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    src_scales: Tensor | None = None,
    weight_scales: Tensor | None = None,
    src_zero_points: Tensor | None = None,
    weight_zero_points: Tensor | None = None,
    src_block: tuple[int, int] | None = None,
    weight_block: tuple[int, int] | None = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of src's rows by its own matrix."""
    tensors = (src, weights, offsets, bias, src_scales, weight_scales, src_zero_points, weight_zero_points)
    words, operands, params = encode(post_ops)
    arguments = (*tensors, src_block, weight_block, words, operands, params)
    if out is not None or can_skip_dispatcher(*tensors, *(operands or ())):
        return _run(*arguments, out_dtype, out)
    return _OPERATOR(*arguments, out_dtype and data_type(out_dtype, "out_dtype").dtype)


def allows_tf32(tensor: Tensor) -> bool:
    """PyTorch's own switch, which 2.9 renamed."""
    if getattr(tensor, "dtype", None) is not torch.float32 or not tensor.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


_DEFAULTS = (None,) * 10 + ("", None, None, None, None)


def _run(*given: Any) -> Tensor:
    *arguments, out = given + _DEFAULTS[len(given) :]
    plan = GROUPED_GEMM.plan(*arguments, out, None, allows_tf32(arguments[0]))
    dst = plan.problem.dst.empty() if out is None else out
    plan.run(dst, *arguments[:8], arguments[11] or ())
    return dst


def _fake(*given: Any) -> Tensor:
    return GROUPED_GEMM.describe(*given, *_DEFAULTS[len(given) :]).dst.empty()


_OPERATOR = define(
    "grouped_gemm(Tensor src, Tensor weights, Tensor offsets, Tensor? bias=None, Tensor? src_scales=None, "
    "Tensor? weight_scales=None, Tensor? src_zero_points=None, Tensor? weight_zero_points=None, int[]? src_block=None, "
    'int[]? weight_block=None, str post_ops="", Tensor[]? post_operands=None, float[]? post_params=None, '
    "ScalarType? out_dtype=None) -> Tensor",
    _run,
    _fake,
    autocast=("src", "weights", "bias"),
    flops=lambda src, weights, *_: 2 * src[0] * src[1] * weights[-1],
)
