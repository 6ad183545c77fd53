"""Reorder against a real oneDNN, and on the cases of its own test suite."""

import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from dnnl_torch.core.types import data_type
from tests.layouts import F4_VALUES, bytes_of, laid_out, nibbles
from tests.targets import onednn_cases
from tools import onednn_oracle as onednn

needs_onednn = pytest.mark.skipif(not onednn.available(), reason="no oneDNN; see tools/onednn_oracle.py")


def case(shape, types, tags, **more):
    return {"id": f"{types} {tags}", "shape": shape, "dtypes": types.split(), "tags": tags.split(), **more}


def masks(src=None, dst=None):
    return {side: {"mask": mask} for side, mask in (("src", src), ("dst", dst)) if mask is not None}


OURS = [
    case((2, 19, 3, 5), "f32 bf16", "abcd aBcd16b"),
    case((2, 19, 3, 5), "f16 f32", "aBcd8b acdb", scales=masks(src=2)),
    case((77, 15, 3), "f32 f16", "cab ABc16b16a2b"),
    case((100, 3, 2, 2), "s32 s32", "Acdb48a Acdb32a"),
    case((5, 7, 6), "u8 s8", "abc aCb4c", scales=masks(2, 2), zero_points=masks(0, 0)),
    case((5, 7, 6), "f32 s8", "abc acb", scales=masks(src=5)),
    case((5, 18), "f32 u8", "ab Ab8a", scales=masks(dst=2), post_ops=[{"scale": 0.5, "zero_point": 0}]),
    case((6, 20), "f32 f8_e4m3", "ab ba"),
    case((6, 20), "f8_e5m2 f32", "ba aB8b"),
    case((20, 18, 3), "f32 s8", "abc ABc4b16a4b", scales=masks(src=1), s8s8_mask=1, zp_mask=1, scale_adjust=0.5),
    case((3, 5, 2, 3), "s8 s8", "abcd Abcd4a", zp_mask=3),
    case((3, 5, 2, 3), "f32 s8", "abcd bacd", s8s8_mask=3),
    case((70, 20), "f32 s8", "ab BA16a64b4a", s8s8_mask=2, zp_mask=2),
    case((2, 70, 20), "s8 s8", "abc aCB16b64c4b", s8s8_mask=5, zp_mask=5),
]


def draw(shape, name, types):
    """Quarters or integers, which keep the arithmetic exact."""
    if "f4_e2m1" in types:
        return F4_VALUES[torch.randint(16, shape)]
    type = data_type(name)
    drawn = torch.randint(int(max(type.min, -32)), int(min(type.max, 31)) + 1, shape)
    return (drawn / (4 if type.is_float else 1)).to(type.dtype or torch.int8)


