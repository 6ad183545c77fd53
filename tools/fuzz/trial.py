"""One case: make the call, cold and warm, and compare all that it could have touched with the reference's."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

import dnnl_torch as dt
from dnnl_torch.core.chain import PostOp
from dnnl_torch.core.types import F4, data_type

from .calls import OPERATORS, Call
from .draw import Draw

DECLINED = "declined"


class Trial(NamedTuple):
    operator: str
    seed: int
    device: torch.device
    family: str = ""  # Or whichever dispatch chooses.
    elements: int = 200_000  # The size of the larger tensors.

    def draw(self, device: torch.device | None = None) -> tuple[Call, Draw]:
        draw = Draw(f"{self.operator} {self.seed}", device or self.device, self.elements)
        return OPERATORS[self.operator](draw), draw

    def run(self) -> str:
        """The implementation that took the call, or DECLINED. A wrong result raises AssertionError."""
        cold, warm = self.draw(), self.draw()
        try:
            with dt.using(self.family) if self.family else contextlib.nullcontext():
                impl = dt.explain(cold[0].run).impl
                actual = {impl: _results(*cold), f"{impl}, warm,": _results(*warm)}
        except dt.Unimplemented:
            if not self.family:
                raise
            return DECLINED
        dt.synchronize()
        with dt.using("ref"):
            expected = _results(*self.draw(torch.device("cpu")))
        for label, results in actual.items():
            for name, tensor in results.items():
                _compare(tensor.detach().cpu(), expected[name].detach(), cold[0], f"{name} of {label}")
        return impl

    def __str__(self) -> str:
        run = self.draw(torch.device("cpu"))[0].run
        arguments = [*map(_text, run.args), *(f"{name}={_text(value)}" for name, value in run.keywords.items())]
        return f"{self.operator}({', '.join(arguments)})"


def _text(value: object) -> str:
    if isinstance(value, dt.Packed):
        return f"<{value.data_type} {list(value.shape)} {value.tag} {value.compensation or ''}>"
    if isinstance(value, Tensor):
        return f"<{data_type(value.dtype)} {list(value.shape)} by {value.stride()} at {value.storage_offset()}>"
    if isinstance(value, PostOp):
        return f"{value.word}{value.params}{_text(list(value.operands))}"
    return f"[{', '.join(map(_text, value))}]" if isinstance(value, list | tuple) else repr(value)


def _results(call: Call, draw: Draw) -> dict[str, Tensor]:
    returned = call.run()
    result, *others = outputs = returned if isinstance(returned, tuple) else (returned,)
    results, memory = (
        {"the result": result} | {f"result {i}": other for i, other in enumerate(others, 2)},
        list(draw.memory),
    )
    if isinstance(result, dt.Packed):
        # Numbers where there are several NaNs, and otherwise bytes.
        type = data_type(result.data_type)
        dtype = type.storage if type.is_float and type.triton else torch.uint8
        results["the result"], memory[-1] = result.buffer.view(dtype), torch.cat((memory[-1][:16], memory[-1][-16:]))
        if type is F4 and call.run.keywords.get("post_ops"):  # A chain's zero may have either sign.
            codes = torch.stack((result.buffer & 15, result.buffer >> 4))
            results["the result"] = codes.where(codes != 8, 0)
    if call.leaves:
        draw.tame = True
        gradients = torch.autograd.grad(outputs, call.leaves, [draw.tensor(each.shape, each.dtype) for each in outputs])
        results |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
    return results | {f"allocation {i}": tensor for i, tensor in enumerate(memory)}


def _compare(actual: Tensor, expected: Tensor, call: Call, name: str) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"{name} is {_text(actual)}; expected {_text(expected)}")
    is_float = actual.dtype.is_floating_point
    if actual.itemsize == 1 and is_float:
        same = actual.view(torch.uint8) == expected.view(torch.uint8)
    else:
        same = actual == expected
    if same.all():
        return
    got, true = actual.double(), expected.double()
    same |= (got.isnan() & true.isnan()) | (is_float & (got == true))
    if call.slack:
        same |= _is_near(got, true, actual.dtype, call)
    if not same.all():
        wrong = (~same).nonzero()
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {len(wrong)} of {same.numel()}: {got[at].item()} at {at}; expected {true[at].item()}"
        )


def _is_near(got: Tensor, true: Tensor, dtype: torch.dtype, call: Call) -> Tensor:
    rounding = torch.ones(())
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        got, true = got.clamp(limits.min, limits.max), true.clamp(limits.min, limits.max)
        rounding = true.abs().clamp(min=limits.tiny) * limits.eps
    size = true.abs().nan_to_num(0).max() if call.sums else true.abs().clamp(min=1)
    few = call.sums and true.numel() < 8  # Even the largest may have cancelled.
    return (got - true).abs() <= rounding + call.slack * size * (8 if few else 1)
