"""What grouped_gemm and moe refuse, and in which words."""

import contextlib
import pickle
import re

import numpy as np
import pytest
import torch

import dnnl_torch as dt
from dnnl_torch import post
from tests.products import ends, layer, small

S8 = torch.int8


def huge(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def gemm():
    return {"src": small(6, 8), "weights": small(2, 8, 4), "offsets": ends([2, 4])}


GEMM = [  # What replaces a valid call's arguments, and part of the message.
    ({"src": None}, "src is None; expected a tensor"),
    ({"src": [[1.0] * 8]}, "; expected a tensor"),
    ({"src": small(2, 3, 8)}, "src has shape [2, 3, 8]; expected [M, K]"),
    ({"src": small(6, 8) > 0}, "src has type boolean"),
    ({"src": small(6, 8).to(torch.complex64)}, "torch.complex64; expected one of"),
    ({"src": small(6, 8).to_sparse()}, "sparse or nested"),
    ({"src": huge(2**30 + 1, 8)}, "the limit is 1073741824 in each dimension"),
    ({"weights": small(8)}, "weights has shape [8]; expected [G, K, N]"),
    (
        {"weights": small(2, 4, 8)},
        "expected K = 8 rows, as src has shape [6, 8]. Pass weights stacked from nn.Linear as weights.mT",
    ),
    ({"weights": small(2, 8, 4, device="meta")}, "weights is on meta; expected cpu"),
    ({"weights": freed(small(2, 8, 4))}, "its storage was freed"),
    ({"weights": freed(small(3, 8, 4)[1:])}, "its storage was freed"),
    ({"weights": small(0, 8, 4), "offsets": ends([])}, "there are 0 groups"),
    ({"weights": huge(2**16, 8, 4), "offsets": huge(2**16, dtype=torch.int32)}, "the limit of 65535"),
    ({"offsets": [2, 6]}, "offsets is a list; expected a tensor"),
    (
        {"offsets": ends([0, 2, 4])},
        "offsets has shape [3]; expected a running end for each of the weights' groups, [G] = [2]",
    ),
    ({"offsets": ends([2, 4]).float()}, "offsets has type f32; expected int32 or int64"),
    ({"bias": small(4)}, "bias has shape [4]; expected [G, N] = [2, 4]"),
    ({"bias": 1.0}, "bias is 1.0; expected a tensor"),
    ({"src_scales": 0.5}, "src_scales is 0.5; expected a tensor"),
    ({"src_scales": small(5)}, "src_scales has shape [5]; expected [], [6], or a count of blocks"),
    ({"src_scales": small(6, 2)}, "along with src_block, as sizes are never guessed"),
    ({"src_scales": small(6, 2), "src_block": (1, 3)}, "[6, 3] for src_block=(1, 3)"),
    ({"src_scales": small(6, 2), "src_block": (1, 0)}, "src_block is (1, 0); expected two positive sizes"),
    ({"src_scales": small(6, 2), "src_block": 4}, "src_block is 4; expected two positive sizes"),
    ({"src_scales": small(6, 1), "src_block": (1, 2**70)}, "the limit"),
    ({"weight_block": (4, 1)}, "expected weight_scales or weight_zero_points with it"),
    ({"weight_scales": small(2, 4, dtype=S8)}, "weight_scales has type s8; expected a float type"),
    ({"weight_zero_points": small(2, 4, dtype=S8)}, "is given for f32 data; only integers have zero points"),
    ({"weights": small(2, 8, 4, dtype=S8), "weight_zero_points": small(2, 4)}, "expected an integer type"),
    ({"weights": dt.quantize(small(2, 8, 4), "int8"), "weight_scales": small(2, 4)}, "a Packed that has its own"),
    ({"weights": small(8, 4), "bias": small(2, 4)}, "bias is given; with 2-D weights the offsets cut K"),
    ({"post_ops": ["relu"]}, "expected a list of entries made by dnnl_torch.post"),
    ({"post_ops": [post.eltwise("relu")] * 33}, "post_ops has 33 entries; the limit is 32"),
    ({"post_ops": [post.binary("mul", small(2, 1))]}, "has shape [2, 1], which does not broadcast to [6, 4]"),
    ({"post_ops": [post.binary("mul", small(6, 1), per_group=True)]}, "does not broadcast to [2, 4]"),
    ({"out_dtype": "f31"}, "out_dtype is 'f31'; expected one of f16, bf16, f32"),
    ({"out_dtype": "s4"}, "out_dtype is s4"),
    ({"out_dtype": "e8m0"}, "e8m0"),
]


def taking(way):
    """Under any mode, such as a default device, a call passes through PyTorch's dispatcher."""
    return torch.device("cpu") if way == "dispatcher" else contextlib.nullcontext()


def ids(cases):
    return ["+".join(changes) for changes, _ in cases]


@pytest.mark.parametrize(("changes", "message"), GEMM, ids=ids(GEMM))
@pytest.mark.parametrize("way", ["plain", "out", "dispatcher"])
def test_grouped_gemm(changes, message, way):
    arguments = gemm() | ({"out": torch.full((6, 4), 7.0)} if way == "out" else {})
    dt.grouped_gemm(**arguments).fill_(7)
    if way == "out" and changes.keys() & {"out_dtype"}:
        message = "out_dtype"
    with taking(way), pytest.raises(dt.InvalidArguments, match=re.escape(message)):
        dt.grouped_gemm(**arguments | changes)
    assert way != "out" or (arguments["out"] == 7).all()


OUT = {
    "out has shape [6, 5]; expected the result's = [6, 8]": lambda src: torch.empty(6, 5),
    "out is 'here'; expected a tensor": lambda src: "here",
    "out is on meta; expected cpu": lambda src: torch.empty(6, 8, device="meta"),
    "so it overlaps itself": lambda src: torch.empty(8).expand(6, 8),
    "out overlaps src; expected it to be apart from it": lambda src: src,
    "out requires grad": lambda src: torch.empty(6, 8, requires_grad=True),
    "out was made under inference_mode": torch.inference_mode()(lambda src: torch.empty(6, 8)),
}


@pytest.mark.parametrize("message", OUT)
def test_out(message):
    arguments = gemm() | {"weights": small(2, 8, 8)}
    dt.grouped_gemm(**arguments, out=torch.empty(6, 8))
    with pytest.raises(dt.InvalidArguments, match=re.escape(message)):
        dt.grouped_gemm(**arguments, out=OUT[message](arguments["src"]))


def test_out_may_not_be_an_operand_that_is_read_by_group():
    out = small(2, 4)
    with pytest.raises(dt.InvalidArguments, match="out overlaps tensor 0 of post_ops"):
        dt.grouped_gemm(
            small(2, 8), small(2, 8, 4), ends([0, 2]), post_ops=[post.binary("add", out, per_group=True)], out=out
        )


MOE = [  # T, k, G, H, I are 5, 2, 3, 8, 6.
    ({"hidden": small(1, 5, 8)}, "hidden has shape [1, 5, 8]; expected [T, H]"),
    ({"hidden": small(5, 8, dtype=S8)}, "hidden has type s8; expected f32, bf16, f16 or f64"),
    ({"hidden": None}, "hidden is None; expected a tensor"),
    ({"gate_up": small(3, 12, 8)}, "Pass weights stacked from nn.Linear as gate_up.mT"),
    ({"gate_up": small(3, 8, 11)}, "with an even last size"),
    ({"gate_up": small(3, 8, 12, dtype=S8)}, "or a Packed"),
    (
        {"down": small(3, 8, 6)},
        "down has shape [3, 8, 6]; expected [G, I, H] = [3, 6, 8]. Pass weights stacked from nn.Linear as down.mT",
    ),
    ({"down": small(2, 6, 8)}, "expected [G, I, H] = [3, 6, 8]"),
    ({"down": dt.quantize(small(3, 8, 6), "int4")}, "as down.mT"),
    ({"gate_up": huge(2**16, 8, 12), "down": huge(2**16, 6, 8)}, "the limit of 65535"),
    ({"expert_ids": small(5, 2)}, "expert_ids has type f32; expected int32 or int64"),
    ({"expert_ids": small(10, dtype=torch.int64)}, "expert_ids has shape [10]; expected [T, k]"),
    ({"expert_ids": small(4, 2, dtype=torch.int64)}, "expected [T, k] = [5, 2]"),
    ({"expert_ids": huge(5, 2**28, dtype=torch.int64), "expert_weights": huge(5, 2**28)}, "the limit is 1073741823"),
    (
        {"hidden": huge(2**31, 8), "expert_ids": huge(2**31, 0, dtype=torch.int64), "expert_weights": huge(2**31, 0)},
        "hidden has shape [2147483648, 8]; the limit is",
    ),
    ({"expert_weights": small(5, 3)}, "expert_weights has shape [5, 3]; expected [T, k] = [5, 2]"),
    ({"expert_weights": small(5, 2, device="meta")}, "expert_weights is on meta; expected cpu"),
    ({"gate_up_bias": small(3, 6)}, "gate_up_bias has shape [3, 6]; expected a row for each expert"),
    ({"down_bias": small(8)}, "down_bias has shape [8]"),
    ({"activation": "swiggle"}, "expected an Activation or one of swiglu, geglu, reglu, swiglu_oai, gelu"),
    ({"activation": torch.nn.SiLU()}, "activation is SiLU(); expected an Activation"),
    ({"activation": "relu"}, "the gated forms of silu, gelu and relu are swiglu, geglu and reglu"),
    ({"activation": "relu", "interleaved": True}, "only a gated activation uses it"),
    ({"interleaved": "no"}, "interleaved is 'no'; expected True or False"),
]


@pytest.mark.parametrize(("changes", "message"), MOE, ids=ids(MOE))
@pytest.mark.parametrize("way", ["plain", "training", "dispatcher"])
def test_moe(changes, message, way):
    arguments = layer(5, 2, 3, 8, 6)
    arguments["gate_up"].requires_grad_(way == "training")
    dt.moe(**arguments)
    with taking(way), pytest.raises(dt.InvalidArguments, match=re.escape(message)):
        dt.moe(**arguments | changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alg": "swiglu"}, "swiglu"),
        ({"alg": "relu2"}, "it needs gated=False"),
        ({"limit": -1}, "limit is -1; expected a positive number"),
        ({"up_offset": float("nan")}, "up_offset is nan; expected a finite number"),
        ({"gated": False, "limit": 7}, "only a gated activation uses it"),
    ],
)
def test_activation(options, message):
    with pytest.raises(dt.InvalidArguments, match=message):
        dt.Activation(**{"alg": "silu"} | options)


