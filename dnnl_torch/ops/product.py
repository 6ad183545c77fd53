"""What the operators of matrix products share: their treatment of `Packed` arguments."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.dispatch import D, Plan
from ..core.errors import InvalidArguments
from ..core.records import leaves, map_leaves, replaced
from ..core.types import data_type
from ..formats.stored import Stored
from ..layout.form import Form
from ..layout.packed import Packed
from ..problems.factor import multiplied_as
from ..runtime.autograd import Runner
from ..runtime.operator import C, PrimitiveOperator, refuse_autograd
from .reorder import reorder, unpacked


class ProductOperator(PrimitiveOperator[C, D]):
    multiplies = True

    @abc.abstractmethod
    def bind_plan(self, plan: Plan[D], call: C) -> Runner[C]:
        """`bind`, for factors that the kernels can read as they lie."""

    def first_call(self, call: C, out: Tensor | None, key: Hashable) -> Any:
        """The factors are `Stored` by now. Any other `Packed`, such as a bias, is small enough to unpack each time."""
        if isinstance(out, Packed):  # The product is made at full precision, and reorder stores it.
            refuse_autograd(self.kind, out, leaves(call, Tensor))
            exact = {"f64": torch.float64, "s32": torch.int32}.get(out.data_type) if out.scales is None else None
            return reorder(self(replaced(call, out_dtype=exact or torch.float32)), out=out)
        if leaves(call, Packed):
            call, key = map_leaves(call, Packed, unpacked), None
        return super().first_call(call, out, key)

    def bind(self, plan: Plan[D], call: C) -> Runner[C]:
        runner = self.bind_plan(plan, call)

        def run_on_plain_copies(call: C, tensors: Sequence[Tensor], out: Tensor | None) -> object:
            return runner(map_leaves(call, Stored, _unblocked), tensors, out)

        return run_on_plain_copies if any(map(_is_blocked, leaves(call, Stored))) else runner


def result_dtype(kind: str, out_dtype: torch.dtype | str, out: Tensor | None) -> torch.dtype | None:
    type = data_type(out_dtype, f"{kind}: out_dtype")
    if isinstance(out, Packed):
        if type.name != out.data_type:
            raise InvalidArguments(f"{kind}: out_dtype is {type}; expected out's type, {out.data_type}")
    elif type.dtype is None:
        raise InvalidArguments(f"{kind}: out_dtype is {type}; only a Packed holds that, so give one as out")
    return type.dtype


def bare(stored: Stored[Tensor]) -> Packed:
    """The data of a `Packed`, without its tables."""
    return Packed(stored.data, str(dataclasses.replace(Form.parse(stored.form), block=None, scheme=None)))


def _is_blocked(stored: Stored[Tensor]) -> bool:
    return bool(stored.form) and multiplied_as(form := Form.parse(stored.form)) is not form


def _unblocked(stored: Stored[Tensor]) -> Stored[Tensor]:
    """With the data in the layout that the descriptor has assumed."""
    if not _is_blocked(stored):
        return stored
    copy = reorder(bare(stored), str(multiplied_as(Form.parse(stored.form)).tag))
    return stored._replace(data=copy.buffer if isinstance(copy, Packed) else copy)
