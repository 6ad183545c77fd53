"""Packed where PyTorch expects a tensor, and its stored form."""

import copy
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch

import dnnl_torch as dt

STORED = Path(__file__).parent / "data" / "packed_v1.pt"
VALUES = torch.arange(-15.0, 15.0).view(2, 5, 3)
ATTRIBUTES = ("shape", "data_type", "tag", "dtype", "block", "compensation")


def examples():
    scaled = {"scales": torch.tensor([[[0.5], [2.0]]]), "zero_points": torch.tensor(3), "block": (4, 1)}
    return {
        "blocked": dt.reorder(VALUES, "aBc4b", out_dtype="bf16"),
        "four bits": dt.reorder(VALUES, "cab", out_dtype="s4"),
        "compensated": dt.reorder(VALUES, "aCb2c", out_dtype="s8", compensation=dt.Compensation(5, 1, 0.5)),
        "scaled": dt.Packed.from_buffer(torch.arange(30, dtype=torch.uint8), (2, 5, 3), "u8", "abc", **scaled),
        "quantized": dt.quantize(VALUES, "int4"),
    }


@pytest.fixture(params=["blocked", "four bits", "compensated", "scaled", "quantized"])
def packed(request):
    return examples()[request.param]


def values(packed):
    return dt.reorder(packed, out_dtype=torch.float32).cpu()


def assert_same(got, expected):
    assert isinstance(got, dt.Packed) and torch.equal(got.buffer.cpu(), expected.buffer)
    assert all(getattr(got, name) == getattr(expected, name) for name in ATTRIBUTES)
    assert torch.equal(values(got), values(expected))


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return io.BytesIO(file.getvalue())


def holder(packed):
    return torch.nn.ParameterDict({"weight": torch.nn.Parameter(packed, requires_grad=False)})