def test_names_in_any_letter_case_and_blocks_in_lists():
    tensors, arguments, scales = layer(5, 2, 3, 8, 6), gemm(), small(6, 2)
    assert torch.equal(dt.moe(**tensors, activation=" SwiGLU\n"), dt.moe(**tensors))
    results = (dt.grouped_gemm(**arguments, src_scales=scales, src_block=kind((1, 4))) for kind in (list, torch.Size))
    assert torch.equal(*results)


def test_blocks_may_hold_numpy_s_integers():
    arguments, scales, block = gemm(), small(6, 2), tuple(np.array([1, 4]))
    scaled = dt.reorder(arguments["src"], src_scales=scales, block=block)
    result = dt.grouped_gemm(**arguments, src_scales=scales, src_block=block)
    assert torch.equal(result, dt.grouped_gemm(**arguments | {"src": scaled}))


def test_an_activation_takes_numpy_s_numbers_and_is_saved_by_its_public_name(tmp_path):
    activation = dt.Activation("swish", np.float32(1.5), limit=np.int64(7), up_offset=np.float32(1))
    saved = pickle.dumps(activation)
    assert pickle.loads(saved) == dt.Activation("swish", 1.5, limit=7.0, up_offset=1.0)
    assert b"core" not in saved and b"numpy" not in saved
    torch.save(activation, tmp_path / "settings.pt")
    assert torch.load(tmp_path / "settings.pt", weights_only=True) == activation
