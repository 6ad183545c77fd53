"""What eltwise and binary share: registration, `out=` and `Packed` operands."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ordered
from ..core.chain import PostOp
from ..core.dispatch import Primitive
from ..core.errors import InvalidArguments
from ..core.types import DataType, data_type
from ..layout import packed
from ..layout.packed import Packed
from ..problems.elementwise import Elementwise, describe_packed, holding_dtype
from ..runtime import replay
from ..runtime.autograd import Needs, define_node, tensors_in
from ..runtime.operator import can_skip_dispatcher, define, is_plain
from ..runtime.out import check_overlap, define_out, name_operands, refuse_autograd
from .reorder import reorder


class ElementwiseOperator:
    """An operator whose tensors come in the order of its walk's, and whose last argument is `out_dtype`.

    `describe` takes `out` and then the schema's arguments, with the same defaults.
    """

    def __init__(
        self,
        kind: str,
        arguments: str,
        describe: Callable[..., Elementwise],
        remember: Callable[..., None],
        gradients: Callable[..., Any],
    ) -> None:
        self.kind = kind
        self._names = re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", arguments)
        self._plain = Primitive(kind, describe, ordered.ELEMENTWISE)
        self._packed = Primitive(kind, functools.partial(describe_packed, describe), ordered.ELEMENTWISE)
        self.op = define(f"{kind}({arguments}) -> Tensor", self._kernel, self._fake, remember, gradients)
        self._node = define_node(kind, remember, gradients)
        self._write = define_out(kind, re.sub("=[^,]*", "", arguments), self._kernel_out, self._plain.describe)

    def attempt(
        self, attributes: Hashable, inputs: tuple[Any, ...], post_ops: Sequence[PostOp], out: Tensor | None
    ) -> tuple[Any, Tensor | None]:
        """`replay.attempt`, for a call with a chain."""
        attributes = self, attributes, type(post_ops)
        try:
            for op in post_ops:
                attributes += (op.signature,)
                inputs += op.operands
        except (AttributeError, TypeError, RuntimeError):
            return None, None
        return replay.attempt(attributes, out, inputs)

    def _kernel_out(self, out: Tensor, *arguments: Any) -> None:
        plan, inputs = self._plain.plan(out, *arguments), self._named(arguments)
        check_overlap(self.kind, out, inputs)
        plan.run(out, *inputs.values())

    def call(self, key: Any, out: Tensor | None, out_dtype: torch.dtype | str | None, *arguments: Any) -> Tensor:
        """Any call, to be remembered under `key` if there is one. `arguments` are the schema's, but for `out_dtype`."""
        type = None if out_dtype is None else data_type(out_dtype, f"{self.kind}: out_dtype")
        inputs = tensors_in(arguments)
        if (type and type.dtype is None) or any(isinstance(tensor, Packed) for tensor in (out, *inputs)):
            return self._call_packed(out, type, inputs, arguments)
        arguments, direct = (*arguments, type and type.dtype), can_skip_dispatcher(out, *inputs)
        if out is not None:
            self._write(dst := out, inputs, *arguments)
        elif direct:
            dst = self._kernel(*arguments)
        elif replay.is_eager() and all(map(is_plain, inputs)):  # Autograd alone has to see it.
            dst = self._node.apply((self._kernel, arguments, Needs.of(arguments)), *inputs)
        else:
            dst = self.op(*arguments)
        if direct and key:
            replay.remember(key, out, inputs, dst, self._plain.plan(out, *arguments).run)
        return dst

    def _kernel(self, *arguments: Any) -> Tensor:
        plan = self._plain.plan(None, *arguments)
        dst = plan.problem.dst.empty()
        plan.run(dst, *tensors_in(arguments))
        return dst

    def _fake(self, *arguments: Any) -> Tensor:
        return self._plain.describe(None, *arguments).dst.empty()

    def _named(self, arguments: Sequence[Any]) -> dict[str, Tensor]:
        named = dict(zip(self._names, arguments, strict=False))
        tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
        return tensors | name_operands(named["post_operands"])

    def _call_packed(
        self, out: Tensor | None, type: DataType | None, inputs: list[Tensor], arguments: Sequence[Any]
    ) -> Tensor:
        named = self._named(arguments)
        if out is not None:
            refuse_autograd(self.kind, out, inputs)
        for name, tensor in ({"out": out} | named).items():
            if isinstance(tensor, Packed) and (packed.is_scaled(tensor) or tensor.compensation):
                raise InvalidArguments(
                    f"{self.kind}: {name} has scales or compensation; expected plain values, such as reorder gives"
                )
        recording = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if recording or not can_skip_dispatcher(*map(_data, (out, *inputs))):
            return self._call_unpacked(out, type, arguments)

        forms = tuple(packed.parts(tensor)[3] if tensor is not None else "" for tensor in (out, *inputs))
        plan = self._packed.plan(forms, _data(out), *_each_tensor(_data, arguments), type)
        if out is None:
            form = plan.problem.form
            dst = packed.allocate(form, plan.problem.device) if form else plan.problem.dst.empty()
        else:
            alike = {name for name, form in zip(named, forms[1:], strict=True) if form == forms[0]}
            in_place = {name: _data(tensor) for name, tensor in named.items() if name in alike}
            others = {name: _data(tensor) for name, tensor in named.items() if name not in alike}
            check_overlap(self.kind, _data(dst := out), in_place, others)
            torch.autograd.graph.increment_version([out, _data(out)])
        plan.run(*map(_typed, (dst, *inputs)))
        return dst

    def _call_unpacked(self, out: Tensor | None, type: DataType | None, arguments: Sequence[Any]) -> Tensor:
        """The same result by way of ordinary tensors, which autograd and torch.compile can follow."""
        first = tensors_in(arguments)[0]
        tag = first.tag if isinstance(first, Packed) else None
        if type is None and (out is not None or self.kind == "eltwise"):
            type = _stored_type(first if out is None else out)
        result = self.op(*_each_tensor(_unpacked, arguments), type and (type.dtype or torch.float32))
        if out is not None:
            return reorder(result, out=out)
        return reorder(result, tag if first.ndim == result.ndim else None, out_dtype=type.name if type else None)


def _each_tensor(function: Callable[[Tensor], Tensor], arguments: Sequence[Any]) -> list[Any]:
    return [
        _each_tensor(function, value)
        if isinstance(value, list)
        else function(value)
        if isinstance(value, Tensor)
        else value
        for value in arguments
    ]


def _data(tensor: Any) -> Any:
    return tensor.buffer if isinstance(tensor, Packed) else tensor


def _typed(tensor: Tensor) -> Tensor:
    return packed.form_of(tensor).typed(tensor.buffer) if isinstance(tensor, Packed) else tensor


def _stored_type(tensor: Tensor) -> DataType:
    return data_type(tensor.data_type if isinstance(tensor, Packed) else tensor.dtype)


def logical_dtype(tensor: Tensor) -> torch.dtype:
    return holding_dtype(_stored_type(tensor)) if isinstance(tensor, Packed) else tensor.dtype


def _unpacked(tensor: Tensor) -> Tensor:
    return reorder(tensor, out_dtype=logical_dtype(tensor)) if isinstance(tensor, Packed) else tensor
