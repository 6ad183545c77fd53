"""What the operators of eltwise and binary share: running a walk, and `Packed` operands."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..core.dispatch import Plan
from ..core.errors import InvalidArguments
from ..core.records import leaves, map_leaves, replaced
from ..core.torch_internals import without_subclass_functions
from ..core.types import DataType, data_type
from ..layout import packed
from ..layout.packed import Packed
from ..problems.elementwise import BinaryCall, Elementwise, EltwiseCall
from ..runtime.autograd import Runner
from ..runtime.operator import PrimitiveOperator, can_skip_dispatcher, needs_gradient, refuse_autograd
from .reorder import reorder, unpacked
from .walk import bind_walk

Call = TypeVar("Call", bound=EltwiseCall[Tensor] | BinaryCall[Tensor])


class ElementwiseOperator(PrimitiveOperator[Call, Elementwise]):
    def bind(self, plan: Plan[Elementwise], call: Call) -> Runner[Call]:
        form = plan.problem.form
        run = bind_walk(plan, form, has_buffers=bool(call.forms))

        def run_and_wrap(call: Call, tensors: Sequence[Tensor], out: Tensor | None) -> object:
            return packed.wrap_buffer(run(call, tensors, None), form) if out is None else run(call, tensors, out)

        return run_and_wrap if form else run

    def may_overwrite(self, call: Call, out: Tensor) -> Collection[str]:
        """Those that are laid out as `out` is."""
        names = self.signature.tensors(call)
        if not call.forms:
            return names
        own, *others = call.forms
        return [name for name, form in zip(names, others, strict=True) if form == own]

    def first_call(self, call: Call, out: Tensor | None, key: Hashable) -> Tensor:
        type = None if call.out_dtype is None else data_type(call.out_dtype, f"{self.kind}: out_dtype")
        if call.forms:
            return super().first_call(call, out, key)
        if (type and type.dtype is None) or isinstance(out, Packed) or leaves(call, Packed):
            return self._call_packed(call, out, type)
        return super().first_call(replaced(call, out_dtype=type and type.dtype), out, key)

    def _call_packed(self, call: Call, out: Tensor | None, type: DataType | None) -> Tensor:
        inputs = leaves(call, Tensor)
        operands = inputs if out is None else [out, *inputs]
        with without_subclass_functions():
            if out is not None:
                refuse_autograd(self.kind, out, inputs)
            records = needs_gradient(*inputs)
        if any(map(_has_more_than_values, operands)):
            named = {"out": out, **self.signature.tensors(call)}
            name = next(name for name, tensor in named.items() if _has_more_than_values(tensor))
            raise InvalidArguments(
                f"{self.kind}: {name} has scales or compensation; expected plain values, such as reorder gives"
            )
        if records or not can_skip_dispatcher(*map(_data, operands)):
            return self._call_unpacked(call, out, type, inputs)

        forms = tuple("" if tensor is None else packed.stored(tensor).form for tensor in (out, *inputs))
        on_buffers = replaced(map_leaves(call, Packed, _data), out_dtype=type, forms=forms)
        if out is None:
            return self(on_buffers)  # type: ignore[no-any-return]
        self(on_buffers, _data(out))
        if isinstance(out, Packed):
            torch.autograd.graph.increment_version(out)
        return out

    def _call_unpacked(self, call: Call, out: Tensor | None, type: DataType | None, inputs: Sequence[Tensor]) -> Tensor:
        """The same result by way of ordinary tensors, which autograd and torch.compile can follow."""
        first = inputs[0]
        tag = first.tag if isinstance(first, Packed) else None
        if type is None and (out is not None or self.kind == "eltwise"):
            type = _stored_type(first if out is None else out)
        result = self(replaced(map_leaves(call, Packed, unpacked), out_dtype=type and (type.dtype or torch.float32)))
        if out is not None:
            return reorder(result, out=out)
        return reorder(result, tag if first.ndim == result.ndim else None, out_dtype=type.name if type else None)


def _has_more_than_values(tensor: Tensor | None) -> bool:
    return isinstance(tensor, Packed) and (packed.is_scaled(tensor) or tensor.compensation is not None)


def _data(tensor: Tensor) -> Tensor:
    return tensor.buffer if isinstance(tensor, Packed) else tensor


def _stored_type(tensor: Tensor) -> DataType:
    return data_type(tensor.data_type if isinstance(tensor, Packed) else tensor.dtype)


def logical_dtype(tensor: Tensor) -> torch.dtype:
    return _stored_type(tensor).holding_dtype if isinstance(tensor, Packed) else tensor.dtype
