"""The rotary embedding of queries and keys, and its gradients. It is private."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..backends import ordered
from ..core.dispatch import Plan, Primitive
from ..problems.rotate import Rotate, RotateCall, describe_rotate
from ..runtime.autograd import Gradients, Runner, Saved
from ..runtime.library import register
from ..runtime.operator import PrimitiveOperator
from ..runtime.signature import Signature

Call = RotateCall[Tensor]


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, half_tables: bool = False) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` on the first R channels of q [B, H, T, D] and of k [B, KV, T, D].

    cos and sin are [B or 1, T, R], or half as wide with `half_tables`, where both channels of a pair share an entry.
    Each result has the type that the formula promotes to. Its channels are dense, and its other dimensions lie in the
    same order as its input's.
    """
    results: tuple[Tensor, Tensor] = _ROTATE(RotateCall(q, k, cos, sin, half_tables))
    return results


class _Gradients(Gradients[Call]):
    def keeps(self, call: Call, needs: Collection[str]) -> Collection[str]:
        return ("cos", "sin", "q", "k") if "cos" in needs or "sin" in needs else ("cos", "sin")

    def backward(self, saved: Saved[Call], grads: tuple[Tensor | None, Tensor | None]) -> Mapping[str, Tensor]:
        call, used = saved.call, {name: grad for name, grad in zip("qk", grads, strict=True) if grad is not None}
        if not used:
            return {}
        no_heads = next(iter(used.values()))[:, :0]  # Stands in for an unused result's.
        back = call._replace(q=used.get("q", no_heads), k=used.get("k", no_heads), transposed=not call.transposed)
        found = {name: grad for name, grad in zip("qk", _ROTATE(back), strict=True) if name in used}
        if "cos" in saved.needs or "sin" in saved.needs:
            shares = [_table_gradients(call, getattr(call, name), grad) for name, grad in used.items()]
            found["cos"], found["sin"] = torch.stack(shares).sum(0)
        return found


def _table_gradients(call: Call, x: Tensor, grad: Tensor) -> Tensor:
    """What x adds to those of cos and sin, stacked. Few models train their tables, so this has no kernel."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    if call.transposed:
        x, grad = grad, x
    channels = call.cos.shape[-1] * (2 if call.half_tables else 1)
    (x_i, x_j), (grad_i, grad_j) = (tensor[..., :channels].to(wide).chunk(2, -1) for tensor in (x, grad))
    of_i, of_j = torch.stack((grad_i * x_i, -grad_i * x_j)), torch.stack((grad_j * x_j, grad_j * x_i))
    both = of_i + of_j if call.half_tables else torch.cat((of_i, of_j), -1)
    return both.sum(2).sum_to_size(2, *call.cos.shape)


class _Rotate(PrimitiveOperator[Call, Rotate]):
    name = "_rotate"
    signature = Signature(RotateCall)
    primitive = Primitive("rotate", describe_rotate, ordered.ROTATE)
    results = ("rotated_q", "rotated_k")
    gradients = _Gradients()

    def bind(self, plan: Plan[Rotate], call: Call) -> Runner[Call]:
        turn, new_q, new_k = plan.run, plan.problem.q_dst.allocator(), plan.problem.k_dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> tuple[Tensor, Tensor]:
            turn(q := new_q(), k := new_k(), call)
            return q, k

        return run

    def empty_results(self, problem: Rotate) -> tuple[Tensor, Tensor]:
        return problem.q_dst.empty(), problem.k_dst.empty()


_ROTATE = register(_Rotate())
