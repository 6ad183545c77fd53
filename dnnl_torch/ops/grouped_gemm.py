"""grouped_gemm: the public function and its operator."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..backends import ordered
from ..core.chain import PostOp, encode, operand_name
from ..core.dispatch import Plan, Primitive
from ..core.errors import InvalidArguments
from ..formats.stored import Stored
from ..layout import packed
from ..layout.frozen import refuse_gradient
from ..layout.packed import Packed
from ..problems.grouped_gemm import GroupedGemm, GroupedGemmCall, describe_grouped_gemm
from ..runtime.autograd import Runner
from ..runtime.library import register
from ..runtime.signature import Signature
from .gradients.grouped_gemm import GroupedGemmGradients
from .product import ProductOperator, result_dtype

Call = GroupedGemmCall[Tensor]

_RELEASED_ORDER = [
    "src",
    "weights",
    "offsets",
    "bias",
    "src_scales",
    "weight_scales",
    "src_zero_points",
    "weight_zero_points",
    "src_block",
    "weight_block",
    "post_ops",
    "post_operands",
    "post_params",
    "out_dtype",
    "src_form",
    "weight_form",
]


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
    """Multiply each group of src's rows by its own matrix, add its bias, and finish with `post_ops`.

    src is [M, K], weights [G, K, N] in any strides or `Packed`, and offsets [G] the groups' running ends. Rows from
    the last offset on come out zero. With weights [K, N] the offsets cut K instead, and the result is [G, M, N].
    """
    x = _factor("src", src, src_scales, src_zero_points, src_block)
    w = _factor("weight", weights, weight_scales, weight_zero_points, weight_block)
    dtype = None if out_dtype is None else result_dtype("grouped_gemm", out_dtype, out)
    call = GroupedGemmCall(x, w, offsets, bias, src_block, weight_block, encode(post_ops), dtype)
    result: Tensor = GROUPED_GEMM(call, out)
    return refuse_gradient(result, src, weights) if out is None and (x.form or w.form) else result


def _factor(
    prefix: str, data: Tensor, scales: Tensor | None, zero_points: Tensor | None, block: object
) -> Stored[Tensor]:
    if type(data) is not Packed:
        return Stored(data, scales, zero_points)
    if scales is None and zero_points is None and block is None:
        return packed.stored(data)
    if packed.is_scaled(data):
        raise InvalidArguments(
            f"grouped_gemm: {prefix}_scales, {prefix}_zero_points or {prefix}_block is given "
            "for a Packed that has its own"
        )
    return packed.unwrapped(Stored(data, scales, zero_points))


class _GroupedGemm(ProductOperator[Call, GroupedGemm]):
    name = "grouped_gemm"
    out_name = "_grouped_gemm_out"
    signature = Signature(GroupedGemmCall, order=_RELEASED_ORDER, prefixes={"weights": "weight"})
    primitive = Primitive("grouped_gemm", describe_grouped_gemm, ordered.GROUPED_GEMM)
    public_tables = ("scales", "zero_points")
    lowered = ("src", "weights", "bias")
    gradients = GroupedGemmGradients(lambda call: GROUPED_GEMM(call))

    def bind_plan(self, plan: Plan[GroupedGemm], call: Call) -> Runner[Call]:
        multiply, allocate = plan.run, plan.problem.dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            multiply(dst := allocate() if out is None else out, call)
            return dst

        return run

    def may_overwrite(self, call: Call, out: Tensor) -> Collection[str]:
        """The chain's operands, but for those that have a row for each group."""
        chain = self.plan(call, out).problem.chain
        by_group = [step.per_group and i == 0 for step in chain for i in range(len(step.operands))]
        return [operand_name(i) for i, is_by_group in enumerate(by_group) if not is_by_group]


GROUPED_GEMM: _GroupedGemm = register(_GroupedGemm())
