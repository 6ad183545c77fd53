"""Eltwise, binary and chains on 256 MiB and up, as a share of the GPU's copy bandwidth."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import dnnl_torch as dt
from dnnl_torch import post

from ..case import Goal
from ._gpu_streams import Maker, Stream, Table, stream_cases

DEVICES = ("cuda",)
F32, BF16, S8 = torch.float32, torch.bfloat16, torch.int8
IMAGE, WIDTH = (256, 112, 112), 2880

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "swish": functional.silu,
    "gelu_erf": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "soft_relu": functional.softplus,
    "mish": functional.mish,
}


def activation(alg: str, dtype: torch.dtype, new: Maker) -> Stream:
    x = new.large(*IMAGE, dtype=dtype)
    return Stream(lambda: dt.eltwise(x, alg), lambda: ACTIVATIONS[alg](x), (x,))


def addition(inner: tuple[int, ...], varies: tuple[int, ...], dtype: torch.dtype, new: Maker, then: str = "") -> Stream:
    """The second operand `varies` along those dimensions."""
    x = new.large(*inner, dtype=dtype)
    y = new(*(size if dim in varies else 1 for dim, size in enumerate(x.shape)), dtype=dtype)
    if not then:
        return Stream(lambda: dt.binary(x, y, "add"), lambda: x + y, (x, y))
    z = new(*x.shape, dtype=dtype)
    chain = [post.eltwise(then), post.binary("mul", z)]
    return Stream(lambda: dt.binary(x, y, "add", post_ops=chain), lambda: ACTIVATIONS[then](x + y) * z, (x, y, z))


def swiglu(new: Maker) -> Stream:
    """On the halves of one tensor, and weighted by row."""
    gate, up = new.large(2 * WIDTH, dtype=BF16).chunk(2, dim=1)
    share = new(len(gate), 1, dtype=BF16)
    chain = [post.binary("mul", up), post.binary("mul", share)]
    ours = partial(dt.eltwise, gate, "swish", post_ops=chain)
    return Stream(ours, lambda: functional.silu(gate) * up * share, (gate, up, share))


def selection(new: Maker) -> Stream:
    x = new.large(WIDTH, dtype=BF16)
    y, cond = new(*x.shape, dtype=BF16), new(*x.shape, dtype=torch.bool)
    return Stream(lambda: dt.binary(x, y, "select", cond=cond), lambda: torch.where(cond, x, y), (x, y, cond))


def crossed(new: Maker) -> Stream:
    x = new.large(8192, dtype=BF16)
    y = new(*x.mT.shape, dtype=BF16).mT
    return Stream(lambda: dt.binary(x, y, "add"), lambda: x + y, (x, y))


STREAMS: Table = {
    **{f"bf16 {alg}": partial(activation, alg, BF16) for alg in ACTIVATIONS},
    **{f"f32 {alg}": partial(activation, alg, F32) for alg in ("swish", "gelu_erf", "tanh")},
    "s8 relu": partial(activation, "relu", S8),
    "f32 add": partial(addition, IMAGE, (0, 1, 2, 3), F32),
    "bf16 add": partial(addition, IMAGE, (0, 1, 2, 3), BF16),
    "s8 add": partial(addition, IMAGE, (0, 1, 2, 3), S8),
    "bf16 add by channel": partial(addition, IMAGE, (1,), BF16),
    "bf16 add by channel, 7 x 7": partial(addition, (2048, 7, 7), (1,), BF16),
    "bf16 add by column": partial(addition, (WIDTH,), (1,), BF16),
    "bf16 add by column, odd width": partial(addition, (50257,), (1,), BF16),
    "bf16 add by row": partial(addition, (WIDTH,), (0,), BF16),
    "bf16 add a transpose": crossed,
    "bf16 select": selection,
    "f32 add by channel, gelu, mul": partial(addition, IMAGE, (1,), F32, then="gelu_erf"),
    "bf16 add by channel, gelu, mul": partial(addition, IMAGE, (1,), BF16, then="gelu_erf"),
    "bf16 swish, mul, mul by row": swiglu,
}
GOALS = [Goal("worst share of a copy's bandwidth", "", "x copy", 0.90, 0.97, reduce=min)]

cases = partial(stream_cases, {"": STREAMS})
