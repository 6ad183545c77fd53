"""Which C++ kernel a product gets: what `explain` says, and that this is what runs."""

import re

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.backends.cpu import isa
from tests.cpu_products import HAS_AMX, SCHEMES, Task, quantized, recorded, threads
from tests.products import BF16, EMULATED, F16, F32, assert_exact, ends, laid_out, layer, name_of, small, true_product

K, N, MANY = 256, 20, 26
PLAIN = {"f32": F32, "bf16": BF16, "f16": F16}


def expected_kernels(family, weights, tag):
    """The stream's reader, its most rows, and the tiles' reader. src is bf16, unless the weights are other floats."""
    is_avx512 = family == "avx512"
    floats = "bf16" if is_avx512 and isa.FEATURES & {"avx512_bf16", "amx_bf16"} == {"avx512_bf16"} else "f32"
    has_vnni = is_avx512 and "avx512_vnni" in isa.FEATURES
    integers = "s8" if has_vnni else "s16" if family.startswith("avx") else "s32"
    rows = (12 if is_avx512 else 8) if tag == "acb" else 24 if is_avx512 else 4 if EMULATED else 8
    w4a8 = f"int4 as {'f32' if family == 'portable' else 's8'}"
    stream, most, tiles = {
        "f32": ("f32 as f32", rows, "f32 as f32"),
        "bf16": (f"bf16 as {floats}", rows, f"bf16 as {floats}"),
        "f16": ("f16 as f32", rows, "f16 as f32"),
        "int8": ("s8 as f32", rows, f"s8 as {floats}"),
        "w8a8": (f"s8 as {'s8' if has_vnni else 'f32'}", rows, f"s8 as {integers}"),
        "int4": (f"int4 as {floats}", 8, f"int4 as {floats}"),
        "mxfp4": (f"mxfp4 as {floats}", 8, f"mxfp4 as {floats}"),
        "w4a8": (w4a8, {"avx2": 4, "rvv": 6}.get(family, 8), w4a8),
    }[weights]
    if is_avx512 and HAS_AMX and weights not in ("f32", "f16"):
        element = "s8" if weights == "w8a8" else "bf16"
        return stream, most if weights == "w4a8" else 4, f"{tiles.split()[0]} as {element} on AMX"
    return stream, most, tiles


def allows(kernel, task):
    reader, fewest, most = re.fullmatch(r"(.*), rows (\d+) to (\d+)", kernel.variant).groups()
    return (kernel.name, reader) == (task.method, task.reader) and int(fewest) <= task.rows <= int(most)


@pytest.mark.parametrize(
    ("name", "tag"), [*((name, tag) for name in PLAIN for tag in ("acb", "abc")), *((name, "acb") for name in SCHEMES)]
)
def test_each_format_streams_few_rows_and_tiles_more(family, name, tag):
    stream, most, tiles = expected_kernels(family, name, tag)
    streaming, tiling = ("dot_stream", "strip_tiles") if tag == "acb" else ("axpy_stream", "panel_tiles")
    if name == "w4a8" and family.startswith("avx") and "AMX" not in tiles:
        tiling = "panel_tiles"
    sizes, dtype = [1, 2, most, most + 1, MANY], PLAIN.get(name, BF16)
    if name in PLAIN:
        weights = values = laid_out(small(len(sizes), K, N, dtype=dtype), tag)
    else:
        weights, values = quantized(name, len(sizes), K, N)
    src = small(sum(sizes), K, dtype=dtype)
    src[:, ::32] = 127  # So that quantizing on the fly loses nothing.

    first, second, *_ = dt.explain(dt.grouped_gemm, src, weights, ends(sizes)).kernels
    assert first == ("product", streaming, f"{stream}, rows 1 to {most}")
    assert (second.name, second.variant.partition(" to ")[0]) == (tiling, f"{tiles}, rows {most + 1}")
    with recorded() as tasks, threads(1):
        result = dt.grouped_gemm(src, weights, ends(sizes))
    assert tasks == [Task(streaming, stream, rows) if rows <= most else Task(tiling, tiles, rows) for rows in sizes]
    assert_exact(result, true_product(src, values, sizes))


