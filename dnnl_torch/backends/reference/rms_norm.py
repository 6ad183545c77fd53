"""RMS normalization and its gradients, in PyTorch's operators."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...core.dispatch import Implementation, Program
from ...problems.rms_norm import RmsNorm, RmsNormBackward


def _widened(x: Tensor) -> Tensor:
    """Dense too, so that a row is summed in the same order whatever its strides."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def forward(
    p: RmsNorm, dst: Tensor, total: Tensor | None, src: Tensor, weight: Tensor | None, residual: Tensor | None
) -> None:
    x = _widened(src if total is None or residual is None else total.copy_(src + residual))
    normalized = x * _inverse_rms(x, p.eps)
    dst.copy_(normalized if weight is None else normalized * weight)


def gradients(
    grad: Tensor, src: Tensor, weight: Tensor | None, eps: float, grad_total: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Those of src and of the weight, not yet rounded. Autograd can differentiate this again."""
    x, grad = _widened(src), _widened(grad)
    inverse = _inverse_rms(x, eps)
    normalized, weighted = x * inverse, grad if weight is None else grad * weight
    grad_src = inverse * (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True))
    grad_weight = (grad * normalized)[None].flatten(0, -2).sum(0)
    return grad_src if grad_total is None else grad_src + grad_total, grad_weight


def backward(
    p: RmsNormBackward,
    grad_src: Tensor,
    grad_weight: Tensor | None,
    grad: Tensor,
    src: Tensor,
    weight: Tensor | None,
    grad_total: Tensor | None,
) -> None:
    of_src, of_weight = gradients(grad, src, weight, p.forward.eps, grad_total)
    grad_src.copy_(of_src)
    if grad_weight is not None:
        grad_weight.copy_(of_weight)


FORWARD = (Implementation[RmsNorm]("ref:any", lambda p: (), lambda p: Program(functools.partial(forward, p))),)
BACKWARD = (
    Implementation[RmsNormBackward]("ref:any", lambda p: (), lambda p: Program(functools.partial(backward, p))),
)
