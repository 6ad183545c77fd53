"""matmul: the public function, its operator and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..backends import ordered
from ..core.chain import NO_CHAIN, PostOp, encode, operand_name
from ..core.dispatch import Plan, Primitive
from ..core.spec import Spec, spec_of
from ..formats.stored import Stored
from ..layout import packed
from ..layout.frozen import refuse_gradient
from ..problems.grouped_gemm import GroupedGemm, GroupedGemmCall
from ..problems.matmul import MatmulCall, as_rows, describe_matmul
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.signature import Signature
from .gradients.chain import chain_gradients, working_dtype
from .gradients.grouped_gemm import gradient_dtype, transposed
from .grouped_gemm import GROUPED_GEMM
from .product import ProductOperator, result_dtype
from .reduction import sum_to

Call = MatmulCall[Tensor]


def matmul(
    src: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    post_ops: Sequence[PostOp] = (),
    out_dtype: torch.dtype | str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`post_ops(src @ weights + bias)`, summed in f32 and rounded once.

    src is [..., K], and weights [K, N] in any strides or `Packed`. Pass an `nn.Linear`'s as `weight.mT`.
    """
    dtype = None if out_dtype is None else result_dtype("matmul", out_dtype, out)
    call = MatmulCall(src, packed.stored(weights), bias, encode(post_ops), dtype)
    result: Tensor = MATMUL(call, out)
    return refuse_gradient(result, weights) if call.weights.form and out is None else result


class _Gradients(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        """A bare product keeps each side only for the other's gradient."""
        tensors = {field.name for field in _Matmul.signature.fields}
        if call.chain.post_ops:
            return tensors
        return tensors - {
            "bias",
            *(kept for kept, other in (("src", "weights"), ("weights", "src")) if other not in needs),
        }

    def backward(self, saved: Saved[Call], grad: Tensor) -> Mapping[str, Tensor | None]:
        call, needs, dtypes = saved.call, saved.needs, saved.dtypes
        work = gradient_dtype(dtypes["src"], dtypes["weights"], grad.dtype)
        found: dict[str, Tensor | None] = {}
        if call.chain.post_ops:
            exact = working_dtype(grad, call.src, call.weights.data, *(call.chain.post_operands or ()))
            unchained = functools.partial(MATMUL, call._replace(chain=NO_CHAIN, out_dtype=exact))
            grad, found = chain_gradients(grad, unchained, call.chain, needs, dtype=work)
        grad = grad.to(work).contiguous()
        if "src" in needs:
            found["src"] = MATMUL(MatmulCall(grad, transposed(call.weights, 2), out_dtype=dtypes["src"]))
        if "weights" in needs:
            found["weights"] = _weight_gradient(call.src.to(work), grad, saved.specs["weights"])
        if "bias" in needs:
            found["bias"] = sum_to(grad, saved.specs["bias"].shape, dtypes["bias"])
        return found


def _weight_gradient(src: Tensor, grad: Tensor, weights: Spec) -> Tensor:
    """It lies in memory as the weights do. The kernels that sum along rows are those for offsets that cut K."""
    src, grad = (each.unsqueeze(0).flatten(0, -2) for each in (src, grad))
    end = torch.full((1,), src.shape[0], dtype=torch.int32, device=src.device)
    is_k_fastest = weights.strides[0] < weights.strides[1]
    left, right = (grad, src) if is_k_fastest else (src, grad)
    product: Tensor = GROUPED_GEMM(GroupedGemmCall(Stored(left.mT), Stored(right), end, out_dtype=weights.type.storage))
    return product[0].mT if is_k_fastest else product[0]


class _Matmul(ProductOperator[Call, GroupedGemm]):
    name = "matmul"
    out_name = "_matmul_out"
    signature = Signature(MatmulCall)
    primitive = Primitive("matmul", describe_matmul, ordered.GROUPED_GEMM)
    lowered = ("src", "weights", "bias")
    gradients = _Gradients()

    def bind_plan(self, plan: Plan[GroupedGemm], call: Call) -> Runner[Call]:
        dst = _result(call, plan.problem)
        multiply, allocate = plan.run, dst.allocator()
        copies_src = as_rows(spec_of(call.src)) is None
        copies = [
            as_rows(spec_of(operand).broadcast_to(dst.shape, "")) is None for operand in call.chain.post_operands or ()
        ]

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            grouped = GroupedGemmCall(Stored(call.src), call.weights, None, call.bias, None, None, call.chain)
            multiply(result := allocate() if out is None else out, grouped)
            return result

        def run_on_copies(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            given = zip(call.chain.post_operands or (), copies, strict=True)
            operands = [operand.expand(dst.shape).contiguous() if copy else operand for operand, copy in given]
            src = call.src.contiguous() if copies_src else call.src
            return run(call._replace(src=src, chain=call.chain._replace(post_operands=operands)), tensors, out)

        return run_on_copies if copies_src or any(copies) else run

    def fake(self, call: Call, out: Tensor | None) -> Tensor | None:
        problem = self.primitive.describe(call, out)
        return _result(call, problem).empty() if out is None else None

    def may_overwrite(self, call: Call, out: Tensor) -> Collection[str]:
        return [operand_name(i) for i in range(len(call.chain.post_operands or ()))]


def _result(call: Call, problem: GroupedGemm) -> Spec:
    return Spec.dense((*call.src.shape[:-1], problem.sizes.n), problem.dst.type, problem.device)


MATMUL: _Matmul = register(_Matmul())
