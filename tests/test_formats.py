"""Weights with every table that a format can have. Tuned kernels take the formats that they have readers for."""

import io

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.formats.format import Format
from dnnl_torch.formats.schemes import SCHEMES
from dnnl_torch.formats.stored import with_tables
from dnnl_torch.layout import packed
from dnnl_torch.layout.form import Form
from dnnl_torch.ops.grouped_gemm import GROUPED_GEMM
from dnnl_torch.problems.grouped_gemm import GroupedGemmCall
from tests import layouts
from tests.products import assert_exact, assert_near, ends, powers_of_two, small, true_layer, true_product

G, K, N, BLOCK = 2, 40, 40, 16
EACH_BLOCK = (G, 3, N)
TABLES = {
    "zero_points": lambda: torch.randint(16, EACH_BLOCK, dtype=torch.uint8),
    "second_scales": lambda: powers_of_two(G, 1, 1),
    "float_offsets": lambda: small(*EACH_BLOCK, dtype=torch.float16) / 2,
    "permutation": lambda: torch.stack([torch.randperm(K) for _ in range(G)])[..., None].int(),
}
FORMATS = {
    "GPTQ with act-order": ("zero_points", "permutation"),
    "a second scale, as NVFP4 has": ("second_scales",),
    "float offsets, as Q4_K has": ("float_offsets",),
    "all of them": tuple(TABLES),
}


@pytest.fixture(params=FORMATS)
def weights(request, device):
    """A `Packed` of u4 codes with f16 scales, and its values, worked out an element at a time."""
    codes, scales = torch.randint(16, (G, K, N)), powers_of_two(*EACH_BLOCK, dtype=torch.float16)
    tables = {name: TABLES[name]() for name in FORMATS[request.param]}
    group, k, n = torch.meshgrid(*map(torch.arange, codes.shape), indexing="ij")
    k = tables["permutation"][group, k, 0].long() if "permutation" in tables else k
    entry = {
        name: tables[name][group, k // BLOCK, n].double() for name in ("zero_points", "float_offsets") if name in tables
    }
    values = scales[group, k // BLOCK, n].double() * (codes[group, k, n] - entry.get("zero_points", 0))
    values = values * tables.get("second_scales", 1) + entry.get("float_offsets", 0)

    buffer = layouts.nibbles(layouts.laid_out(codes, "acb"))
    form = packed.stored(dt.Packed.from_buffer(buffer, codes.shape, "u4", "acb", scales=scales, block=(BLOCK, 1))).form
    return packed.from_stored(with_tables(buffer, tables | {"scales": scales}, form), torch.float32).to(device), values


def test_two_levels_of_blocks(device):
    """As Q4_K has them: small integers for each block, and floats for several blocks."""
    codes, (scales, offsets) = torch.randint(16, (G, K, N)), torch.randint(64, (2, *EACH_BLOCK), dtype=torch.int8)
    second, of_offsets = (powers_of_two(G, 2, N, dtype=torch.float16) for _ in range(2))
    fine, coarse = torch.arange(K) // BLOCK, torch.arange(K) // (2 * BLOCK)
    values = second[:, coarse].double() * scales[:, fine] * codes + of_offsets[:, coarse].double() * offsets[:, fine]
    form = Form.checked(codes.shape, "u4", "acb", (BLOCK, 1), second_block=(2 * BLOCK, 1))
    tables = {"scales": scales, "float_offsets": offsets, "second_scales": second, "offset_scales": of_offsets}
    buffer = layouts.nibbles(layouts.laid_out(codes, "acb"))
    weights = packed.from_stored(with_tables(buffer, tables, str(form)), torch.float32).to(device)
    assert_exact(dt.reorder(weights.mT, out_dtype="f32"), values.mT)
    src = small(5, K, device=device)
    assert_near(dt.grouped_gemm(src, weights, ends([3, 2], device)), true_product(src, values, [3, 2]))


def test_the_tables_travel_with_the_codes(weights):
    weights, values = weights
    torch.save(weights, file := io.BytesIO())
    file.seek(0)
    for each in (weights, torch.load(file), weights.clone(), weights.mT.mT, dt.reorder(weights, "abc")):
        assert_exact(dt.reorder(each, out_dtype="f32"), values)
    assert_exact(dt.reorder(weights.mT, out_dtype="f32"), values.mT)
    with pytest.raises(dt.Unimplemented, match="only scales and zero points are undone"):
        dt.reorder(values.to(weights.device), out=weights)


def test_products_and_their_gradients(weights, device):
    (weights, values), sizes = weights, [3, 2]
    src, offsets = small(5, K, device=device).requires_grad_(), ends(sizes, device)
    for function in (dt.grouped_gemm, torch.ops.dnnl_torch.grouped_gemm):
        result = function(src, weights, offsets)
        assert_exact(result.detach(), true_product(src.detach(), values, sizes))
        assert_exact(torch.autograd.grad(result, src, src)[0], true_product(src.detach(), values.mT, sizes))
    tensors = {"hidden": src.detach(), "expert_ids": offsets.new_ones(5, 1), "expert_weights": src.new_ones(5, 1)}
    result = dt.moe(**tensors, gate_up=weights, down=weights, activation="relu")
    assert_near(result, true_layer(tensors | {"gate_up": values, "down": values}, "relu"))


def test_a_tuned_kernel_takes_every_table(weights, device):
    explanation = dt.explain(dt.grouped_gemm, small(5, K, device=device), weights[0], ends([3, 2], device))
    assert explanation.impl != "ref:any"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_back_end_sees_the_format_that_the_scheme_names(scheme):
    weights = packed.stored(dt.quantize(torch.randn(2, 256, 256), scheme))
    problem = GROUPED_GEMM.primitive.describe(GroupedGemmCall(packed.stored(torch.ones(3, 256)), weights, ends([1, 2])))
    assert problem.weights.format == Format(SCHEMES[scheme].codes, **SCHEMES[scheme].tables)
    assert problem.dynamic == SCHEMES[scheme].activations
