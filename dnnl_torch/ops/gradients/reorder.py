"""The gradients of dst = chain(src_scales * (src - src_zero_points)) / dst_scales, composed of reorders."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

from torch import Tensor

from ...core.chain import NO_CHAIN
from ...layout.tags import Tag
from ...problems.reorder import TABLE_ARGUMENTS, ReorderCall
from ...runtime.autograd import Gradients, Saved
from .blocks import sum_over_blocks
from .chain import chain_gradients, working_dtype

Call = ReorderCall[Tensor]


class ReorderGradients(Gradients[Call]):
    """They are reorders themselves, so the operator hands in `reorder`, which calls it."""

    def __init__(self, reorder: Callable[[Call], Tensor]) -> None:
        self._reorder = reorder

    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        reads_src = call.chain.post_ops or "src_scales" in needs or "dst_scales" in needs
        return "post_operands", *TABLE_ARGUMENTS, *(["src"] if reads_src else [])

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor | None]:
        call, needs, like = saved.call, saved.needs, saved.specs["src"]
        src, src_scales, dst_scales = call.src, call.src_scales, call.dst_scales
        work = working_dtype(grad, src, src_scales, dst_scales, *(call.chain.post_operands or ()))

        def reorder(part: Call) -> Tensor:
            has_tables = any(getattr(part, name) is not None for name in TABLE_ARGUMENTS)
            block = call.block if has_tables else None
            return self._reorder(part._replace(block=block, out_dtype=part.out_dtype or work))

        as_src = functools.partial(
            ReorderCall, tag=str(Tag(like.order)), src_scales=src_scales, out_dtype=like.type.dtype
        )
        if src is None:
            return {"src": reorder(as_src(grad, dst_scales=dst_scales)) if "src" in needs else None}

        forward = call._replace(tag=None, dst_zero_points=None, out_dtype=None)
        before_chain = forward._replace(dst_scales=None, chain=NO_CHAIN)
        scaled_grad = reorder(ReorderCall(grad, dst_scales=dst_scales))
        grad, found = chain_gradients(scaled_grad, lambda: reorder(before_chain), call.chain, needs)
        if dst_scales is not None and "dst_scales" in needs:
            found["dst_scales"] = -sum_over_blocks(scaled_grad * reorder(forward), dst_scales, call.block)
        if src_scales is not None and "src_scales" in needs:
            centred = reorder(before_chain._replace(src_scales=None))
            found["src_scales"] = sum_over_blocks(grad * centred, src_scales, call.block)
        if "src" in needs:
            found["src"] = reorder(as_src(grad))
        return found