COPIES = {
    "torch.save": lambda packed: torch.load(saved(packed), weights_only=True),
    "pickle": lambda packed: pickle.loads(pickle.dumps(packed)),
    "deepcopy": copy.deepcopy,
    "clone": torch.clone,
    "a module's deepcopy": lambda packed: copy.deepcopy(holder(packed))["weight"],
    "a saved parameter": lambda packed: torch.load(saved(holder(packed)["weight"]), weights_only=True),
    "copy_": lambda packed: torch.empty_like(packed).copy_(packed),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_equal_and_apart(how, mode, packed):
    with mode():
        duplicate = COPIES[how](packed)
    assert_same(duplicate, packed)
    assert duplicate.buffer.data_ptr() != packed.buffer.data_ptr() and repr(duplicate) == repr(packed)
    assert isinstance(duplicate, torch.nn.Parameter) == how.startswith("a ")


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(assign, packed):
    module = holder(torch.empty_like(packed, device="meta" if assign else "cpu"))
    module.load_state_dict(torch.load(saved(holder(packed).state_dict()), weights_only=True), assign=assign)
    assert_same(module["weight"], packed)


def test_a_state_dict_of_another_layout_is_refused():
    with pytest.raises(RuntimeError, match=r"a copy from an ordinary tensor to Packed.*reorder"):
        holder(examples()["blocked"]).load_state_dict({"weight": VALUES})


def test_moves_between_devices(packed, device):
    for moved in (packed.to(device, copy=True), holder(packed.clone()).to(device)["weight"]):
        assert moved.device.type == moved.buffer.device.type == device.type
        assert_same(moved, packed)
        assert_same(torch.load(saved(moved), "cpu", weights_only=True), packed)
    meta = holder(packed).to("meta")["weight"]
    assert meta.is_meta and meta.buffer.is_meta and (meta.scales is None or meta.scales.is_meta)


def test_shared_memory_holds_the_parts(packed):
    shared = holder(packed.clone()).share_memory()["weight"]
    assert shared.is_shared() and shared.buffer.is_shared() and not packed.is_shared()
    assert_same(shared, packed)


def test_assigning_to_data_takes_the_new_buffer(packed):
    parameter = holder(torch.empty_like(packed))["weight"]
    parameter.buffer.fill_(1)
    parameter.data = packed.data
    assert_same(parameter, packed)
    with pytest.raises(dt.Unimplemented, match="reorder"):
        parameter.data = VALUES


@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda out, src: dt.reorder(values(src), out=out)])
def test_a_write_between_forward_and_backward_is_noticed(write):
    weights, x = holder(examples()["quantized"])["weight"], torch.ones(4, 3, requires_grad=True)
    loss = dt.grouped_gemm(x, weights.mT, torch.tensor([1, 4])).sum()
    write(weights.detach(), examples()["quantized"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_from_buffers_arguments_are_its_attributes(packed):
    keywords = {name: getattr(packed, name) for name in ("dtype", "scales", "zero_points", "block", "compensation")}
    again = dt.Packed.from_buffer(packed.buffer, packed.shape, packed.data_type, packed.tag, **keywords)
    assert_same(again, packed)
    assert again.buffer.data_ptr() == packed.buffer.data_ptr()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_mT_is_free(mode, packed):
    with mode():
        assert packed.mT.buffer.data_ptr() == packed.buffer.data_ptr() and packed.mT.shape == (2, 3, 5)
        assert torch.equal(values(packed.mT), values(packed).mT)
        assert_same(packed.mT.transpose(2, 1), packed)


def test_mT_follows_its_base():
    weights = holder(examples()["quantized"])["weight"]
    weights.mT.requires_grad_()
    assert not weights.mT.requires_grad
    weights.data = dt.quantize(-VALUES, "int8")
    assert torch.equal(values(weights.mT), values(weights).mT)
    base = weakref.ref(weights)
    del weights
    assert base() is None


def test_mT_keeps_the_meaning_of_the_tables():
    packed = examples()["compensated"].mT
    again = dt.reorder(2 * values(packed), packed.tag, out_dtype="s8", compensation=packed.compensation)
    assert packed.compensation == dt.Compensation(3, 1, 0.5) and torch.equal(again.buffer, packed.buffer)


def test_a_cast_changes_only_what_scaled_data_stands_for():
    packed = examples()["quantized"]
    for cast in (packed.to(torch.float16), holder(packed.clone()).half()["weight"]):
        assert cast.dtype == torch.float16 and torch.equal(values(cast), values(packed))
    with pytest.raises(dt.InvalidArguments, match="reorder converts it"):
        examples()["blocked"].float()


def test_a_new_layout_keeps_the_scales_and_a_scaled_out_applies_its_own():
    packed = examples()["scaled"]
    blocked = dt.reorder(packed, "Cab2c")
    assert (blocked.data_type, blocked.tag) == ("u8", "Cab2c") and torch.equal(values(blocked), values(packed))
    blocked.buffer.zero_()
    assert torch.equal(values(dt.reorder(values(packed), out=blocked)), values(packed))


def test_it_prints_readably():
    assert repr(examples()["blocked"]) == "Packed(shape=[2, 5, 3], data_type='bf16', tag='aBc4b')"
    assert f"{examples()['quantized']}" == (
        "Packed(shape=[2, 5, 3], data_type='u4', tag='acb', dtype=torch.float32, scales=[2, 1, 3], "
        "zero_points=[2, 1, 3], block=(32, 1), scheme='int4')"
    )


UNSUPPORTED = {
    "add": lambda p: p + 1,
    "index": lambda p: p[0],
    "matmul": lambda p: p.mT @ p,
    "view": lambda p: p.view(-1),
    "another transpose": lambda p: p.transpose(0, 1),
    "a copy out": lambda p: torch.empty(p.shape).copy_(p),
    "tolist": lambda p: p.tolist(),
    "DLPack": torch.from_dlpack,
    "numpy": lambda p: p.numpy(),
    "apply_": lambda p: p.apply_(abs),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_other_operators_point_to_reorder(name):
    with pytest.raises(dt.Unimplemented, match=r"a Packed does not support .*dnnl_torch\.reorder"):
        UNSUPPORTED[name](dt.reorder(VALUES, "aBc4b"))


BYTES = torch.zeros(33, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"buffer": BYTES[:24]}, "buffer has 24 bytes; expected 32"),
        ({"buffer": BYTES[:32].view(2, 16)}, "flat, contiguous uint8"),
        ({"buffer": BYTES[:32].view(torch.int8)}, "flat, contiguous uint8"),
        ({"buffer": BYTES[1:]}, "starts at byte 1; expected a multiple of 4"),
        ({"buffer": bytes(32)}, "expected an ordinary tensor"),
        ({"shape": (2, -3)}, "expected a sequence of sizes"),
        ({"shape": (2**40, 2**40)}, "the limit is"),
        ({"data_type": "f24"}, "data_type is 'f24'"),
        ({"tag": "abc"}, "has 3 dimensions"),
        ({"dtype": torch.float16}, "without scales"),
        ({"scales": torch.ones(3)}, r"scales has shape \[3\]"),
        ({"scales": torch.ones(()), "dtype": torch.int8}, "stands for one of"),
        ({"zero_points": torch.tensor(1)}, "only integers"),
        ({"block": (1, 2)}, "no scales or zero points"),
    ],
)
def test_what_from_buffer_refuses(changes, message):
    with pytest.raises(dt.InvalidArguments, match=message):
        dt.Packed.from_buffer(**{"buffer": BYTES[:32], "shape": (2, 3), "data_type": "f32", "tag": "aB4b"} | changes)


