"""Real models' expert layers, and the routing that the suites feed them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str = "swiglu"
    bias: bool = False

    def projection(self, which: str) -> tuple[int, int]:
        """K and N of the "up" or the "down" product."""
        return {"up": (self.hidden, 2 * self.intermediate), "down": (self.intermediate, self.hidden)}[which]

    def shrunk(self, tiny: bool) -> Model:
        return self._replace(hidden=32, intermediate=32) if tiny else self


MODELS = {
    model.name: model
    for model in (
        Model("Qwen3-30B", 128, 8, 2048, 768),
        Model("OLMoE", 64, 8, 2048, 1024),
        Model("Mixtral", 8, 2, 4096, 14336),
        Model("Granite", 32, 8, 1024, 512),
        Model("DeepSeek-V3", 32, 8, 7168, 2048),  # One rank's share of 256 experts.
        Model("DeepSeek-V2-Lite", 64, 6, 2048, 1408),
        Model("Qwen3-235B", 128, 8, 4096, 1536),
        Model("Qwen3-Next", 512, 10, 2048, 512),
        Model("gpt-oss-20b", 32, 4, 2880, 2880, "swiglu_oai", bias=True),
    )
}

# (tokens, layer): rows for each expert when Granite 3.1 1B reads Moby-Dick. A typical layer and the most uneven one.
GRANITE_HISTOGRAMS = {
    (16, 15): (1, 6, 4, 4, 1, 0, 1, 1, 5, 8, 12, 3, 0, 3, 0, 5,
               2, 8, 10, 9, 3, 2, 2, 5, 1, 8, 3, 1, 9, 4, 1, 6),
    (16, 2): (3, 8, 1, 0, 4, 7, 0, 4, 0, 1, 5, 3, 3, 0, 0, 4,
              3, 2, 7, 0, 3, 0, 5, 0, 16, 6, 16, 4, 13, 0, 6, 4),
    (512, 15): (218, 75, 178, 111, 63, 180, 102, 41, 104, 104, 297, 136, 195, 94, 157, 95,
                45, 155, 173, 22, 177, 132, 65, 91, 132, 210, 135, 124, 163, 108, 121, 93),
    (512, 2): (62, 317, 38, 10, 77, 260, 36, 60, 72, 25, 27, 77, 54, 19, 23, 74,
               22, 60, 215, 51, 63, 44, 191, 160, 512, 84, 512, 162, 354, 51, 246, 138),
    (4096, 15): (2362, 233, 1468, 935, 104, 1635, 861, 132, 866, 1089, 2809, 1213, 2078, 911, 1175, 468,
                 391, 901, 1294, 129, 569, 1141, 524, 770, 1401, 1664, 874, 1129, 1275, 837, 595, 935),
    (4096, 2): (482, 2645, 323, 116, 665, 2199, 244, 394, 639, 133, 212, 623, 323, 150, 201, 598,
                143, 564, 1758, 442, 562, 266, 1586, 1302, 4095, 571, 4096, 1282, 2827, 348, 1926, 1053),
}  # fmt: skip


def routing(model: Model, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Expert ids and f32 weights, [tokens, top_k]. Some experts are favoured, as in a trained model."""
    generator = torch.Generator(device).manual_seed(0)
    favour = 0.5 * torch.randn(model.experts, device=device, generator=generator)
    gumbel = -torch.empty(tokens, model.experts, device=device).exponential_(generator=generator).log()
    scores, ids = (favour + gumbel).topk(model.top_k)
    return ids, scores.softmax(-1)


def routing_like(histogram: tuple[int, ...], top_k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Routing that gives each expert its count of rows, with no expert twice for a token."""
    ids = torch.repeat_interleave(torch.tensor(histogram, device=device)).view(top_k, -1).T
    return ids[torch.randperm(len(ids), device=device)].contiguous(), torch.rand(ids.shape, device=device).softmax(-1)


def offsets(ids: Tensor, experts: int) -> Tensor:
    return ids.flatten().bincount(minlength=experts).cumsum(0, dtype=torch.int32)


@functools.lru_cache(maxsize=2)
def weights(experts: int, k: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[experts, k, n], stored [experts, n, k] as checkpoints are. Consecutive cases share them, so never write."""
    generator = torch.Generator(device).manual_seed(k + 2 * n)  # With the inputs' seed, rows of the two would be equal.
    return torch.empty(experts, n, k, dtype=dtype, device=device).normal_(std=k**-0.5, generator=generator).mT
