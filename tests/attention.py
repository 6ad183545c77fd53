"""Calls of `attend` and `rotate`, and their results in float64 by the plainest route."""

import math

import torch


def new_rotation(
    sequences=2, tokens=5, heads=3, key_heads=1, channels=32, width=None, dtype=torch.float32, device="cpu"
):
    """q, k, cos and sin as a model's attention makes them, but that no two entries of the tables are alike."""
    q, k = (torch.randn(sequences, tokens, n, channels).to(device, dtype).transpose(1, 2) for n in (heads, key_heads))
    angles = 6 * torch.rand(sequences, tokens, width or channels)
    return q, k, angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def rotated(x, cos, sin, half_tables=False):
    """The tables broadcast against x."""
    x, cos, sin = (tensor.cpu().double() for tensor in (x, cos, sin))
    if half_tables:
        cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = turning.chunk(2, -1)
    return torch.cat((turning * cos + torch.cat((-second, first), -1) * sin, rest), -1)


def new_step(
    sequences=2,
    heads=4,
    key_heads=2,
    channels=32,
    capacity=80,
    position=70,
    width=None,
    norm=None,
    sinks=False,
    padding=None,
    dtype=torch.float32,
    device="cpu",
    **options,
):
    """The arguments of `attend`, by name, with NaN in each slot that is out of sight or yet to be written.

    `norm` is "head" or "all", and `padding` has the slots that are masked for each sequence.
    """
    angles = 6 * torch.rand(sequences, width or channels)
    keys, values = torch.randn(2, sequences, key_heads, capacity, channels)
    floats = {"qkv": torch.randn(sequences, (heads + 2 * key_heads) * channels), "keys": keys, "values": values}
    floats |= {"cos": angles.cos(), "sin": angles.sin()}
    for name, count in [("q_norm", heads), ("k_norm", key_heads)] if norm else []:
        floats[name] = 0.5 + torch.rand(channels * (count if norm == "all" else 1))
    if sinks:
        floats["sinks"] = 3 * torch.randn(heads)
    mask = torch.ones(sequences, capacity, dtype=torch.bool)
    for row, slots in zip(mask, padding or (), strict=False):
        row[list(slots)] = False
    junk = ~mask
    junk[:, position:] = junk[:, : max(position + 1 - options.get("window", capacity), 0)] = True
    for cache in keys, values:
        cache.masked_fill_(junk[:, None, :, None], math.nan)
    step = {name: tensor.to(device, dtype, copy=True) for name, tensor in floats.items()}
    step |= {"mask": mask.to(device)} if padding else {}
    return (
        step | {"position": torch.tensor([position], device=device), "heads": heads, "scale": channels**-0.5} | options
    )


def attended(qkv, keys, values, position, cos, sin, heads, scale, eps=1e-6, half_tables=False, **options):
    """The result, and the keys and values afterwards."""
    keys, values = (cache.to("cpu", torch.float64, copy=True) for cache in (keys, values))
    (sequences, key_heads, _, channels), position = keys.shape, int(position)

    def prepared(x, norm=None):
        if norm is not None:
            x = torch.rms_norm(x.reshape(sequences, -1, len(norm)), norm.shape, norm.cpu().double(), eps)
        clip = options.get("clip", math.inf)
        return x.clamp(-clip, clip).reshape(sequences, -1, channels)

    q, k, v = qkv.cpu().double().split([n * channels for n in (heads, key_heads, key_heads)], 1)
    q = rotated(prepared(q, options.get("q_norm")), cos[:, None], sin[:, None], half_tables)
    keys[:, :, position] = rotated(prepared(k, options.get("k_norm")), cos[:, None], sin[:, None], half_tables)
    values[:, :, position] = prepared(v)

    slots = torch.arange(position + 1)[-options.get("window", position + 1) :]
    sinks = options.get("sinks", torch.full((heads,), -math.inf)).cpu().double()
    result = torch.empty_like(q)
    for b in range(sequences):
        seen = slots[options["mask"][b].cpu()[slots]] if "mask" in options else slots
        for head in range(heads):
            k, v = (cache[b, head * key_heads // heads, seen] for cache in (keys, values))
            result[b, head] = torch.cat((k @ q[b, head] * scale, sinks[head, None])).softmax(0)[:-1] @ v
    return result.flatten(1), keys, values
