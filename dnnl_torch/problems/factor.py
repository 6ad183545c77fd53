"""One side of a product: its data, which may be a `Packed`'s buffer, with its scales and zero points."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..layout.form import Form
from ..layout.scales import check_block, scale_type
from ..layout.tags import Tag
from .products import Dynamic, Factor

Block = tuple[int, int]

MAX_SIZE = 2**30
"""Of one dimension. Kernels count along each in 32 bits, and address elements in 64."""


def multiplied_as(form: Form) -> Form:
    """`form` itself if a `Factor` can describe it, and otherwise the form of the copy that is multiplied instead."""
    ndim = len(form.shape)
    if not form.tag.blocks and not (form.type.bits == 4 and ndim == 3 and form.tag.order[0]):
        return form
    return Form(form.shape, form.type, Tag((0, 2, 1) if ndim == 3 else tuple(range(ndim))))


def locate(given: Spec, form: str, argument: str) -> tuple[Spec, Block | None, Dynamic | None]:
    """The logical tensor, and what a `Packed` says of its scales and of the activations that meet it."""
    if not form:
        return given, None, None
    stored = Form.parse(form)
    data = stored.locate(given, argument)
    if (plain := multiplied_as(stored)) is not stored:
        data = plain.locate(plain.buffer(given.device), argument)
    return data, stored.block, stored.dynamic


def describe_factor(
    name: str, data: Spec, scales: Spec | None, zero_points: Spec | None, block: Sequence[int] | None
) -> Factor:
    """`name` is the prefix of the arguments that errors speak of."""
    block = check_block(block, data.ndim, f"{name}_block", MAX_SIZE)
    if block and scales is None and zero_points is None:
        raise InvalidArguments(f"{name}_block is {block}; expected {name}_scales or {name}_zero_points with it")
    factor = Factor(data)
    if scales is not None:
        if not (scales := scale_type(scales)).type.is_float:
            raise InvalidArguments(f"{name}_scales has type {scales.type}; expected a float type, or uint8 for e8m0")
        scales, scale_block = _spread(scales, data, block, f"{name}_scales", f"{name}_block")
        factor = factor._replace(scales=scales, scale_block=scale_block)
    if zero_points is not None:
        if zero_points.type.kind != "int":
            raise InvalidArguments(f"{name}_zero_points has type {zero_points.type}; expected an integer type")
        if data.type.is_float:
            raise InvalidArguments(f"{name}_zero_points is given for {data.type} data; only integers take them")
        zero_points, zero_block = _spread(zero_points, data, block, f"{name}_zero_points", f"{name}_block")
        factor = factor._replace(zero_points=zero_points, zero_point_block=zero_block)
    return factor


def _spread(given: Spec, data: Spec, block: Sequence[int] | None, name: str, block_name: str) -> tuple[Spec, Block]:
    """Scales or zero points in data's rank, and their block. Where they repeat: data's size, stride 0 and block 1."""
    shape, strides = list(given.shape), list(given.strides)
    if given.ndim == 0:
        return given.broadcast_to(data.shape, name), (1, 1)
    blocks = [1] * data.ndim
    if given.ndim == data.ndim - 1:  # Only K is missing, and it is dimension 1 of both src and weights.
        shape.insert(1, 1)
        strides.insert(1, 0)
    elif block is not None:
        blocks[-2:] = block
    counts = [(size + step - 1) // step for size, step in zip(data.shape, blocks, strict=True)]
    if len(shape) != data.ndim or any(
        have != full and have != count and have != 1
        for have, full, count in zip(shape, data.shape, counts, strict=True)
    ):
        plain = [*data.shape[:1], *data.shape[2:]]
        blocked = f"{counts} for {block_name}={block}" if block and given.ndim == data.ndim else None
        raise InvalidArguments(
            f"{name} has shape {list(given.shape)}; expected [], {plain}, or "
            + (blocked or f"a count of blocks in {data.ndim}-D along with {block_name}, as sizes are never guessed")
        )
    for dim, count in enumerate(shape):
        if count == 1:
            shape[dim], strides[dim], blocks[dim] = data.shape[dim], 0, 1
        elif count == data.shape[dim]:
            blocks[dim] = 1
    return given._replace(shape=tuple(shape), strides=tuple(strides)), (blocks[-2], blocks[-1])
