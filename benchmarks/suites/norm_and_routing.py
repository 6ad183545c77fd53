"""rms_norm and route in bf16, for one token and for a prompt, beside eager PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt

from ..case import Case, Contest

DEVICES = ("cpu", "cuda")
EPS = 1e-6

Maker = Callable[..., Tensor]


def _eager(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _as_transformers(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


NORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dnnl": dt.rms_norm,
    "torch": _eager,
    "transformers": _as_transformers,
}


def _norm(x: Tensor, weight: Tensor) -> Contest:
    return Contest({name: partial(norm, x, weight) for name, norm in NORMS.items()}, bytes=2 * x.nbytes)


def plain(width: int, tokens: int, new: Maker) -> Contest:
    return _norm(new(tokens, width), new(width))


def heads(tokens: int, new: Maker) -> Contest:
    """Qwen3's norm of q, where q, k and v come from one projection."""
    return _norm(new(1, tokens, 40, 128)[:, :, :32], new(128))


def with_residual(width: int, tokens: int, new: Maker) -> Contest:
    x, residual, weight = new(tokens, width), new(tokens, width), new(width)

    def in_two_steps(name: str) -> tuple[Tensor, Tensor]:
        return NORMS[name](total := x + residual, weight), total

    others = {name: partial(in_two_steps, name) for name in ("torch", "transformers")}
    return Contest({"dnnl": lambda: dt.rms_norm(x, weight, residual=residual), **others}, bytes=4 * x.nbytes)


def trained(width: int, tokens: int, new: Maker) -> Contest:
    x, weight, grad = new(tokens, width), new(width), new(tokens, width)

    def step(name: str) -> tuple[Tensor, ...]:
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(NORMS[name](*leaves), leaves, grad)

    return Contest({name: partial(step, name) for name in NORMS}, bytes=5 * x.nbytes)


def softmax_router(experts: int, top_k: int, tokens: int, new: Maker) -> Contest:
    """Only weights are compared, since PyTorch breaks ties in no fixed way."""
    logits = new(tokens, experts)

    def eager() -> Tensor:
        weights = logits.softmax(-1, dtype=torch.float32).topk(top_k).values
        return weights / weights.sum(-1, keepdim=True)

    return Contest({"dnnl": lambda: dt.route(logits, top_k)[1], "torch": eager}, tolerance=1e-5)


def deepseek_router(tokens: int, new: Maker) -> Contest:
    """64 tokens repeat, since among thousands the last bit of a sigmoid would decide some choice."""
    logits = new(64, 256, dtype=torch.float32).repeat(-(-tokens // 64), 1)[:tokens]
    bias = new(256, dtype=torch.float32) / 10

    def ours() -> Tensor:
        return dt.route(logits, 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5)[1]

    def eager() -> Tensor:
        scores = logits.sigmoid()
        merits = (scores + bias).view(tokens, 8, 32)
        losers = merits.topk(2).values.sum(-1).topk(4, largest=False).indices
        ids = merits.scatter(1, losers[..., None].expand(-1, -1, 32), -torch.inf).flatten(1).topk(8).indices
        weights = scores.gather(1, ids)
        return 2.5 * weights / weights.sum(-1, keepdim=True)

    return Contest({"dnnl": ours, "torch": eager}, tolerance=1e-5)


CONTESTS: dict[str, dict[str, Callable[[int, Maker], Contest]]] = {
    "rms_norm": {
        **{f"{width} wide": partial(plain, width) for width in (1024, 2048, 7168)},
        **{f"{width} wide, residual": partial(with_residual, width) for width in (2048, 7168)},
        "32 heads of 128": heads,
        **{f"{width} wide, forward and backward": partial(trained, width) for width in (2048, 7168)},
    },
    "route": {
        **{f"{k} of {experts}": partial(softmax_router, experts, k) for experts, k in ((8, 2), (128, 8), (512, 10))},
        "DeepSeek-V3": deepseek_router,
    },
}


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    for operator, contests in CONTESTS.items():
        for label, tokens in {"one token": 1, "4096 tokens": 3 if tiny else 4096}.items():
            for name, build in contests.items():
                yield Case(name, partial(build, tokens, new), f"{operator}, {label}")
