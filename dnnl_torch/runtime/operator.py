"""Registration with PyTorch, and the short cut past its dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import torch_internals
from ..core.errors import Unimplemented
from ..layout.packed import Packed
from . import flops as flop_formulas
from .autograd import recorder

LIBRARY = torch.library.Library("dnnl_torch", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    *,
    training: Callable[..., Any] | None = None,
    autocast: Sequence[str] = (),
    flops: Callable[..., int] | None = None,
) -> Any:
    """Register an operator. The dispatcher omits trailing defaults, so `kernel` and `fake` repeat them.

    setup_context, backward   as for torch.library.register_autograd, but they see every argument
    training                  instead of those: what to call, with every argument, when a gradient is needed
    autocast                  the arguments that autocast lowers
    flops                     the count for FlopCounterMode, from the arguments with shapes for tensors
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.dnnl_torch, name)
    op, parameters = packet.default, torch_internals.parameters(packet.default)
    record = (lambda keys, inputs: training(*inputs)) if training else recorder(op, setup_context, backward)

    @torch_internals.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch_internals.in_autocast():  # A kernel may call on PyTorch, and has chosen its types.
            with torch_internals.without_autocast():
                return kernel(*args, **kwargs)
        return kernel(*args, **kwargs)

    @torch_internals.hidden_from_dynamo
    def autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        recording = torch.is_grad_enabled() and _any_requires_grad((*args, *kwargs.values()))
        if recording or torch_internals.in_forward_ad():
            return record(keys, (*args, *(kwargs.get(p.name, p.default) for p in parameters[len(args) :])))
        if torch_internals.only_the_kernel_is_left(keys):
            return run(*args, **kwargs)
        return torch_internals.below_autograd(op, keys, *args, **kwargs)

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    torch.library.register_vmap(op, functools.partial(_one_at_a_time, op), lib=LIBRARY)
    if autocast:
        lowered = {position for position, parameter in enumerate(parameters) if parameter.name in autocast}
        for device_type, key in _AUTOCAST_KEYS.items():
            LIBRARY.impl(name, functools.partial(_autocast, op, lowered, device_type), key)
    if flops:
        flop_formulas.register(packet, flops)
    return op


def define_packing(schema: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, which may make a `Packed`. Dynamo meets a composite operator, and so need not trace a `Form`."""

    def composite(*args: Any) -> Tensor:
        result = function(*args)
        if isinstance(result, Packed) and torch_internals.is_exporting():  # Its parts would become empty constants.
            raise Unimplemented("a strict torch.export cannot make a Packed; make it beforehand, or pass strict=False")
        return result

    name = LIBRARY.define(schema)
    LIBRARY.impl(name, composite, "CompositeImplicitAutograd")
    op = getattr(torch.ops.dnnl_torch, name)
    return lambda *args: op(*args) if torch.compiler.is_dynamo_compiling() else function(*args)


def _any_requires_grad(values: Sequence[Any]) -> bool:
    for value in values:
        if _any_requires_grad(value) if type(value) is list else getattr(value, "requires_grad", False):
            return True
    return False


def _autocast(op: Any, lowered: set[int], device_type: str, *args: Any) -> Any:
    dtype = torch.get_autocast_dtype(device_type)
    cast = [
        value.to(dtype) if position in lowered and value is not None and value.dtype in _AUTOCAST_DTYPES else value
        for position, value in enumerate(args)
    ]
    with torch_internals.without_autocast():
        return op(*cast)


def _one_at_a_time(op: Any, info: Any, in_dims: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The rule for vmap."""
    if info.batch_size == 0 or any(parameter.is_written for parameter in torch_internals.parameters(op)):
        raise Unimplemented(f"{op.name()}: vmap takes neither out= nor an empty batch")

    def pick(value: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, (list, tuple)):
            return [pick(item, item_dim, index) for item, item_dim in zip(value, dim, strict=True)]
        return value if dim is None else value.select(dim, index)

    results = [op(*pick(args, in_dims, index), **kwargs) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0


def can_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether calling the kernel at once does all that the operator would."""
    if torch.compiler.is_compiling() or torch_internals.is_observed():
        return False
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (not is_plain(tensor) or (recording and tensor.requires_grad)):
            return False
    return True


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose values a kernel can read from its memory."""
    return type(value) in _PLAIN and not (value.is_meta or torch_internals.is_lazy(value))


def allows_tf32(tensor: Tensor) -> bool:
    """PyTorch's own switch, which 2.9 renamed."""
    if getattr(tensor, "dtype", None) is not torch.float32 or not tensor.is_cuda:
        return False
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)
