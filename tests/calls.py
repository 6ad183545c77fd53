"""One call of each operator, and of each private way through it, for the tests of PyTorch's features."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.ops.rotate import rotate

G, K, N, TOP = 3, 32, 16, 2


class Call(NamedTuple):
    """`function` takes tensors by name, out of those that `inputs` makes."""

    function: Callable
    trained: tuple = ()

    def inputs(self, rows=7, dtype=torch.float32, device="cpu", train=False, k=K, n=N):
        code, generator = self.function.__code__, torch.Generator().manual_seed(rows)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, dtype)

        makers = {
            "x": lambda: normal(rows, k),
            "y": lambda: normal(rows, n),
            "row": lambda: normal(rows).abs() + 1,
            "column": lambda: normal(k).abs() + 1,
            "w": lambda: normal(G, n, k).mT / k**0.5,
            "down": lambda: normal(G, n // 2, k) / n**0.5,
            "dense": lambda: normal(n, k).mT / k**0.5,
            "dense_bias": lambda: normal(n),
            "dense4": lambda: dt.quantize(makers["dense"](), "int4"),
            "a": lambda: normal(G, 3, k).mT / k**0.5,
            "b": lambda: normal(n, 3, G).permute(2, 1, 0),
            "down_a": lambda: normal(G, n // 2, 2) / n**0.5,
            "down_b": lambda: normal(G, 2, k),
            "bias": lambda: normal(G, n),
            "down_bias": lambda: normal(G, k),
            "scales": lambda: normal(G, n),
            "offsets": lambda: torch.tensor([2, 2, rows - 1], dtype=torch.int32, device=device),
            "ids": lambda: torch.randint(-1, G, (rows, TOP), generator=generator).to(device),
            "shares": lambda: normal(rows, TOP),
            "w4": lambda: dt.quantize(makers["w"](), "int4"),
            "down8": lambda: dt.quantize(makers["down"](), "int8"),
        }
        names = code.co_varnames[: code.co_argcount]
        return [makers[name]().requires_grad_(train and name in self.trained) for name in names]

    def with_rows(self, inputs):
        """Those that have a row for each token."""
        names = self.function.__code__.co_varnames
        return [t for name, t in zip(names, inputs, strict=False) if name in ("x", "y", "row", "ids", "shares")]


def _long_gemm(x, w, offsets, bias, row, scales, y):
    chain = [post.eltwise("swish"), post.binary("mul", y), post.binary("add", bias, per_group=True)]
    return dt.grouped_gemm(x, w, offsets, bias, src_scales=row, weight_scales=scales, post_ops=chain)


def _biased_moe(x, w, down, ids, shares, bias, down_bias):
    gate = dt.Activation("swish", 1.702, limit=1.5, up_offset=1.0)
    return dt.moe(x, w, down, ids, shares, gate_up_bias=bias, down_bias=down_bias, activation=gate, interleaved=True)


def _adapted_moe(x, w4, down, ids, shares, a, b, down_a, down_b):
    return dt.moe(x, w4, down, ids, shares, gate_up_lora=(a, b, 0.5), down_lora=(down_a, down_b, 0.25))


def _biased_route(x, column):
    ids, weights = dt.route(x, TOP, scoring="sigmoid", normalize=False, bias=column, scale=2.5)
    return weights + ids


def _rotates(x, y):
    q, k = rotate(torch.stack((x, x.sin()))[None], x[None, None], y[None, :, :2], y[None, :, 2:4])
    return torch.cat((q[0, 0], q[0, 1], k[0, 0]), 1)


def _writes(x, w, offsets, y, dense):
    out = torch.empty_like(y)
    dt.grouped_gemm(x, w, offsets, out=out)
    dt.matmul(x, dense, post_ops=[post.sum(out)], out=out)
    dt.binary(out, y, "mul", out=out)
    dt.eltwise(out, "tanh", out=out)
    return dt.reorder(out, out=y.new_empty(y.mT.shape).mT)


PUBLIC = {
    "eltwise": Call(lambda x: dt.eltwise(x, "gelu"), ("x",)),
    "binary": Call(lambda x, column: dt.binary(x, column, "mul"), ("x", "column")),
    "reorder": Call(lambda x, column: dt.reorder(x, "ba", dst_scales=column[None]), ("x", "column")),
    "grouped_gemm": Call(lambda x, w, offsets, bias: dt.grouped_gemm(x, w, offsets, bias), ("x", "w", "bias")),
    "moe": Call(lambda x, w, down, ids, shares: dt.moe(x, w, down, ids, shares), ("x", "w", "down", "shares")),
    "matmul": Call(lambda x, dense, dense_bias: dt.matmul(x, dense, dense_bias), ("x", "dense", "dense_bias")),
    "rms_norm": Call(lambda x, column: dt.rms_norm(x, column), ("x", "column")),
    "route": Call(lambda x: dt.route(x, TOP)[1], ("x",)),
}
OTHERS = {
    "eltwise chain": Call(
        lambda x, column: dt.eltwise(x, "tanh", post_ops=[post.binary("div", column), post.sum(x, 0.5)]),
        ("x", "column"),
    ),
    "binary number": Call(lambda x: dt.binary(2.0, x, "sub", post_ops=[post.eltwise("elu")]), ("x",)),
    "reorder blocked": Call(lambda x: dt.reorder(dt.reorder(x, "aB8b"), "ab"), ("x",)),
    "grouped_gemm chain": Call(_long_gemm, ("x", "w", "bias", "row", "scales", "y")),
    "grouped_gemm cutting K": Call(lambda x, y, offsets: dt.grouped_gemm(x.mT, y, offsets), ("x", "y")),
    "grouped_gemm packed": Call(lambda x, w4, offsets: dt.grouped_gemm(x, w4, offsets), ("x",)),
    "matmul chain": Call(
        lambda x, dense, y: dt.matmul(x[None], dense, post_ops=[post.eltwise("tanh"), post.binary("mul", y)]),
        ("x", "dense", "y"),
    ),
    "matmul packed": Call(lambda x, dense4: dt.matmul(x, dense4), ("x",)),
    "moe biased": Call(_biased_moe, ("x", "w", "down", "shares", "bias", "down_bias")),
    "moe adapted": Call(_adapted_moe, ("x", "shares", "a", "b", "down_a", "down_b")),
    "moe packed": Call(lambda x, w4, down8, ids, shares: dt.moe(x, w4, down8, ids, shares), ("x", "shares")),
    "rms_norm residual": Call(lambda x, column: torch.mul(*dt.rms_norm(x, column, residual=x.cos())), ("x", "column")),
    "route biased": Call(_biased_route, ("x",)),
    "rotate": Call(_rotates, ("x", "y")),
    "out": Call(_writes),
}
CALLS = PUBLIC | OTHERS


def each_call(*, quick=CALLS, among=CALLS, but=()):
    cases = [pytest.param(CALLS[name], id=name, marks=[pytest.mark.slow] * (name not in quick)) for name in among]
    return pytest.mark.parametrize("call", [case for case in cases if case.id not in but])


def outcome(function, inputs):
    """The result, and the gradient of each input that needs one."""
    result = function(*inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    weights = torch.arange(result.numel(), device=result.device).view(result.shape).cos().to(result.dtype)
    return [result.detach().clone(), *(torch.autograd.grad(result, leaves, weights) if leaves else ())]


class Recorder(TorchDispatchMode):
    """The last call of each of our operators, and how many calls there were."""

    def __init__(self):
        super().__init__()
        self.calls, self.count = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "dnnl_torch":
            self.calls[op], self.count = args, self.count + 1
        return op(*args, **(kwargs or {}))