def test_version_1_opens():
    stored, now = torch.load(STORED, weights_only=True), examples()
    assert [repr(each) for each in stored.values()] == [repr(each) for each in now.values()]
    assert torch.equal(values(stored["blocked"]), VALUES)
    assert torch.equal(values(stored["four bits"]), VALUES.clamp(-8, 7))
    assert torch.equal(values(stored["compensated"]), (VALUES / 2).round())
    assert torch.equal(stored["compensated"].buffer, now["compensated"].buffer)
    assert torch.equal(values(stored["scaled"]), (VALUES + 12) * torch.tensor([[0.5]] * 4 + [[2.0]]))
    assert (values(stored["quantized"]) - VALUES).abs().max() <= 0.51


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2 of its format, .* install a newer one"),
        ('"shape": [2,', '"shape": [3,', "buffer has 96 bytes; expected 144"),
        ('"tag"', '"gat"', "damaged"),
        ("}", "", "damaged"),
        ('"version": 1', '"version": 1, "scheme": "int3"', "the schemes are"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(old, new, message):
    packed = examples()["blocked"]
    packed._form = packed._form.replace(old, new)
    with pytest.raises(dt.InvalidArguments, match=message):
        torch.load(saved(packed), weights_only=True)


@pytest.mark.parametrize("form", [[1], "[1]", '"ab"', None])
def test_a_form_that_is_no_description_is_refused(form):
    with pytest.raises(dt.InvalidArguments, match="damaged"):
        dt.Packed(BYTES, form)


def test_a_scheme_needs_its_scales():
    packed = dt.quantize(torch.ones(1, 4, 4), "w8a8")
    with pytest.raises(dt.InvalidArguments, match="scheme w8a8 has them"):
        dt.Packed(packed.buffer, packed._form)


def test_a_transpose_never_keeps_old_scales():
    packed = dt.quantize(torch.randn(2, 8, 4), "int8")
    before = dt.reorder(packed.mT, out_dtype="f32")
    for owner in (packed, packed.mT):
        with pytest.raises(AttributeError, match="scales cannot be replaced"):
            owner.scales = owner.scales * 2
    packed.scales.mul_(2)
    assert torch.equal(dt.reorder(packed.mT, out_dtype="f32"), 2 * before)
    packed.scales.data = packed.scales * 2
    assert torch.equal(dt.reorder(packed.mT, out_dtype="f32"), 4 * before)
