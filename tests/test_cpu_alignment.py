"""Operands at odd addresses. `tools/rv64.sh test --aligned` ends at any misaligned vector element, as a board does."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch.backends.cpu import isa
from tests.cpu_products import SCHEMES, quantized, with_parts
from tests.products import BF16, F32, assert_exact, ends, name_of, small, true_product


def at_odd_address(tensor):
    """A copy with the same strides, one byte past an aligned address."""
    memory = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    assert memory.data_ptr() % 2
    return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_and_tables_of_bytes(family, scheme):
    sizes = [1, 3, 27]
    packed, values = quantized(scheme, len(sizes), 160, 26)
    odd = with_parts(packed, lambda part: at_odd_address(part) if part.itemsize == 1 else part)
    src = small(sum(sizes), 160, dtype=BF16)
    src[:, ::32] = 127  # So that quantizing on the fly loses nothing.
    result = dt.grouped_gemm(src.requires_grad_(), odd, ends(sizes))
    assert_exact(result, true_product(src.detach(), values, sizes))
    result.backward(grad := small(*result.shape, dtype=BF16))
    assert_exact(src.grad, true_product(grad, values.mT, sizes))
    assert_exact(dt.reorder(odd, out_dtype=F32), values)


@pytest.mark.parametrize("tag", ["abc", "acb"])
def test_products_of_bytes(family, tag):
    sizes = [1, 27]
    src, weights = small(28, 70, dtype=torch.int8), small(2, 70, 70, dtype=torch.int8)
    weights = weights.mT if tag == "acb" else weights
    result = dt.grouped_gemm(at_odd_address(src), at_odd_address(weights), ends(sizes), out_dtype=torch.int32)
    assert_exact(result, true_product(src, weights, sizes))


def test_moves_of_bytes(family):
    """Runs of four bytes would move as one element, if they were aligned."""
    src = small(40, 24, 4, dtype=torch.int8, limit=100)
    out = at_odd_address(torch.empty(24, 40, 4, dtype=torch.int8))
    assert torch.equal(dt.reorder(at_odd_address(src).transpose(0, 1), out=out), src.transpose(0, 1))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=name_of)
@pytest.mark.parametrize("odd", ["src", "weights", "out"])
def test_elements_that_are_themselves_misaligned(odd, dtype):
    """RVV leaves them to the portable kernels, whose scalar loads Linux completes."""
    tensors = {"src": small(3, 64), "weights": small(1, 64, 64), "out": torch.zeros(3, 64)}
    src, weights, out = ((at_odd_address if name == odd else torch.clone)(t.to(dtype)) for name, t in tensors.items())
    expected = next(family for family in isa.usable_families() if family != "rvv")
    assert dt.explain(dt.grouped_gemm, src, weights, ends([3]), out=out).impl.startswith(expected)
    assert_exact(dt.grouped_gemm(src, weights, ends([3]), out=out), true_product(src, weights, [3]))
    assert_exact(dt.binary(src, weights[0, :3], "add", out=out), src.double() + weights[0, :3])
