"""The products on AMX. Each test also shows that AMX is what ran."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt
from tests.cpu_products import HAS_AMX, SCHEMES, quantized, recorded, threads, with_parts
from tests.guarded import guarded
from tests.products import (
    BF16,
    F32,
    assert_exact,
    assert_near,
    ends,
    laid_out,
    layer,
    name_of,
    small,
    true_layer,
    true_product,
    wide,
)
from tests.published_formats import CASES, weights_of

pytestmark = pytest.mark.skipif(not HAS_AMX, reason="this CPU has no AMX")

# Each side of every tile, with weights that are read in place and copied.
ROWS = [5, 16, 0, 17, 32, 33, 64, 65, 256]
SHAPES = [(1, 1), (31, 15), (32, 16), (64, 33), (66, 64), (512, 49), (1100, 97), (2048, 64), (4096 + 128, 35)]


@contextlib.contextmanager
def on_amx():
    with recorded() as tasks:
        yield tasks
    assert tasks and all(task.reader.endswith(" on AMX") for task in tasks), tasks


@pytest.mark.parametrize(("k", "n"), SHAPES)
@pytest.mark.parametrize("tag", ["acb", "abc"])
@pytest.mark.parametrize(("dtype", "limit", "sums"), [(BF16, 15, F32), (torch.int8, 127, torch.int32)], ids=name_of)
def test_every_tile_is_exact_and_stays_in_bounds(dtype, limit, sums, tag, k, n):
    src = small(sum(ROWS), k, dtype=dtype, limit=limit)
    weights = laid_out(small(len(ROWS), k, n, dtype=dtype, limit=limit), tag)
    with on_amx():
        result = dt.grouped_gemm(guarded(src), guarded(weights), ends(ROWS), out_dtype=sums)
    assert_exact(result, true_product(src, weights, ROWS))


def test_weights_that_start_anywhere_in_a_cache_line():
    src, storage = small(20, 128, dtype=BF16), small(64 * 128 + 3, dtype=BF16)
    for start in range(4):
        weights = storage[start : start + 64 * 128].view(64, 128).T
        with on_amx():
            assert_exact(dt.matmul(src, weights, out_dtype=F32), wide(src) @ wide(weights))


def test_offsets_may_cut_k_anywhere():
    sizes = [1, 0, 15, 16, 17, 33, 600]
    src, weights = small(sum(sizes), 37, dtype=BF16).T, small(sum(sizes), 70, dtype=BF16)
    with on_amx():
        result = dt.grouped_gemm(guarded(src), guarded(weights), ends(sizes), out_dtype=F32)
    assert_exact(result, true_product(src, weights, sizes))


@pytest.mark.parametrize(("k", "n"), [(96, 29), (1024 + 32, 70)])
@pytest.mark.parametrize("name", [*SCHEMES, "GPTQ", "NVFP4", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "fp8", "fp8 in blocks"])
def test_quantized_weights(name, k, n):
    """bf16 holds these weights exactly, and a block that reaches 127 is quantized with no loss."""
    sizes = [9, 40, 130]
    if name in CASES:
        weights, values = weights_of(CASES[name], len(sizes), k, n, scheme="gguf" if name[0] == "Q" else None)
        weights, values = weights.to(BF16), values.to(BF16)
    else:
        weights, values = quantized(name, len(sizes), k, n)
        weights = with_parts(weights, guarded)
    src = small(sum(sizes), k, dtype=BF16).index_fill(1, torch.arange(0, k, 32), 127)
    with on_amx():
        result = dt.grouped_gemm(guarded(src), weights, ends(sizes))
    assert_exact(result, true_product(src, values, sizes))


def test_w4a8_still_quantizes_its_activations_by_blocks():
    """A block with an outlier loses its other values, and no other block does."""
    weights = small(1, 96, 5, dtype=BF16)
    weights[:, 37] = 0
    packed, src = dt.quantize(weights, "w4a8"), torch.randn(20, 96).index_fill(1, torch.tensor(37), 1e20).to(BF16)
    with on_amx():
        result = dt.grouped_gemm(src, packed, ends([20]))
    others = src.index_fill(1, torch.arange(32, 64), 0)
    assert_near(result, true_product(others, dt.reorder(packed, out_dtype=F32), [20]))


@pytest.mark.parametrize("tag", ["acb", "abc"])
def test_nan_stays_in_its_row_and_its_column(tag):
    src, weights = small(20, 70, dtype=BF16), laid_out(small(1, 70, 40, dtype=BF16), tag)
    src[3, 0] = weights[0, 0, 7] = torch.nan
    with on_amx():
        assert_exact(dt.grouped_gemm(src, weights, ends([20])), true_product(src, weights, [20]))


@pytest.mark.parametrize("tag", ["acb", "abc"])
def test_a_layer_and_its_gradients(tag):
    tensors = layer(90, 2, 3, 160, 72, dtype=BF16, tag=tag)
    ours = {name: tensor.requires_grad_() for name, tensor in tensors.items() if tensor.is_floating_point()}
    exact = {name: wide(tensor).detach().requires_grad_() for name, tensor in ours.items()}
    expected, grad = true_layer(tensors | exact), torch.randn(90, 160).to(BF16)
    expected.backward(wide(grad))
    with on_amx():
        result = dt.moe(**tensors)
        result.backward(grad)
    assert_near(result, expected)
    for name in ours:
        assert_near(ours[name].grad, exact[name].grad, BF16)


def test_the_bits_depend_on_neither_the_threads_nor_what_pytorch_ran_on_them():
    src, weights = torch.randn(100, 1100).to(BF16), torch.randn(500, 1100).to(BF16).T
    results = []
    for count in (1, 5):
        with threads(count), on_amx():
            theirs = src @ weights
            results.append(dt.matmul(src, weights, out_dtype=F32))
            assert torch.equal(src @ weights, theirs)
    assert torch.equal(*results)
    assert_near(results[0], wide(src) @ wide(weights))


def test_a_process_that_is_refused_amx_gets_vectors():
    """Linux refuses while a signal stack is too small for AMX's registers."""
    code = """
import ctypes
memory = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(memory), 0, len(memory)), None) == 0
import torch, dnnl_torch as dt
src, weights = torch.ones(64, 96, dtype=torch.bfloat16), torch.ones(48, 96, dtype=torch.bfloat16).T
assert dt.matmul(src, weights).eq(96).all()
print(dt.explain(dt.matmul, src, weights).kernels[-1].variant)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True)
    assert output.startswith("bf16 as f32, ")