class Problem:
    def __init__(self, case):
        self.case, self.shape, self.tags, self.types = case, tuple(case["shape"]), case["tags"], case["dtypes"]
        self.src, self.old = (draw(self.shape, name, self.types) for name in self.types)
        self.masks = case.get("s8s8_mask", 0), case.get("zp_mask", 0)
        self.sums = [(op["scale"], op["zero_point"]) for op in case.get("post_ops", ())]
        self.tables = {
            (side, kind): self._table(kind, entry)
            for kind in ("scales", "zero_points")
            for side, entry in case.get(kind, {}).items()
        }

    def _table(self, kind, entry):
        shape = [size if entry["mask"] >> dim & 1 else 1 for dim, size in enumerate(self.shape)]
        drawn = torch.randint(-2, 3, shape, dtype=torch.int32)
        drawn = 2.0**drawn if kind == "scales" else drawn
        return torch.full_like(drawn, entry["value"]) if "value" in entry else drawn

    def formula(self):
        """The data's bytes."""
        keys = ("src", "zero_points"), ("src", "scales"), ("dst", "scales"), ("dst", "zero_points")
        sub, mul, div, add = (self.tables.get(key, int(key[1] == "scales")) for key in keys)
        result = mul * (self.src.double() - sub) * self.case.get("scale_adjust", 1)
        for scale, zero_point in self.sums:
            result += scale * (self.old.double() - zero_point)
        type, result = data_type(self.types[1]), result / div + add if self.tables else result
        stored = (result if type.is_float else result.round()).clamp(type.min, type.max)
        return self._buffer(stored.to(self.old.dtype), 1)

    def _buffer(self, values, side):
        flat = laid_out(values, self.tags[side])
        if self.types[side] == "f4_e2m1":
            flat = torch.searchsorted(F4_VALUES[:8], flat.abs()) + 8 * flat.signbit()
        return nibbles(flat) if data_type(self.types[side]).bits == 4 else flat.view(torch.uint8)

    def ours(self, device):
        names = [alias or tag for alias, tag in zip(self.case.get("aliases", self.tags), self.tags, strict=True)]
        src, old = (
            dt.Packed.from_buffer(self._buffer(values, side).to(device), self.shape, self.types[side], names[side])
            for side, values in enumerate((self.src, self.old))
        )
        options = {f"{side}_{kind}": table.to(device) for (side, kind), table in self.tables.items()}
        options["compensation"] = dt.Compensation(*self.masks, self.case.get("scale_adjust", 1.0))
        chain = [post.sum(old, *arguments) for arguments in self.sums]
        return bytes_of(dt.reorder(src, names[1], post_ops=chain, out_dtype=self.types[1], **options))

    def theirs(self):
        src = onednn.tagged(self.shape, self.types[0], self.tags[0])
        flags = {"s8s8_mask": self.masks[0], "zp_mask": self.masks[1], "scale_adjust": self.case.get("scale_adjust")}
        dst = onednn.tagged(self.shape, self.types[1], self.tags[1], **flags)
        src.data.copy_(self._buffer(self.src, 0))
        old = self._buffer(self.old, 1)
        dst.data.zero_()[: len(old)] = old
        quantized = [
            {
                side: onednn.Quant(self.tables[side, kind], entry["mask"])
                for side, entry in self.case.get(kind, {}).items()
            }
            for kind in ("scales", "zero_points")
        ]
        return onednn.reorder(src, dst, attr=onednn.Attr(*quantized, [("sum", *each) for each in self.sums])).run()

    @property
    def deviates(self):
        """oneDNN saturates s32 below its limit, and its plain f32 copy adds the old value after dividing."""
        is_copy = self.types == ["f32", "f32"] and self.tags[0] == self.tags[1]
        is_huge = any(table.abs().max() > 2**24 for table in self.tables.values())
        return (self.types[1] == "s32" and is_huge) or (is_copy and self.sums and ("dst", "scales") in self.tables)


def parameters(cases):
    return [pytest.param(case, id=case["id"]) for case in cases]


@pytest.mark.parametrize("case", parameters(OURS) + onednn_cases("reorder", pytest.mark.slow))
@pytest.mark.sampled(3)
def test_the_formula(case, target):
    problem = Problem(case)
    if target.interpreted and problem.src.numel() > 4000:
        pytest.skip("too large for the interpreter")
    expected = problem.formula()
    assert torch.equal(problem.ours(target.device)[: len(expected)], expected)


@needs_onednn
@pytest.mark.parametrize("case", parameters(OURS) + onednn_cases("reorder"))
def test_the_bytes_are_onednns(case, device):
    problem = Problem(case)
    if problem.deviates:
        pytest.skip(Problem.deviates.__doc__)
    try:
        expected = problem.theirs()
    except onednn.OneDNNError as error:
        pytest.skip(str(error))
    assert torch.equal(problem.ours(device), expected)


@needs_onednn
@pytest.mark.parametrize("type", ["s4", "u4", "f4_e2m1", "e8m0"])
@pytest.mark.parametrize("tag", ["ab", "ba"])
def test_the_rarer_codes_are_onednns(type, tag, device):
    src = torch.arange(-80, 80).view(8, 20) / 4
    try:
        expected = onednn.reorder(src, onednn.tagged(src.shape, type, tag)).run()
    except onednn.OneDNNError as error:
        pytest.skip(str(error))
    assert torch.equal(bytes_of(dt.reorder(src.to(device), tag, out_dtype=type)), expected)
