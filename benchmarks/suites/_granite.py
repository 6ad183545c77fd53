"""Granite 3.1 1B in bf16, or a tiny model like it, and a text to feed it."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[2] / "examples" / "data" / "moby_dick.txt"


def model(tiny: bool) -> nn.Module:
    if not tiny:
        return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    torch.manual_seed(0)
    config = GraniteMoeConfig(
        vocab_size=256, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens(count: int, tiny: bool) -> Tensor:
    """The text's first tokens, as [1, count]."""
    text = TEXT.read_text("utf-8")[: 8 * count]
    return torch.tensor([list(text.encode()) if tiny else AutoTokenizer.from_pretrained(NAME).encode(text)])[:, :count]
