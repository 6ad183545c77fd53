"""What `w4a8`'s product is given on a GPU: rows in units that differ by powers of two, and a unit for each column."""

import math

import pytest
import torch
from torch.nn import functional as F

import dnnl_torch as dt
from dnnl_torch.backends.gpu.gemm.product import Product, Tensors
from dnnl_torch.backends.gpu.gemm.quantized import rounding
from dnnl_torch.core.spec import spec_of
from dnnl_torch.formats.stored import Stored
from dnnl_torch.layout.packed import stored
from dnnl_torch.problems.factor import Factor, describe_factor, logical_data
from tests.targets import DEVICES, HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

DEVICE = "cuda" if "cuda" in DEVICES else "cpu"


def units_of(src):
    """[rows, blocks, 1] in float64, as docs/quantization.md says."""
    blocks = F.pad(src.double(), (0, -src.shape[1] % 256)).unflatten(1, (-1, 256)).abs()
    largest = blocks.amax((1, 2), keepdim=True)
    least = blocks.amax(2, keepdim=True).maximum(blocks.sum((1, 2), keepdim=True) / 2**16)
    return (largest / 127 / (largest / least).log2().floor().exp2()).nan_to_num()


def rounded(src):
    units = units_of(src).expand(-1, -1, 256).flatten(1)[:, : src.shape[1]]
    return (src / units).round().nan_to_num() * units


def round_rows(src):
    """Its codes in the order of K, and each block's unit."""
    from dnnl_torch.triton_kernels.gemm.rounding import round_rows

    (count, width), blocks = src.shape, math.ceil(src.shape[1] / 256)
    padded = math.ceil(width / 128) * 128
    codes = torch.full((count * padded + 4096,), 99, dtype=torch.int8, device=DEVICE)
    entries = torch.empty(blocks, count, device=DEVICE)
    sizes = {"ROWS": 4, "BLOCKS": 1 << (blocks - 1).bit_length(), "COPIES": 1, "DEPENDENT_LAUNCH": False}
    round_rows[(math.ceil(count / 4),)](codes, entries, src.to(DEVICE), None, src.stride(), count, width, **sizes)
    assert not codes[count * padded :].any()
    ordered = codes[: count * padded].cpu().view(-1, count, 128).transpose(0, 1).reshape(count, -1, 4, 2, 4, 2, 2)
    halvings = (entries[:-1].cpu().view(torch.int32) - 32).flip(0).cumsum(0).flip(0)
    units = entries[-1, :, None].cpu().double() * F.pad(-halvings.T, (0, 1)).double().exp2()
    return ordered.permute(0, 1, 4, 2, 5, 3, 6).flatten(1), units


@pytest.mark.parametrize("width", [32, 864, 1024])
def test_a_block_has_the_finest_unit_that_holds_it_and_keeps_sums_within_s32(width):
    sizes = torch.randint(-24, 1, (9, 4)).float().exp2().repeat_interleave(256, 1)[:, :width]
    src = torch.randn(9, width) * sizes * torch.logspace(-20, 20, 9)[:, None]
    src[4], src[5, 256:512] = 0, 0
    codes, units = round_rows(src)
    torch.testing.assert_close(units, units_of(src)[..., 0], rtol=1e-6, atol=0)
    by_code = units.repeat_interleave(256, 1)[:, : codes.shape[1]]
    values = codes * by_code
    assert ((values - F.pad(src, (0, codes.shape[1] - width))).abs() <= 0.5001 * by_code).all()
    assert (127 * values.abs().sum(1) <= 2**31 * units.amin(1)).all()


def column_units(weights):
    src, dst = (torch.zeros(4, size, dtype=torch.float16, device=DEVICE) for size in weights.shape[1:])
    specs, found = stored(weights).map(spec_of), []
    factor = describe_factor("weights", specs, logical_data(specs, "weights"))
    product = Product(Factor(spec_of(src)), factor, None, spec_of(dst))
    rounding.STAGES[0].around(product, product, found.append)(Tensors(dst, Stored(src), stored(weights), None))
    return found[0].weights.second_scales.cpu()


@pytest.mark.parametrize("block", [32, 96])
@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8], ids=["f16", "e8m0"])
def test_a_columns_unit_takes_its_farthest_weight_to_the_edge_of_s8(dtype, block):
    exponents, zero_points = torch.randint(-9, 3, (2, 1152 // block, 70)), torch.randint(16, (2, 1152 // block, 70))
    scales = exponents + 127 if dtype is torch.uint8 else -exponents.exp2()
    tables = {"scales": scales.to(DEVICE, dtype), "zero_points": zero_points.to(DEVICE, torch.uint8)}
    codes = torch.zeros(1152 * 70, dtype=torch.uint8, device=DEVICE)
    weights = dt.Packed.from_buffer(codes, (2, 1152, 70), "u4", "acb", block=(block, 1), **tables)
    farthest = (exponents.exp2() * zero_points.maximum(15 - zero_points)).amax(1, keepdim=True)
    steps = farthest / column_units(weights)
    assert steps.min() > 126.5 and steps.max() < 126.8
