"""Attention of many tokens for each sequence. It is private, has no gradient, and has kernels only for CPUs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..backends import ordered
from ..core.dispatch import Plan, Primitive
from ..problems.attend_prompt import AttendPrompt, AttendPromptCall, describe_attend_prompt
from ..runtime.autograd import Runner
from ..runtime.library import register
from ..runtime.operator import PrimitiveOperator
from ..runtime.signature import Signature

Call = AttendPromptCall[Tensor]


def attend_prompt(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float,
    causal: bool = False,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Give each token's and head's mix of the values, as [B, T, H, E]. A token that sees no key gives zeros.

    q             [B, H, T, D]
    keys, values  [B, KV, S, D] and [B, KV, S, E]. Those out of a token's sight may hold anything, NaN included
    causal        the tokens' own keys are the last T, and none sees a later one's
    mask          bool, broadcast to [B, T, S], false for keys out of sight. It is how padding and windows are given
    sinks         [H], the logit of one more key whose value is zero
    """
    result: Tensor = _ATTEND_PROMPT(AttendPromptCall(q, keys, values, scale, causal, mask, sinks))
    return result


class _AttendPrompt(PrimitiveOperator[Call, AttendPrompt]):
    name = "_attend_prompt"
    signature = Signature(AttendPromptCall)
    primitive = Primitive("attend_prompt", describe_attend_prompt, ordered.ATTEND_PROMPT)

    def bind(self, plan: Plan[AttendPrompt], call: Call) -> Runner[Call]:
        mix, new_dst = plan.run, plan.problem.dst.allocator()

        def run(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> Tensor:
            mix(dst := new_dst(), call)
            return dst

        return run


_ATTEND_PROMPT = register(_AttendPrompt())
