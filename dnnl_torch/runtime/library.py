"""An operator's registration with PyTorch's dispatcher. Each kernel rebuilds the call's record, and hands it on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..core import torch_internals
from ..core.errors import InvalidArguments, Unimplemented
from ..core.records import leaves, map_leaves
from ..core.torch_internals import DispatchKeys, Overload, hidden_from_dynamo
from ..formats.stored import Stored
from ..layout import packed
from ..layout.frozen import refuse_gradient
from ..layout.packed import Packed
from . import flops
from .operator import Operator, Overloads, needs_gradient
from .signature import Signature

C = TypeVar("C", bound=Iterable[object])
Registered = TypeVar("Registered", bound=Operator[Any])

LIBRARY = torch.library.Library("dnnl_torch", "DEF")


def register(operator: Registered) -> Registered:
    """Define `torch.ops.dnnl_torch.<name>`, with `_<name>` for `Packed` weights and one more for `out`, as needed."""
    name, signature, ordinary = operator.name, operator.signature, operator.ordinary_signature
    operator.overloads = Overloads(
        _Registration(operator, name, ordinary).op,
        None if ordinary is signature else _Registration(operator, f"_{name}", signature).op,
        _Registration(operator, operator.out_name, signature, writes=True).op if operator.out_name else None,
    )
    return operator


class _Registration(Generic[C]):
    def __init__(self, operator: Operator[C], name: str, signature: Signature[C], writes: bool = False) -> None:
        self._operator, self._signature, self._writes = operator, signature, writes
        # The ordinary overload takes a `Packed` for each weight, as the public function does.
        weights = [form.path[-2] for form in signature.forms if form not in signature.arguments]
        self._weights = [position for position, field in enumerate(signature.arguments) if field.name in weights]

        results = f"({', '.join(['Tensor'] * len(operator.results))})" if operator.results else "Tensor[]"
        schema = f"(Tensor(a!) out, {signature.schema}) -> ()" if writes else f"({signature.schema}) -> {results}"
        LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet = getattr(torch.ops.dnnl_torch, name)
        self.op: Overload = packet.default

        LIBRARY.impl(name, hidden_from_dynamo(lambda *arguments: self._kernel(arguments)), "CompositeExplicitAutograd")
        autograd = hidden_from_dynamo(lambda keys, *arguments: self._autograd(keys, arguments))
        LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, lambda *arguments: operator.fake(*self._parse(arguments)), lib=LIBRARY)
        torch.library.register_vmap(self.op, self._one_sample_at_a_time, lib=LIBRARY)
        if operator.lowered and not writes:
            for key in ("AutocastCPU", "AutocastCUDA"):
                LIBRARY.impl(name, hidden_from_dynamo(lambda *arguments: self._autocast(arguments)), key)
        if self._weights:  # Under inference_mode there is no autograd kernel to unwrap them.
            torch.library.register_torch_dispatch(self.op, Packed, self._for_packed, lib=LIBRARY)
        if operator.multiplies:
            flops.register(packet, lambda *arguments: operator.flops(self._parse(arguments)[0]))

    def _parse(self, arguments: Sequence[Any]) -> tuple[C, Tensor | None]:
        """The call and its `out`."""
        if self._writes:
            return self._signature.build(*arguments[1:]), arguments[0]
        call = self._signature.build(*arguments)
        return map_leaves(call, Stored, packed.unwrapped) if self._has_packed(arguments) else call, None

    def _has_packed(self, arguments: Sequence[object]) -> bool:
        return Packed in [type(arguments[position]) for position in self._weights]

    def _run(self, arguments: Sequence[object], records: bool) -> object:
        result = self._operator.run(*self._parse(arguments), records)
        return None if self._writes else result

    def _kernel(self, arguments: Sequence[object]) -> object:
        return self._run(arguments, records=False)

    def _call_afresh(self, call: C, arguments: Sequence[Any]) -> object:
        """From the top, as the public function would have called."""
        return refuse_gradient(self._operator(call), *(arguments[position] for position in self._weights))

    def _for_packed(
        self, cls: type, op: Overload, types: object, arguments: Sequence[object], keywords: object
    ) -> object:
        if not self._has_packed(arguments):
            raise Unimplemented(f"{op.name()}: a Packed does not support being any argument but the weights")
        return self._operator(self._parse(arguments)[0])

    def _autocast(self, arguments: Sequence[object]) -> object:
        call = self._operator.lower(self._parse(arguments)[0])
        with torch_internals.without_autocast():
            return (
                self._call_afresh(call, arguments)
                if self._has_packed(arguments)
                else self.op(*self._signature.flatten(call))
            )

    def _autograd(self, keys: DispatchKeys, arguments: Sequence[object]) -> object:
        if self._weights and self._has_packed(arguments):
            return self._call_afresh(self._parse(arguments)[0], arguments)
        is_last = torch_internals.only_the_kernel_is_left(keys) and not torch_internals.in_forward_ad()
        if self._writes:
            self._refuse_gradients(leaves(arguments, Tensor))
        elif not is_last and (needs_gradient(*leaves(arguments, Tensor)) or torch_internals.in_forward_ad()):
            return self._record(keys, self._parse(arguments)[0], arguments)
        if is_last:
            return self._run(arguments, records=torch.is_grad_enabled())
        return torch_internals.below_autograd(self.op, keys, arguments)

    def _refuse_gradients(self, tensors: Sequence[Tensor]) -> None:
        if needs_gradient(*tensors) or any(map(torch_internals.has_tangent, tensors)):
            raise InvalidArguments(
                f"{self._operator.kind}: an argument needs a gradient; a call with out= has no autograd"
            )

    def _record(self, keys: DispatchKeys, call: C, arguments: Sequence[object]) -> object:
        """Add the node, and go on to whatever waits below autograd."""
        operator, modes = self._operator, torch_internals.autograd_modes()
        if operator.training:
            return operator.training.dispatch(call)[0]

        def redispatch(call: C, tensors: Sequence[Tensor], out: None) -> object:
            with torch_internals.in_autograd_modes(*modes):  # Transforms further out have yet to record this call.
                return torch_internals.below_autograd(self.op, keys, arguments)

        with torch_internals.recording_one_level():
            return operator.node.apply((operator.recording(call), redispatch, call), *leaves(call, Tensor))

    def _one_sample_at_a_time(self, info: Any, in_dims: Sequence[Any], *arguments: object) -> tuple[object, int]:
        """The rule for vmap."""
        if info.batch_size == 0 or self._writes:
            raise Unimplemented(f"{self.op.name()}: vmap takes neither out= nor an empty batch")

        def pick(value: Any, dim: Any, index: int) -> Any:
            if isinstance(dim, (list, tuple)):
                return [pick(item, item_dim, index) for item, item_dim in zip(value, dim, strict=True)]
            return value if dim is None else value.select(dim, index)

        results = [self.op(*pick(arguments, in_dims, index)) for index in range(info.batch_size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0


def register_packing(name: str, signature: Signature[C], function: Callable[[C], Tensor]) -> Callable[[C], Tensor]:
    """`function`, which may make a `Packed`. Dynamo meets a composite operator, and so need not trace a `Form`."""

    def composite(*arguments: object) -> Tensor:
        result = function(signature.build(*arguments))
        if isinstance(result, Packed) and torch_internals.is_exporting():  # Its parts would become empty constants.
            raise Unimplemented("a strict torch.export cannot make a Packed; make it beforehand, or pass strict=False")
        return result

    LIBRARY.define(f"{name}({signature.schema}) -> Tensor")
    LIBRARY.impl(name, composite, "CompositeImplicitAutograd")
    op = getattr(torch.ops.dnnl_torch, name)
    return lambda call: op(*signature.flatten(call)) if torch.compiler.is_dynamo_compiling() else function(call)
