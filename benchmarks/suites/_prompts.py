"""A prompt's attention, as we run it and as transformers asks PyTorch for it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dnnl_torch.ops.attend_prompt import attend_prompt

from ..case import Contest


class Prompt(NamedTuple):
    heads: int
    key_heads: int
    channels: int
    tokens: int
    cached: int = 0
    window: int | None = None

    def sight(self) -> Tensor:
        seen = torch.ones(self.tokens, self.cached + self.tokens, dtype=torch.bool).tril(self.cached)
        return seen.triu(self.cached + 1 - self.window) if self.window else seen

    def multiply_adds(self) -> int:
        """With the keys and values in sight."""
        return 2 * self.heads * self.channels * int(self.sight().sum())


def contest(prompt: Prompt, dtype: torch.dtype) -> Contest:
    """A cached prefix or a window needs a mask, and with one transformers repeats the keys and values for each head."""
    heads, key_heads, channels, tokens, cached, window = prompt
    q = torch.randn(1, tokens, heads, channels).to(dtype).transpose(1, 2)
    keys, values = torch.randn(2, 1, key_heads, cached + tokens, channels).to(dtype)
    mask = prompt.sight() if cached or window else None

    def pytorch() -> Tensor:
        if mask is None:
            mixed = scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)
        else:
            repeated = (x[:, :, None].expand(-1, -1, heads // key_heads, -1, -1).flatten(1, 2) for x in (keys, values))
            mixed = scaled_dot_product_attention(q, *repeated, attn_mask=mask)
        return mixed.transpose(1, 2).contiguous()

    def ours() -> Tensor:
        return attend_prompt(q, keys, values, scale=channels**-0.5, causal=mask is None, mask=mask)

    return Contest({"ours": ours, "PyTorch": pytorch}, flops=2 * prompt.multiply_adds(), repeats=2)
