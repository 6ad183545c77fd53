"""The gradients of grouped_gemm, composed of our own operators so that they can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.types import E8M0
from ...layout.form import Form
from .. import factors
from ..binary import binary
from ..reduction import sum_to
from ..reorder import reorder
from .chain import chain_gradients, working_dtype


class Call(NamedTuple):
    """The operators' arguments. Where a form is not "", its tensor is a `Packed`'s buffer."""

    src: Tensor
    weights: Tensor
    offsets: Tensor
    bias: Tensor | None = None
    src_scales: Tensor | None = None
    weight_scales: Tensor | None = None
    src_zero_points: Tensor | None = None
    weight_zero_points: Tensor | None = None
    src_block: Sequence[int] | None = None
    weight_block: Sequence[int] | None = None
    post_ops: str = ""
    post_operands: Sequence[Tensor] | None = None
    post_params: Sequence[float] | None = None
    out_dtype: torch.dtype | None = None
    src_form: str = ""
    weight_form: str = ""


Multiply = Callable[[Sequence[Any]], Tensor]
_WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def remember(ctx: Any, arguments: Sequence[Any], output: Tensor) -> None:
    """A bare product keeps each side only for the other's gradient."""
    src, weights, offsets, bias, *scaling = arguments[:8]
    needs, words, operands = ctx.needs_input_grad, arguments[10], arguments[11]
    ctx.attributes = (*arguments[8:11], None, *arguments[12:])
    ctx.dtypes = src.dtype, weights.dtype, None if bias is None else bias.dtype
    ctx.cuts_k, ctx.src_shape = output.ndim == 3, src.shape
    ctx.transposed = needs[1] and weights.stride(-2) < weights.stride(-1)
    if not (words or needs[4] or needs[5]):
        src, weights, bias = src if needs[1] else None, weights if needs[0] else None, None
    ctx.save_for_backward(src, weights, offsets, bias, *scaling, *(operands or ()))


