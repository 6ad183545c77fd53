"""oneDNN's layouts and codes, worked out without the package: an oracle for reorder, Packed and quantize."""

import math
import re

import torch
from hypothesis import strategies as st

import dnnl_torch as dt

LETTERS = "abcdefghijkl"
F4_VALUES = torch.tensor([sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
JUNK, GUARD = 0xA5, 64


def laid_out(tensor, tag):
    """A logical tensor's elements as they lie in a buffer with a letter tag, zeros in the padding."""
    blocks = [(LETTERS.index(letter), int(size)) for size, letter in re.findall(r"(\d+)(\w)", tag)]
    sizes = [[size for dim, size in blocks if dim == each] for each in range(tensor.ndim)]
    digits = [[math.ceil(full / math.prod(own)), *own] for full, own in zip(tensor.shape, sizes, strict=True)]
    padded = tensor.new_zeros([math.prod(own) for own in digits])
    padded[tuple(map(slice, tensor.shape))] = tensor
    first = [sum(map(len, digits[:dim])) for dim in range(tensor.ndim)]
    axes = [first[LETTERS.index(letter)] for letter in tag[: tensor.ndim].lower()]
    axes += [first[dim] + sum(each == dim for each, _ in blocks[: i + 1]) for i, (dim, _) in enumerate(blocks)]
    return padded.reshape([size for own in digits for size in own]).permute(axes).flatten().contiguous()


def bytes_of(result):
    """The memory of a dense result."""
    if isinstance(result, dt.Packed):
        return result.buffer.cpu()
    return result.as_strided((result.numel(),), (1,)).cpu().view(torch.uint8)


def nibbles(codes):
    """Two codes to a byte, the first in the low half."""
    pairs = torch.nn.functional.pad(codes.to(torch.uint8) & 15, (0, len(codes) % 2)).view(-1, 2)
    return pairs[:, 0] | pairs[:, 1] << 4


def spread(table, shape, block):
    """Scales or zero points for blocks of the last two dimensions, with an entry for each element."""
    for dim, size in zip((-2, -1), block, strict=True):
        table = table.repeat_interleave(size, dim).narrow(dim, 0, shape[dim])
    return table


def guarded(shape, data_type, tag, nbytes, device, **options):
    """A Packed full of junk, and a function that says whether the bytes around it are untouched."""
    memory = torch.full((nbytes + 2 * GUARD,), JUNK, dtype=torch.uint8, device=device)
    packed = dt.Packed.from_buffer(memory[GUARD:-GUARD], shape, data_type, tag, **options)
    return packed, lambda: bool((memory[:GUARD] == JUNK).all() and (memory[-GUARD:] == JUNK).all())


@st.composite
def tags(draw, ndim, sizes=(2, 3, 4, 8, 16), most=3):
    blocks = draw(st.lists(st.tuples(st.sampled_from(sizes), st.sampled_from(LETTERS[:ndim])), max_size=most))
    blocked = {letter for _, letter in blocks}
    outer = (letter.upper() if letter in blocked else letter for letter in draw(st.permutations(LETTERS[:ndim])))
    return "".join(outer) + "".join(f"{size}{letter}" for size, letter in blocks)


@st.composite
def reorders(draw, largest=20):
    """A shape, and two tags for it."""
    ndim = draw(st.integers(1, 4))
    shape = draw(st.tuples(*[st.integers(1, largest if ndim < 4 else 7)] * ndim))
    return shape, draw(tags(ndim)), draw(tags(ndim))
