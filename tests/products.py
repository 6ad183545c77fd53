"""Problems for grouped_gemm and moe, and their true values in float64."""

import itertools
import math
import platform

import pytest
import torch
import torch.nn.functional as F

import dnnl_torch as dt

EMULATED = platform.machine() == "riscv64"
F32, BF16, F16 = FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def name_of(value):
    return str(value).removeprefix("torch.")


def is_slow(target):
    return EMULATED or target.interpreted


def require(target, *dtypes):
    if target.interpreted and BF16 in dtypes:
        pytest.skip("Triton's interpreter gets bf16 arithmetic wrong")


def small(*shape, dtype=F32, device="cpu", limit=3):
    """Small integers: every sum of their products is exact in f32, in any order."""
    return torch.randint(0 if dtype is torch.uint8 else -limit, limit + 1, shape).to(device=device, dtype=dtype)


def powers_of_two(*shape, dtype=F32, device="cpu"):
    return (2.0 ** torch.randint(-2, 2, shape)).to(device=device, dtype=dtype)


def ends(sizes, device="cpu", dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=dtype, device=device)


def laid_out(weights, tag):
    return weights.mT.contiguous().mT if tag == "acb" else weights.contiguous()


def dirty_allocator(*shape, dtype, device):
    """Leaves NaN in the blocks that the next tensors of this size will get."""
    junk = [torch.full(shape, math.nan, dtype=dtype, device=device) for _ in range(4)]
    del junk


def wide(tensor):
    return tensor.cpu().double()


def matmul(a, b):
    """OpenBLAS's RVV kernels are not to be trusted at every vector length."""
    return (a[:, :, None] * b[None]).sum(1) if EMULATED else a @ b


def spans(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def true_product(src, weights, sizes, bias=None, finish=lambda r: r):
    """`finish` gets the rows that belong to a group. The rest are zero."""
    src, weights = wide(src), wide(weights)
    if weights.ndim == 2:
        return torch.stack([matmul(src[:, span], weights[span]) for span in spans(sizes)])
    bias = [0] * len(sizes) if bias is None else wide(bias)
    live = finish(torch.cat([matmul(src[span], weights[g]) + bias[g] for g, span in enumerate(spans(sizes))]))
    return torch.cat((live, live.new_zeros(len(src) - len(live), live.shape[1])))


def assert_exact(actual, expected):
    """Equal to the true value, rounded once."""
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, dtype=None, tolerance=None):
    """Within a few roundings of the largest true value, or within `tolerance` times that value."""
    tolerance = tolerance or {F32: 1e-5, BF16: 2e-2, F16: 3e-3, torch.float64: 1e-12}[dtype or actual.dtype]
    scale = expected.detach().abs().nan_to_num(0).max().item() if expected.numel() else 0
    torch.testing.assert_close(wide(actual), wide(expected), rtol=0, atol=tolerance * scale, equal_nan=True)


def _clamped(act, limit, up_offset):
    """Spelled with where, since torch 2.14's clamp has no gradient at the limit itself, and earlier ones do."""
    return lambda gate, up: (
        act(torch.where(gate > limit, limit, gate))
        * (torch.where(up.abs() > limit, limit * up.detach().sign(), up) + up_offset)
    )


GATES = {  # What moe takes, and what it means. The limits are low enough to bite.
    "swiglu": ("swiglu", lambda gate, up: F.silu(gate) * up),
    "geglu": ("GEGLU", lambda gate, up: F.gelu(gate) * up),
    "reglu": ("reglu", lambda gate, up: F.relu(gate) * up),
    "swiglu_oai": ("swiglu_oai", _clamped(lambda gate: gate * torch.sigmoid(1.702 * gate), 7.0, 1.0)),
    "tanh geglu": (dt.Activation("gelu_tanh"), lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    "limited": (dt.Activation("silu", limit=1.1, up_offset=0.5), _clamped(F.silu, 1.1, 0.5)),
    "gelu": ("gelu", F.gelu),
    "relu": ("relu", F.relu),
    "relu2": ("relu2", lambda x: F.relu(x) ** 2),
    "silu": ("silu", F.silu),
}
UNGATED = ("gelu", "relu", "relu2", "silu")


def layer(tokens, top_k, groups, width, inner, *, dtype=F32, device="cpu", tag="acb", bias=False, gate="swiglu"):
    """moe's tensors by name. The first product is exact, so that no rounding can move a value across a kink."""
    columns = inner if gate in UNGATED else 2 * inner
    step = 2.0 ** -max(1, round(math.log2(max(width, 1)) / 2))
    floats = {
        "hidden": small(tokens, width),
        "gate_up": laid_out(small(groups, width, columns) * step, tag),
        "down": laid_out(torch.randn(groups, inner, width) / max(inner, 1) ** 0.5, tag),
        **({"gate_up_bias": small(groups, columns) / 4, "down_bias": torch.randn(groups, width)} if bias else {}),
    }
    shares, ids = torch.rand(tokens, groups).topk(top_k)
    tensors = {name: tensor.to(device, dtype) for name, tensor in floats.items()}
    return tensors | {"expert_ids": ids.to(device), "expert_weights": shares.to(device)}


def true_layer(tensors, gate="swiglu", interleaved=False):
    t = {name: wide(tensor) if tensor.is_floating_point() else tensor.cpu() for name, tensor in tensors.items()}
    result, meaning = torch.zeros_like(t["hidden"]), GATES[gate][1]
    for expert in range(len(t["down"])):
        token, choice = torch.where(t["expert_ids"] == expert)
        x = matmul(t["hidden"][token], t["gate_up"][expert]) + (t["gate_up_bias"][expert] if "gate_up_bias" in t else 0)
        parts = (x,) if gate in UNGATED else (x[:, ::2], x[:, 1::2]) if interleaved else x.tensor_split(2, dim=1)
        y = matmul(meaning(*parts), t["down"][expert]) + (t["down_bias"][expert] if "down_bias" in t else 0)
        result = result.index_add(0, token, t["expert_weights"][token, choice, None] * y)
    return result
