"""Published formats, an element at a time: random tensors in each, and the values that such tensors stand for."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.checkpoints import edit_config, edit_tensors, safetensors
from tests.layouts import F4_VALUES, spread
from tests.tiny_models import transformers

LINEARS = r"(_proj|_mqa|\.w\d)\.weight$"


class Published(NamedTuple):
    settings: dict
    draw: Callable  # (N, K) -> tensors, by their names within the module.
    decode: Callable  # tensors -> [N, K] in f32.


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def scales(*shape, dtype, bits=4):
    return ((1 + torch.rand(shape)) / 2 ** (bits + 2)).to(dtype)


def fields(packed, bits):
    """Of each word along the last dimension, lowest first."""
    shifts = torch.arange(0, packed.element_size() * 8, bits)
    return ((packed.long()[..., None] >> shifts) % 2**bits).flatten(-2)


def groups_of(inputs, size, shuffled=False):
    groups = torch.arange(inputs, dtype=torch.int32) // (size if size > 0 else inputs)
    return groups[torch.randperm(inputs)] if shuffled else groups


def gptq(bits=4, size=32, act_order=False, layout="gptq", sym=False):
    ones = 0 if layout == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101

    def draw(n, k):
        groups = groups_of(k, size, act_order)
        count = int(groups.max()) + 1
        zeros = words(count, n * bits // 32)
        if sym:
            zeros.fill_(0x77777777 if bits == 4 else 0x7F7F7F7F)
        table = scales(count, n, dtype=torch.float16, bits=bits)
        return {"qweight": words(k * bits // 32, n), "qzeros": zeros, "scales": table, "g_idx": groups}

    def decode(t):
        zeros, groups = fields((t["qzeros"].long() + ones).int(), bits), t["g_idx"].long()
        return (fields(t["qweight"].T, bits) - zeros[groups].T) * t["scales"][groups].T.float()

    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": act_order, "sym": sym}
    return Published(settings | {"checkpoint_format": layout}, draw, decode)


def awq(size=32, dtype=torch.float16):
    def draw(n, k):
        count = -(-k // size)
        return {"qweight": words(k, n // 8), "qzeros": words(count, n // 8), "scales": scales(count, n, dtype=dtype)}

    def decode(t):
        (k, _), n = t["qweight"].shape, torch.arange(t["scales"].shape[1])
        places, groups = n // 8 * 8 + torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])[n % 8], torch.arange(k) // size
        codes = fields(t["qweight"], 4) - fields(t["qzeros"], 4)[groups]
        return (codes[:, places] * t["scales"][groups].float()).T

    return Published({"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, draw, decode)


def compressed(layout, inputs=None, **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def packed_integers(bits=4, size=32, symmetric=True, act_order=False):
    def draw(n, k):
        count = -(-k // (size or k))
        tensors = {"weight_packed": words(n, k * bits // 32), "weight_shape": torch.tensor([n, k])}
        tensors |= {"weight_scale": scales(n, count, dtype=torch.bfloat16, bits=bits)}
        tensors |= {} if symmetric else {"weight_zero_point": words(n * bits // 32, count)}
        return tensors | ({"weight_g_idx": groups_of(k, size, True)} if act_order else {})

    def decode(t):
        groups = t.get("weight_g_idx", groups_of(int(t["weight_shape"][1]), size or -1)).long()
        zeros = 2 ** (bits - 1) if symmetric else fields(t["weight_zero_point"].T, bits).T[:, groups]
        return (fields(t["weight_packed"], bits) - zeros) * t["weight_scale"][:, groups].float()

    weights = {"num_bits": bits, "group_size": size, "symmetric": symmetric, "actorder": "group" if act_order else None}
    return Published(compressed("pack-quantized", **weights), draw, decode)


def whole_bytes(kind, block=(1, 1 << 20), **weights):
    """`block` is along N and K."""

    def draw(n, k):
        codes = torch.randint(-127, 128, (n, k)).to(torch.int8 if kind == "int" else torch.float8_e4m3fn)
        return {
            "weight": codes,
            "weight_scale": scales(-(-n // block[0]), -(-k // block[1]), dtype=torch.bfloat16, bits=8),
        }

    def decode(t):
        n, k = t["weight"].shape
        return t["weight"].float() * t["weight_scale"].float()[torch.arange(n) // block[0]][:, groups_of(k, block[1])]

    inputs = {"type": kind, "num_bits": 8, "dynamic": True}
    return Published(compressed(f"{kind}-quantized", inputs, type=kind, num_bits=8, **weights), draw, decode)


def f4(codes, table, size):
    return F4_VALUES[fields(codes, 4)].float() * spread(table, (len(codes), codes.shape[1] * 2), (1, size))


def nvfp4(settings, codes, second, unused, factor):
    def draw(n, k):
        table, shape = (1 + 400 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn), [1] * ("global" in second)
        tensors = {codes: words(n, k // 8).view(torch.uint8), "weight_scale": table, unused: torch.ones(shape)}
        return tensors | {second: factor((1 + torch.rand(shape)) / 6000)}

    return Published(settings, draw, lambda t: f4(t[codes], t["weight_scale"].float(), 16) * factor(t[second]))


def mxfp4():
    def draw(n, k):
        table = torch.randint(121, 124, (n, k // 32), dtype=torch.uint8)
        return {"weight_packed": words(n, k // 8).view(torch.uint8), "weight_scale": table}

    settings = compressed("mxfp4-pack-quantized", type="float", group_size=32)
    return Published(settings, draw, lambda t: f4(t["weight_packed"], 2.0 ** (t["weight_scale"] - 127.0), 32))


FORMATS = {
    "GPTQ": gptq(),
    "GPTQ with act-order": gptq(act_order=True),
    "GPTQ v2, a partial group": gptq(size=48, layout="gptq_v2"),
    "GPTQ by column": gptq(size=-1),
    "GPTQ 8 bits": gptq(8, sym=True),
    "GPTQ 8 bits with zero points and act-order": gptq(8, act_order=True),
    "AWQ": awq(),
    "AWQ in bf16": awq(64, torch.bfloat16),
    "W4A16": packed_integers(size=64),
    "W4A16 with zero points": packed_integers(symmetric=False),
    "W4A16 with act-order": packed_integers(act_order=True),
    "W8A16": packed_integers(8),
    "W8A16 by channel with zero points": packed_integers(8, None, symmetric=False),
    "W8A8": whole_bytes("int"),
    "FP8": whole_bytes("float"),
    "FP8 by tensor": whole_bytes("float", (1 << 20, 1 << 20)),
    "FP8 in blocks": whole_bytes("float", (64, 32), block_structure=[64, 32]),
    "MXFP4": mxfp4(),
    "NVFP4": nvfp4(
        compressed("nvfp4-pack-quantized", type="float", group_size=16),
        *("weight_packed", "weight_global_scale", "input_global_scale", torch.reciprocal),
    ),
    "ModelOpt": nvfp4(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "weight", "weight_scale_2", "input_scale", torch.clone
    ),
}


def write(model, folder, format, chosen=LINEARS, others=()):
    """Publish random weights of this model's sizes, and return a float model with the same values.

    `others` are pairs of a format and a pattern for names, which take their pick first.
    """
    model.save_pretrained(folder)
    floats, orders = {}, {}

    def quantize(tensors):
        floats.update(tensors)
        for key, weights in list(floats.items()):
            own = next((each for each, pattern in (*others, (format, chosen)) if re.search(pattern, key)), None)
            if own is None or weights.ndim != 2:
                continue
            module, drawn = key.removesuffix(".weight"), own.draw(*tensors.pop(key).shape)
            for name in drawn.keys() & {"g_idx", "weight_g_idx"}:  # Gate and up see the same inputs.
                inputs = re.sub(r"(gate_proj|up_proj|w1|w3)$", "", module), id(own)
                drawn[name] = orders.setdefault(inputs, drawn[name]).clone()
            tensors |= {f"{module}.{name}": tensor for name, tensor in drawn.items()}
            floats[key] = own.decode(drawn)

    edit_tensors(folder, quantize)
    edit_config(folder, settings=format.settings)
    return with_values(model.config, floats)


def decoded(folder, format):
    """The tensors of a float checkpoint with the same values."""
    modules = defaultdict(dict)
    for key, tensor in safetensors.load_file(folder / "model.safetensors").items():
        module, _, name = key.rpartition(".")
        modules[module][name] = tensor
    return {f"{name}.weight": format.decode(t) if len(t) > 1 else t["weight"] for name, t in modules.items()}


def with_values(config, tensors):
    config = type(config).from_dict({k: v for k, v in config.to_dict().items() if k != "quantization_config"})
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, experts_implementation="eager"
    )
