"""grouped_gemm and moe on integers, small floats and Packed weights, and oneDNN's own grouped cases."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.backends.cpu.isa import usable_families
from dnnl_torch.core.types import data_type
from dnnl_torch.formats.schemes import SCHEMES
from tests import layouts
from tests.elementwise import assert_about
from tests.products import (
    BF16,
    EMULATED,
    F16,
    F32,
    assert_exact,
    assert_near,
    ends,
    is_slow,
    laid_out,
    layer,
    name_of,
    powers_of_two,
    require,
    small,
    true_layer,
    true_product,
    wide,
)
from tests.targets import onednn_cases
from tools import accuracy

pytestmark = pytest.mark.sampled(4)

THEIRS = onednn_cases("grouped_matmul")


def drawn(shape, type, device, tag=None):
    """A tensor of a oneDNN type, and its values. Sums of their products are exact."""
    if type in ("s4", "u4", "f4_e2m1"):
        codes, tag = torch.randint(16, shape), tag or "abc"[: len(shape)]
        values = {"u4": codes, "s4": (codes ^ 8) - 8, "f4_e2m1": layouts.F4_VALUES[codes]}[type]
        return dt.Packed.from_buffer(
            layouts.nibbles(layouts.laid_out(codes, tag)).to(device), shape, type, tag
        ), values.double()
    row = data_type(type)
    values = small(*shape, dtype=F32 if row.min else torch.uint8) / (4 if row.is_float else 1)
    return laid_out(values, tag).to(device, row.dtype), values.double()


def factor(case, side, shape, type, device, tag=None):
    """The data, its keyword arguments, and the values that they stand for together."""
    (data, values), options, name = drawn(shape, type, device, tag), {}, {"src": "src", "wei": "weight"}[side]
    for kind in ("zero_points", "scales"):
        if not (entry := case.get(kind, {}).get(side)):
            continue
        block = entry.get("groups")
        counts = (
            [*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True))]
            if block
            else shape[::2]
        )
        if kind == "zero_points":
            given, table = drawn(counts, entry["dtype"], device)
        else:
            table = powers_of_two(*counts).double()
            given = (
                (table.log2() + 127).byte() if entry["dtype"] == "e8m0" else table.to(data_type(entry["dtype"]).dtype)
            )
        table = layouts.spread(table, shape, block) if block else table.unsqueeze(1)
        values = values * table if kind == "scales" else values - table
        options |= {f"{name}_{kind}": given.to(device)} | ({f"{name}_block": tuple(block)} if block else {})
    return data, options, values


def run_case(case, device):
    (m, k, n), sizes, types = (case[size] for size in "MKN"), case["group_sizes"], case["dtypes"]
    groups, offsets = len(sizes), ends(sizes, device)
    if case.get("vary") == "K":
        (src, x), (weights, w) = drawn((k, m), types[0], device), drawn((k, n), types[1], device)
        out = laid_out(torch.empty(groups, m, n, dtype=data_type(types[2]).dtype, device=device), case["dst_tag"])
        return assert_exact(dt.grouped_gemm(src.mT, weights, offsets, out=out), true_product(x.mT, w, sizes))
    src, src_options, x = factor(case, "src", (m, k), types[0], device)
    weights, options, w = factor(case, "wei", (groups, k, n), types[1], device, case["wei_tag"])
    bias, b = drawn((groups, n), case["bias_dtype"], device) if "bias_dtype" in case else (None, None)
    expected, chain = true_product(x, w, sizes, b), []
    for step in case.get("post_ops", ()):
        if step["op"] == "mul":
            (other, values), per_group = drawn(step["shape"], step["dtype"], device), step["shape"] == [groups, 1]
            chain.append(post.binary("mul", other, per_group=per_group))
            expected = expected * (values.repeat_interleave(torch.tensor(sizes), 0) if per_group else values)
        else:
            chain.append(post.eltwise(step["op"], step["alpha"], step["beta"]))
            expected = accuracy.true_value(expected, step["op"], step["alpha"], step["beta"])
    result = dt.grouped_gemm(src, weights, offsets, bias, **src_options, **options, post_ops=chain, out_dtype=types[2])
    assert result.dtype is data_type(types[2]).dtype
    (assert_about if chain else assert_exact)(result, expected)


@pytest.mark.parametrize("case", THEIRS)
def test_onednn_case_on_the_best_cpu_kernel(case):
    if EMULATED and case["M"] * case["K"] * case["N"] > 1 << 18:
        pytest.skip("too large for an emulator")
    with dt.using(usable_families()[0]):
        run_case(case, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("case", THEIRS)
def test_onednn_case(target, case):
    run_case(case, target.device)


def blocks(dtype, *block):
    return {"dtype": dtype, "groups": block}


BY_LINE = {"dtype": "f32"}
OURS = {  # K and N are 72 and 40, so that the last block is partial.
    "s8 s8 f32": {"scales": {"src": BY_LINE, "wei": BY_LINE}, "bias_dtype": "f32"},
    "u8 s8 s32": {},
    "u8 u8 f32": {"zero_points": {"src": {"dtype": "s32"}, "wei": {"dtype": "u8"}}},
    "f16 u4 f32": {"scales": {"wei": blocks("f16", 32, 1)}, "zero_points": {"wei": blocks("u4", 32, 1)}},
    "f32 s4 f32": {"scales": {"wei": BY_LINE}, "zero_points": {"wei": blocks("s8", 16, 1)}},
    "f16 f4_e2m1 f16": {"scales": {"wei": blocks("e8m0", 32, 1)}},
    "f4_e2m1 f4_e2m1 f32": {"scales": {"src": blocks("f8_e4m3", 1, 16), "wei": blocks("f8_e4m3", 16, 1)}},
    "f8_e4m3 f8_e4m3 f16": {"scales": {"src": blocks("f32", 1, 64), "wei": blocks("f32", 64, 32)}},
    "f8_e5m2 f8_e4m3 f32": {
        "scales": {"src": BY_LINE, "wei": BY_LINE},
        "post_ops": [{"op": "relu", "alpha": 0.5, "beta": 0}],
    },
}


@pytest.mark.parametrize("types", OURS)
@pytest.mark.parametrize("tag", ["acb", pytest.param("abc", marks=pytest.mark.slow)])
def test_types_scales_and_zero_points(target, types, tag):
    shape = {"M": 21, "K": 72, "N": 40, "group_sizes": [3, 0, 18], "dtypes": types.split(), "wei_tag": tag}
    run_case(shape | OURS[types], target.device)


@pytest.mark.parametrize(("k", "rows"), [(2, 1), (1041, 1), (1041, 9)])
def test_integer_sums_neither_saturate_midway_nor_pass_through_f32(target, k, rows):
    src = torch.full((rows, k), 255, dtype=torch.uint8, device=target.device)
    weights = torch.full((1, 3, k), 127, dtype=torch.int8, device=target.device).mT
    result = dt.grouped_gemm(src, weights, ends([rows], target.device), out_dtype="s32")
    assert result.tolist() == [[255 * 127 * k] * 3] * rows


def test_bytes_give_bfloat16_unless_asked():
    assert dt.grouped_gemm(small(2, 4, dtype=torch.int8), small(1, 4, 4, dtype=torch.int8), ends([2])).dtype is BF16


@pytest.mark.parametrize(("tag", "type"), [("aCB16b16c", "f32"), ("aCB4b16c4b", "s8"), ("cba", "s4"), ("abc", "u4")])
def test_packed_weights_in_any_tag(target, tag, type):
    device, sizes = target.device, [2, 0, 6]
    src, weights = small(9, 21, device=device), small(3, 21, 19, device=device).abs()
    sums = dt.Compensation(s8s8=5) if type == "s8" else None
    packed = dt.reorder(weights, tag, out_dtype=type, compensation=sums)
    result = dt.grouped_gemm(src.requires_grad_(), packed, ends(sizes, device))
    assert_exact(result, true_product(src, weights, sizes))
    assert_exact(torch.autograd.grad(result, src, result)[0], true_product(result, weights.mT, sizes))


def test_a_packed_out(device):
    src, weights, sizes = small(9, 8, device=device, limit=1), small(3, 8, 19, device=device, limit=1), [2, 0, 6]
    out = dt.reorder(src.new_ones(9, 19), "aB8b", out_dtype="s4")
    bias = dt.reorder(src.new_zeros(3, 19), "aB8b")
    assert dt.grouped_gemm(src, weights, ends(sizes, device), bias, out=out) is out
    assert_exact(dt.reorder(out, out_dtype=F32), true_product(src, weights, sizes).clamp(-8, 7))


def values(packed):
    return dt.reorder(packed, out_dtype=F32)


def assert_within_scheme(actual, expected, scheme):
    """Activations that are quantized on the fly lose more than the result's own rounding."""
    if dynamic := SCHEMES[scheme].activations:
        loss = 0.08 if dynamic.type.is_float else 0.03
        assert (wide(actual) - expected).norm() <= loss * expected.norm()
    else:
        assert_near(actual, expected)


