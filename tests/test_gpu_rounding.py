"""What `w4a8`'s product is given on a GPU: rows in units that differ by powers of two, and a unit for each column."""

import math

import pytest
import torch
from torch.nn import functional as F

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