def test_a_format_with_no_reader_is_decoded_for_tiles(family):
    src, codes, scales = (
        small(1, K),
        laid_out(small(1, K, N, dtype=torch.int8), "acb"),
        torch.full((1, -(-K // 24), N), 2.0),
    )
    options = {"weight_scales": scales, "weight_block": (24, 1)}
    (kernel,) = dt.explain(dt.grouped_gemm, src, codes, ends([1]), **options).kernels
    with recorded() as tasks:
        assert_exact(dt.grouped_gemm(src, codes, ends([1]), **options), true_product(src, 2 * codes, [1]))
    assert tasks == [Task("strip_tiles", "other as f32", 1)] and allows(kernel, *tasks)


def test_a_short_k_makes_the_weights_the_panel(family):
    src, weights = small(40, 16), laid_out(small(1, 16, N), "acb")
    assert dt.explain(dt.grouped_gemm, src, weights, ends([40])).kernels[-1].variant == "f32 as f32, rows 17 to 40"
    with recorded() as tasks:
        assert_exact(dt.grouped_gemm(src, weights, ends([40])), true_product(src, weights, [40]))
    assert tasks == [Task("panel_tiles", "f32 as f32", 40)]


def test_moe_explains_each_product_by_its_own_weights(family):
    tensors = layer(1, 2, 2, 64, 32, dtype=BF16)
    tensors |= {"gate_up": quantized("w4a8", 2, 64, 64)[0], "down": quantized("int8", 2, 32, 64)[0]}
    gate_up = expected_kernels(family, "w4a8", "acb")[0]
    explanation = dt.explain(dt.moe, **tensors)
    assert explanation.kernels == (
        ("gate_up", "dot_stream", f"{gate_up}, rows 1 to 2"),
        ("down", "dot_stream", "s8 as f32, rows 1 to 2"),
    )
    assert "down: dot_stream s8 as f32, rows 1 to 2" in repr(explanation)
    with recorded() as tasks, threads(1):
        dt.moe(**tensors)
    assert tasks == 2 * [Task("dot_stream", gate_up, 1)] + 2 * [Task("dot_stream", "s8 as f32", 1)]


@pytest.mark.parametrize("tag", ["abc", "acb"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
def test_the_backward_pass_runs_what_it_explains(family, dtype, tag):
    tensors = layer(30, 2, 4, 40, 33, dtype=dtype, tag=tag, bias=True)
    tensors["expert_ids"] = torch.tensor([[0, 1]] * 27 + [[0, 2]] * 2 + [[0, 3]])
    leaves = [tensor.requires_grad_() for tensor in tensors.values() if tensor.is_floating_point()]
    result = dt.moe(**tensors)

    def differentiate():
        torch.autograd.grad(result, leaves, torch.ones_like(result), retain_graph=True)

    kernels = dt.explain(differentiate).kernels
    assert {kernel.step for kernel in kernels} == {
        "activation",
        "hidden",
        "gate_up",
        "down",
        "gate_up_bias",
        "down_bias",
    }
    with recorded() as tasks:
        differentiate()
    assert len(tasks) == 6 * 4
    assert all(any(allows(kernel, task) for kernel in kernels) for task in tasks)


@pytest.mark.parametrize("n", [1024, 1031])
def test_one_row_by_one_matrix_has_a_task_for_every_thread(family, n):
    src, weights = small(1, 256), small(1, n, 256).mT
    with recorded() as tasks, threads(16):
        result = dt.grouped_gemm(src, weights, ends([1]))
    assert len(tasks) >= (16 if n == 1024 else 13)
    assert_exact(result, true_product(src, weights, [1]))