PRODUCTS = {"few": ([1, 0, 2], 256, 48), "many": ([150, 0, 61], 256, 144), "odd": ([4, 0, 17], 135, 21)}
LAYERS = {"few": (1, 2, 3, 128, 128), "many": (140, 2, 3, 256, 128), "odd": (5, 2, 3, 72, 21)}
SMALLER_PRODUCTS = PRODUCTS | {"many": ([18, 0, 5], 64, 32)}
SMALLER_LAYERS = LAYERS | {"few": (1, 2, 3, 32, 32), "many": (12, 2, 3, 32, 32)}
# A GPU compiles kernels for each, so the quick suite has one type.
each_scheme = pytest.mark.parametrize(
    ("scheme", "shape", "dtype"),
    [
        pytest.param(scheme, shape, dtype, marks=[pytest.mark.slow] * (dtype is not F16 or shape == "odd"))
        for scheme in SCHEMES
        for shape in PRODUCTS
        for dtype in (F16, BF16, F32)
    ],
    ids=name_of,
)


@each_scheme
def test_quantized_weights_and_the_gradient_through_them(target, scheme, shape, dtype):
    require(target, dtype)
    sizes, k, n = (SMALLER_PRODUCTS if is_slow(target) else PRODUCTS)[shape]
    src = torch.randn(sum(sizes) + 1, k).to(target.device, dtype).requires_grad_()
    bias = small(3, n, dtype=dtype, device=target.device)
    with dt.using(""):
        weights = dt.quantize(torch.randn(3, n, k).to(target.device, dtype).mT, scheme)
        true = values(weights)
    result = dt.grouped_gemm(src, weights, ends(sizes, target.device), bias)
    assert result.dtype is dtype
    assert_within_scheme(result, true_product(src.detach(), true, sizes, bias), scheme)
    grad = torch.randn_like(result)
    assert_near(torch.autograd.grad(result, src, grad)[0], true_product(grad, true.mT, sizes))


