"""The gradients of grouped_gemm."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.chain import NO_CHAIN, EncodedChain
from ...core.types import E8M0, WIDE_DTYPES
from ...formats.stored import TABLES, Stored, spread, with_tables
from ...layout import packed
from ...layout.form import Form
from ...problems.grouped_gemm import GroupedGemmCall
from ...runtime.autograd import Gradients, Saved
from ..binary import binary
from ..product import bare
from ..reorder import reorder, unpacked
from .blocks import sum_over_blocks
from .chain import chain_gradients, working_dtype

Call = GroupedGemmCall[Tensor]

_ALWAYS_KEPT = ("offsets", "post_operands", *(f"{side}_{table}" for side in ("src", "weight") for table in TABLES))


class GroupedGemmGradients(Gradients[Call]):
    """They are products themselves, so the operator hands in `multiply`, which calls it."""

    def __init__(self, multiply: Callable[[Call], Tensor]) -> None:
        self._multiply = multiply

    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        """A bare product keeps each side only for the other's gradient."""
        if call.chain.post_ops or "src_scales" in needs or "weight_scales" in needs:
            return "src", "weights", "bias", *_ALWAYS_KEPT
        return *(kept for kept, other in (("src", "weights"), ("weights", "src")) if other in needs), *_ALWAYS_KEPT

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor | None]:
        call, needs, dtypes = saved.call, saved.needs, saved.dtypes
        work = gradient_dtype(dtypes["src"], dtypes["weights"], grad.dtype)
        found: dict[str, Tensor | None] = {}
        if call.chain.post_ops:
            exact = working_dtype(grad, call.src.data, call.weights.data, *(call.chain.post_operands or ()))
            unchained = functools.partial(self._multiply, call._replace(chain=NO_CHAIN, out_dtype=exact))
            grad, found = chain_gradients(grad, unchained, call.chain, needs, call.offsets, work)
        elif grad.dtype is not work:
            grad = grad.to(work)
        ragged_k = grad.ndim == 3
        if not (grad.is_contiguous() or (ragged_k and grad.mT.is_contiguous())):
            grad = grad.contiguous()  # That of a sum has stride 0, which the best kernels decline.

        def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
            return self._multiply(GroupedGemmCall(Stored(left), Stored(right), call.offsets, out_dtype=dtype))

        x, w = _Side(call.src, call.src_block), _Side(call.weights, call.weight_block)
        if ragged_k:
            return {
                "src": product(w.values(work), grad.mT, dtypes["src"]).mT if "src" in needs else None,
                "weights": product(x.values(work).mT, grad, dtypes["weights"]) if "weights" in needs else None,
            }
        if "src" in needs:
            found["src"] = self._through(grad, w, call.offsets, dtypes["src"], x.scales(saved.specs["src"].shape))
        if "src_scales" in needs:
            found["src_scales"] = x.sum_to_scales(
                self._through(grad, w, call.offsets, working_dtype(grad), x.centred())
            )
        if "weights" in needs or "weight_scales" in needs:
            rows, dtype = x.values(work), dtypes["weights"] if call.weights.scales is None else working_dtype(grad)
            strides = saved.specs["weights"].strides
            is_k_fastest = "weights" in needs and strides[-2] < strides[-1]
            d_values = product(grad.mT, rows, dtype).mT if is_k_fastest else product(rows.mT, grad, dtype)
            if "weights" in needs:
                scales = w.scales(d_values.shape)
                found["weights"] = (
                    d_values if scales is None else binary(d_values, scales, "mul", out_dtype=dtypes["weights"])
                )
            if "weight_scales" in needs:
                found["weight_scales"] = w.sum_to_scales(binary(d_values, w.centred(), "mul", out_dtype=dtype))
        if "bias" in needs:
            found["bias"] = product(grad.new_ones(1, grad.shape[0]), grad, dtypes["bias"]).squeeze(1)
        return found

    def _through(
        self, grad: Tensor, w: _Side, offsets: Tensor | None, dtype: torch.dtype, factor: Tensor | None
    ) -> Tensor:
        """`factor * (grad @ w.mT)`. Quantized weights are read as they lie, and rows past the last group stay zero."""
        if w.stored.scales is not None and w.stored.data.dtype in WIDE_DTYPES:
            w = _Side(Stored(w.values(grad.dtype)))
        weights, block = transposed(w.stored, 3), w.given_block and w.given_block[::-1]
        chain = NO_CHAIN if factor is None else EncodedChain("mul", [factor])
        return self._multiply(GroupedGemmCall(Stored(grad), weights, offsets, None, None, block, chain, dtype))


@functools.cache
def gradient_dtype(src: torch.dtype, weights: torch.dtype, grad: torch.dtype) -> torch.dtype:
    """The type in which a gradient meets the factors. Integers and floats of under 16 bits do not count."""
    wide = {src, weights}.intersection(WIDE_DTYPES) or {grad}.intersection(WIDE_DTYPES) or {torch.bfloat16}
    return functools.reduce(torch.promote_types, wide)


def transposed(weights: Stored[Tensor], ndim: int) -> Stored[Tensor]:
    """As the gradient of src meets them: with no scheme, since gradients are not quantized on the fly."""
    tables = {name: _in_rank(table, ndim).mT for name, table in weights.tables().items()}
    if not weights.form:
        return with_tables(weights.data.mT, tables)
    return with_tables(weights.data, tables, _transposed_form(weights.form))


class _Side(NamedTuple):
    """src or the weights, with the block that the call gives for its tables."""

    stored: Stored[Tensor]
    given_block: Sequence[int] | None = None

    @property
    def block(self) -> Sequence[int] | None:
        return self.given_block or (Form.parse(self.stored.form).block if self.stored.form else None)

    def values(self, dtype: torch.dtype) -> Tensor:
        if self.stored.has_further_tables:
            return reorder(packed.from_stored(self.stored), out_dtype=dtype)
        centred = self.centred()
        if (scales := self.scales(centred.shape)) is not None:
            return binary(centred, scales, "mul", out_dtype=dtype)
        return centred if centred.dtype is dtype else centred.to(dtype)

    def centred(self) -> Tensor:
        """The codes less their zero points."""
        codes = unpacked(bare(self.stored)) if self.stored.form else self.stored.data
        if (zero_points := self.stored.zero_points) is None:
            return codes
        zero_points = spread(_in_rank(zero_points, codes.ndim), codes.shape, self.block)
        return binary(codes, zero_points, "sub", out_dtype=torch.float32)

    def scales(self, shape: Sequence[int]) -> Tensor | None:
        """In a shape that broadcasts to the data's, which is `shape`."""
        if (scales := self.stored.scales) is None:
            return None
        if scales.dtype in (torch.uint8, E8M0.dtype):
            scales = reorder(scales.new_ones((), dtype=torch.float32).expand(scales.shape), src_scales=scales)
        return spread(_in_rank(scales, len(shape)), shape, self.block)

    def sum_to_scales(self, terms: Tensor) -> Tensor:
        scales = self.stored.scales
        assert scales is not None
        return sum_over_blocks(terms, _in_rank(scales, terms.ndim), self.block).reshape(scales.shape)


@functools.lru_cache(maxsize=1024)
def _transposed_form(form: str) -> str:
    return str(dataclasses.replace(Form.parse(form).mT, scheme=None))


def _in_rank(table: Tensor, ndim: int) -> Tensor:
    """A table is 0-D, lacks only K, or has every dimension."""
    if table.ndim == 0:
        return table.reshape([1] * ndim)
    return table if table.ndim == ndim else table.unsqueeze(1)
