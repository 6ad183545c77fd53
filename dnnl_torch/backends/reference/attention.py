"""The rotary embedding, and attention over a cache or a prompt, in PyTorch's own operators."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...problems.attend import Attend, AttendCall, bad_position
from ...problems.attend_prompt import AttendPrompt, AttendPromptCall
from ...problems.rotate import Rotate, RotateCall, Rotation


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, transposed: bool = False) -> Tensor:
    pairs, second = rotation.pairs, rotation.second
    x_i, x_j, rest = _wide(x).tensor_split((pairs, 2 * pairs), -1)
    (cos_i, cos_j), (sin_i, sin_j) = ((table[..., :pairs], table[..., second:]) for table in (cos, sin))
    if transposed:
        sin_i, sin_j = -sin_j, -sin_i
    return torch.cat((x_i * cos_i - x_j * sin_i, x_j * cos_j + x_i * sin_j, rest), -1)


def rotate(p: Rotate, q_dst: Tensor, k_dst: Tensor, call: RotateCall[Tensor]) -> None:
    for dst, src in (q_dst, call.q), (k_dst, call.k):
        dst.copy_(_rotated(src, call.cos[:, None], call.sin[:, None], p.rotation, p.transposed))


def _new_heads(p: Attend, call: AttendCall[Tensor], x: Tensor, norm: Tensor | None, rotates: bool) -> Tensor:
    """From [B, heads * D] to [B, heads, D], as attention takes them."""
    x = _wide(x)
    if norm is not None:
        x = x.unflatten(1, (-1, len(norm)))
        x = (x * (x.square().mean(-1, keepdim=True) + p.eps).rsqrt() * norm).flatten(1)
    if p.clip is not None:
        x = x.clamp(-p.clip, p.clip)
    x = x.unflatten(1, (-1, p.sizes.channels))
    return (_rotated(x, call.cos[:, None], call.sin[:, None], p.rotation) if rotates else x).to(call.qkv.dtype)


def attend(p: Attend, dst: Tensor, call: AttendCall[Tensor]) -> None:
    _, heads, key_heads, length, channels = p.sizes
    position = call.position.clamp(0, length - 1)
    if position.is_cpu:  # A GPU would have to stop for this, so there the whole cache is read and masked.
        if not 0 <= (slot := int(call.position)) < length:
            raise bad_position(slot, length)
        length = slot + 1
    q, k, v = call.qkv.split((heads * channels, key_heads * channels, key_heads * channels), 1)
    q = _new_heads(p, call, q, call.q_norm, rotates=True).unflatten(1, (key_heads, -1))
    call.keys.index_copy_(2, position, _new_heads(p, call, k, call.k_norm, rotates=True)[:, :, None])
    call.values.index_copy_(2, position, _new_heads(p, call, v, None, rotates=False)[:, :, None])

    age = position - torch.arange(length, device=p.device)
    hidden = ((age < 0) | (age >= p.window))[None, None, None]
    if call.mask is not None:
        hidden = hidden | ~call.mask[:, None, None, :length]
    scores = (_wide(q) @ _wide(call.keys[:, :, :length]).mT * p.scale).masked_fill(hidden, -math.inf)
    if call.sinks is not None:
        scores = torch.cat((scores, call.sinks.reshape(key_heads, -1, 1).expand_as(scores[..., :1]).to(scores)), -1)
    shares = scores.softmax(-1)[..., :length].masked_fill(hidden, 0)
    dst.copy_((shares @ _wide(call.values[:, :, :length]).masked_fill(hidden.mT, 0)).flatten(1))


def attend_prompt(p: AttendPrompt, dst: Tensor, call: AttendPromptCall[Tensor]) -> None:
    sequences, heads, key_heads, tokens, length, _, _ = p.sizes
    group, seen = heads // key_heads, torch.ones(tokens, length, dtype=torch.bool, device=p.device)
    seen = seen.tril(length - tokens) if p.causal else seen
    seen = (seen if call.mask is None else seen & call.mask).expand(sequences, tokens, length)[:, None, None]
    q, keys, values = _wide(call.q).unflatten(1, (key_heads, group)), _wide(call.keys), _wide(call.values)[:, :, None]
    scores = (q @ keys[:, :, None].mT * p.scale).masked_fill(~seen, -math.inf)
    if call.sinks is not None:
        sinks = call.sinks.to(scores).reshape(key_heads, group, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat((scores, sinks), -1)
    shares = scores.softmax(-1)[..., :length].masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    # Zero times a value that is not finite is NaN, so those are added apart, and only for the tokens that see them.
    mixed = shares @ values.nan_to_num(0, 0, 0)
    for special in math.inf, -math.inf, math.nan:
        holders = values.isnan() if math.isnan(special) else values == special
        mixed = torch.where(seen.to(mixed) @ holders.to(mixed) > 0, mixed + special, mixed)
    dst.copy_(mixed.flatten(1, 2).transpose(1, 2))


ROTATE = (Implementation[Rotate]("ref:any", lambda p: (), lambda p: Program(functools.partial(rotate, p))),)
ATTEND = (Implementation[Attend]("ref:any", lambda p: (), lambda p: Program(functools.partial(attend, p))),)
ATTEND_PROMPT = (
    Implementation[AttendPrompt]("ref:any", lambda p: (), lambda p: Program(functools.partial(attend_prompt, p))),
)