def differentiate(multiply: Multiply, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    call, (src_dtype, weight_dtype, bias_dtype) = Call(*saved[:8], *ctx.attributes), ctx.dtypes
    offsets, work = call.offsets, _common(src_dtype, weight_dtype) or _common(grad.dtype) or torch.bfloat16

    def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
        return multiply((left, right, offsets, *[None] * 7, "", None, None, dtype, "", ""))

    operand_grads = None
    if call.post_ops:
        operands, exact = list(saved[8:]), working_dtype(grad, call.src, call.weights, *saved[8:])
        bare = call._replace(post_ops="", post_params=None, out_dtype=exact)
        flags = needs[11] if operands else None
        grad, operand_grads = chain_gradients(
            grad, lambda: multiply(bare), call.post_ops, operands, call.post_params, flags, offsets, work
        )
    elif grad.dtype is not work:
        grad = grad.to(work)
    if not (grad.is_contiguous() or (ctx.cuts_k and grad.mT.is_contiguous())):
        grad = grad.contiguous()  # That of a sum has stride 0, which the best kernels decline.

    x = _Side(call.src, call.src_scales, call.src_zero_points, call.src_block, call.src_form)
    w = _Side(call.weights, call.weight_scales, call.weight_zero_points, call.weight_block, call.weight_form)
    if ctx.cuts_k:
        return (
            product(w.values(work), grad.mT, src_dtype).mT if needs[0] else None,
            product(x.values(work).mT, grad, weight_dtype) if needs[1] else None,
        )
    d_src = d_weights = d_bias = d_src_scales = d_weight_scales = None
    if needs[0]:
        d_src = _through(multiply, grad, w, offsets, src_dtype, x.spread_scales(ctx.src_shape))
    if needs[4]:
        d_src_scales = x.sum_to_scales(_through(multiply, grad, w, offsets, working_dtype(grad), x.centred()))
    if needs[1] or needs[5]:
        rows, dtype = x.values(work), weight_dtype if w.scales is None else working_dtype(grad)
        d_values = product(grad.mT, rows, dtype).mT if ctx.transposed else product(rows.mT, grad, dtype)
        if needs[1]:
            scales = w.spread_scales(d_values.shape)
            d_weights = d_values if scales is None else binary(d_values, scales, "mul", out_dtype=weight_dtype)
        if needs[5]:
            d_weight_scales = w.sum_to_scales(binary(d_values, w.centred(), "mul", out_dtype=dtype))
    if needs[3]:
        d_bias = product(grad.new_ones(1, grad.shape[0]), grad, bias_dtype).squeeze(1)
    return d_src, d_weights, None, d_bias, d_src_scales, d_weight_scales, *[None] * 5, operand_grads or None


def _common(*dtypes: torch.dtype) -> torch.dtype | None:
    """The type in which gradients meet tensors of these. Narrower ones and integers have no say."""
    first, last = (dtype if dtype in _WIDE else None for dtype in (dtypes[0], dtypes[-1]))
    return torch.promote_types(first, last) if first and last and first is not last else first or last


def _through(
    multiply: Multiply, grad: Tensor, w: _Side, offsets: Tensor, dtype: torch.dtype, factor: Tensor | None
) -> Tensor:
    """`factor * (grad @ w.mT)`. Quantized weights are read as they lie, and the rows past the last group stay zero."""
    if w.scales is not None and w.data.dtype in _WIDE:
        w = _Side(w.values(grad.dtype))
    data, scales, zero_points, block, form = w.mT
    chain = ("", None, None) if factor is None else ("mul", [factor], None)
    return multiply((grad, data, offsets, None, None, scales, None, zero_points, None, block, *chain, dtype, "", form))


class _Side(NamedTuple):
    """src or the weights, standing for scales * (data - zero_points)."""

    data: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    block: Sequence[int] | None = None
    form: str = ""

    @property
    def mT(self) -> _Side:
        """Of 3-D weights."""
        data, scales, zero_points, block, form = self
        if scales is None and zero_points is None and not form:
            return _Side(data.mT)
        turned = [None if each is None else _in_rank(each, 3).mT for each in (scales, zero_points)]
        data, form = (data, factors.transposed(form)) if form else (data.mT, "")
        return _Side(data, turned[0], turned[1], block and (block[1], block[0]), form)

    def values(self, dtype: torch.dtype) -> Tensor:
        centred = self.centred()
        if (scales := self.spread_scales(centred.shape)) is not None:
            return binary(centred, scales, "mul", out_dtype=dtype)
        return centred if centred.dtype is dtype else centred.to(dtype)

    def centred(self) -> Tensor:
        codes = factors.codes(self.data, self.form)
        if self.zero_points is None:
            return codes
        return binary(codes, self._spread(self.zero_points, codes.shape), "sub", out_dtype=torch.float32)

    def spread_scales(self, shape: Sequence[int]) -> Tensor | None:
        """In a shape that broadcasts to the data's, which is `shape`."""
        if (scales := self.scales) is None:
            return None
        if scales.dtype in (torch.uint8, E8M0.dtype):
            scales = reorder(scales.new_ones((), dtype=torch.float32).expand(scales.shape), src_scales=scales)
        return self._spread(scales, shape)

    def sum_to_scales(self, terms: Tensor) -> Tensor:
        """The sum of `terms` over the elements that share each scale."""
        assert self.scales is not None
        counts = list(_in_rank(self.scales, terms.ndim).shape)
        for dim, size in reversed(self._blocks(counts, terms.shape)):
            padding = (0, 0) * (terms.ndim - 1 - dim) + (0, counts[dim] * size - terms.shape[dim])
            terms = F.pad(terms, padding).unflatten(dim, (counts[dim], size))
            counts.insert(dim + 1, 1)
        return sum_to(terms, counts, self.scales.dtype).reshape(self.scales.shape)

    def _spread(self, entries: Tensor, shape: Sequence[int]) -> Tensor:
        entries = _in_rank(entries, len(shape))
        for dim, size in self._blocks(entries.shape, shape):
            entries = entries.repeat_interleave(size, dim).narrow(dim, 0, shape[dim])
        return entries

    def _blocks(self, counts: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
        """Each dimension in which entries stand for blocks, and their size."""
        block = self.block or (Form.parse(self.form).block if self.form else None) or ()
        return [(dim, size) for dim, size in enumerate(block, len(shape) - 2) if counts[dim] not in (1, shape[dim])]


def _in_rank(entries: Tensor, ndim: int) -> Tensor:
    """Scales and zero points are 0-D, lack only K, or have every dimension."""
    if entries.ndim == 0:
        return entries.reshape([1] * ndim)
    return entries if entries.ndim == ndim else entries.unsqueeze(1)
