"""Attention of one new token for each sequence, over a cache that it extends. It is private, and has no gradient."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends import ordered
from ..core.dispatch import Plan, Primitive
from ..core.errors import InvalidArguments
from ..problems.attend import Attend, AttendCall, describe_attend
from ..runtime.autograd import Runner
from ..runtime.library import register
from ..runtime.operator import PrimitiveOperator
from ..runtime.overlap import check_overlap
from ..runtime.signature import Signature

Call = AttendCall[Tensor]


def attend(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    heads: int,
    scale: float,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    half_tables: bool = False,
    clip: float | None = None,
) -> Tensor:
    """Write the new keys and values to the cache, and give each head's mix of the values, as [B, heads * D].

    qkv             [B, (heads + 2 * KV) * D], the three projections side by side
    keys, values    [B, KV, capacity, D]. A slot that is out of sight may hold anything, NaN included
    position        int64 [1], the new token's slot. One outside the cache is refused on a CPU, and clamped on a GPU
    cos, sin        [B or 1, R], which `half_tables` halves, as for `rotate`
    q_norm, k_norm  weights of RMS norms before the rotation: [D] for each head, or as wide as the whole projection
    clip            bounds the size of queries, keys and values, between the norms and the rotation
    window          only so many slots are in sight, the new one being the last
    sinks           [heads], the logit of one more slot whose value is zero
    mask            bool [B, capacity], false for slots out of sight. A sequence that sees no slot gives zeros
    """
    operands = qkv, keys, values, position, cos, sin
    result: Tensor = _ATTEND(
        AttendCall(*operands, heads, scale, q_norm, k_norm, eps, window, sinks, mask, half_tables, clip)
    )
    return result


class _Attend(PrimitiveOperator[Call, Attend]):
    name = "_attend"
    signature = Signature(AttendCall)
    primitive = Primitive("attend", describe_attend, ordered.ATTEND)

    def bind(self, plan: Plan[Attend], call: Call) -> Runner[Call]:
        check_overlap(self.kind, call.keys, {"values": call.values}, (), "keys")
        check_overlap(self.kind, call.values, {}, (), "values")
        mix, new_dst, has_sequences = plan.run, plan.problem.dst.allocator(), plan.problem.sizes.sequences > 0

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            if call.keys.data_ptr() == call.values.data_ptr() and has_sequences:
                raise InvalidArguments("attend: keys overlaps values; expected it to be apart from it")
            mix(dst := new_dst(), call)
            increment_version((call.keys, call.values))
            return dst

        return run


_ATTEND = register(_Attend())
