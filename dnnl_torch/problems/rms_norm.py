"""rms_norm's calls and descriptors, forward and backward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import data_type
from .checks import finite_number, given, require_floats, require_shape, require_tensors


class RmsNormCall(NamedTuple, Generic[T]):
    src: T
    weight: T | None = None
    eps: float = 1e-6
    residual: T | None = None


class RmsNormBackwardCall(NamedTuple, Generic[T]):
    grad: T
    src: T  # What was normalized, which is the sum if there was a residual.
    weight: T | None
    eps: float
    grad_total: T | None  # The sum's own gradient, to be added to src's.
    needs_weight: bool


@dataclass(frozen=True)
class RmsNorm:
    """src and residual [..., N], weight [N]. dst is dense, in the type of src + residual.

    A plan runs as run(dst, total, src, weight, residual). `total` lies like dst and gets the sum, or is None when
    there is no residual.
    """

    src: Spec
    weight: Spec | None
    residual: Spec | None
    eps: float
    dst: Spec

    @property
    def width(self) -> int:
        return self.src.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return self.dst.numel

    def info(self) -> verbose.Info:
        tensors = verbose.tensors(src=self.src, weight=self.weight, residual=self.residual, dst=self.dst)
        return verbose.Info(tensors, verbose.dims(self.src), "", f"eps:{self.eps:g}", "forward_inference")


@dataclass(frozen=True)
class RmsNormBackward:
    """`forward` has no residual. src's gradient lies like its dst, and the weight's is dense.

    A plan runs as run(grad_src, grad_weight, grad, src, weight, grad_total), with None for what is absent.
    """

    forward: RmsNorm
    grad: Spec
    grad_total: Spec | None
    grad_weight: Spec | None

    @property
    def device(self) -> torch.device:
        return self.forward.device

    @property
    def work(self) -> int:
        return self.forward.work

    def info(self) -> verbose.Info:
        return self.forward.info()._replace(propagation="backward")


def describe_rms_norm(call: RmsNormCall[Spec], context: Context) -> RmsNorm:
    src, weight, residual = call.src, call.weight, call.residual
    tensors = {"src": src} | given(weight=weight, residual=residual)
    require_tensors(tensors)
    for name, spec in tensors.items():
        require_floats(spec, name)
    if not src.ndim:
        raise InvalidArguments("src has shape []; expected [..., N]")
    if weight:
        require_shape(weight, src.shape[-1:], "weight", "[N]")
    if residual:
        require_shape(residual, src.shape, "residual", "src's")
    if (eps := finite_number(call.eps, "eps")) < 0:
        raise InvalidArguments(f"eps is {call.eps!r}; expected 0 or more")
    summed = data_type(torch.promote_types(src.type.storage, (residual or src).type.storage))
    return RmsNorm(src, weight, residual, eps, Spec.dense(src.shape, summed, src.device))


def describe_add_rms_norm(call: RmsNormCall[Spec], context: Context) -> RmsNorm:
    require_tensors({"src": call.src, "residual": call.residual})
    return describe_rms_norm(call, context)


def describe_rms_norm_backward(call: RmsNormBackwardCall[Spec], context: Context) -> RmsNormBackward:
    p = describe_rms_norm(RmsNormCall(call.src, call.weight, call.eps), context)
    grads = {"grad": call.grad} | given(grad_total=call.grad_total)
    require_tensors({"src": p.src} | grads)
    for name, spec in grads.items():
        require_floats(spec, name)
        require_shape(spec, p.src.shape, name, "src's")
    if call.needs_weight and not p.weight:
        raise InvalidArguments("needs_weight is True, and there is no weight")
    grad_weight = Spec.dense(p.weight.shape, p.weight.type, p.device) if p.weight and call.needs_weight else None
    return RmsNormBackward(p, call.grad, call.grad_total, grad_weight)