@pytest.mark.parametrize("scheme", [name for name, scheme in SCHEMES.items() if scheme.activations])
def test_activations_are_rounded_to_the_scheme_s_codes(scheme):
    codes, (type, block) = small(4, 256, limit=7), SCHEMES[scheme].activations
    scales = layouts.spread(powers_of_two(4, 8), codes.shape, (1, block or 256))
    src = codes * 1.01
    src[:, :: block or 256] = codes[:, :: block or 256] = type.max
    src[3] = codes[3] = 0
    weights = dt.quantize(torch.randn(1, 256, 8), scheme)
    with dt.using("ref"):
        result = dt.grouped_gemm(src * scales, weights, ends([4]))
    assert_near(result, true_product(codes * scales, values(weights), [4]))


@each_scheme
def test_quantized_layer_and_the_gradients_through_it(target, scheme, shape, dtype):
    require(target, dtype)
    sizes = (SMALLER_LAYERS if is_slow(target) else LAYERS)[shape]
    tensors = layer(*sizes, dtype=dtype, device=target.device, bias=True)
    with dt.using(""):
        packed = {name: dt.quantize(tensors[name], scheme) for name in ("gate_up", "down")}
        true = tensors | {name: values(weights) for name, weights in packed.items()}
    assert_within_scheme(dt.moe(**tensors | packed), true_layer(true), scheme)
    trained = ("hidden", "expert_weights", "down_bias")
    true |= {name: wide(tensors[name]).requires_grad_() for name in trained}
    result = dt.moe(**tensors | packed | {name: tensors[name].requires_grad_() for name in trained})
    grad = torch.randn_like(result)
    result.backward(grad), true_layer(true).backward(wide(grad))
    for name in trained:
        assert_within_scheme(tensors[name].grad.to(dtype), true[name].grad, scheme)


def test_one_quantized_weight_beside_a_trained_one(device):
    tensors = layer(5, 2, 3, 64, 32, device=device)
    packed = dt.quantize(tensors["gate_up"], "int4")
    true = tensors | {"gate_up": values(packed), "down": wide(tensors["down"]).requires_grad_()}
    dt.moe(**tensors | {"gate_up": packed, "down": tensors["down"].requires_grad_()}).sum().backward()
    true_layer(true).sum().backward()
    assert_near(tensors["down"].grad, true["down"].grad)


def test_blocked_weights_in_a_layer(device):
    tensors = layer(5, 2, 3, 24, 20, device=device)
    blocked = {name: dt.reorder(tensors[name], "aCB8b16c") for name in ("gate_up", "down")}
    blocked["expert_weights"] = dt.reorder(tensors["expert_weights"], "aB8b")
    hidden = tensors["hidden"].requires_grad_()
    results = dt.moe(**tensors | blocked), dt.moe(**tensors)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), hidden) for result in results))


@pytest.mark.parametrize("operator", ["grouped_gemm", "moe"])
def test_quantized_weights_have_no_gradient(operator):
    tensors = layer(5, 2, 3, 64, 32)
    weights, hidden = torch.nn.Parameter(dt.quantize(tensors["gate_up"], "int8")), tensors["hidden"].requires_grad_()
    result = (
        dt.moe(**tensors | {"gate_up": weights})
        if operator == "moe"
        else dt.grouped_gemm(hidden, weights, ends([2, 2, 1]))
    )
    assert torch.autograd.grad(result.sum(), hidden, retain_graph=True)[0].any()
    with pytest.raises(dt.Unimplemented, match="have no gradient; freeze them"):
        result.sum().backward()
