"""Reorder's descriptor: dst = convert(chain(src_scales * (src - src_zero_points)) / dst_scales + dst_zero_points)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic

import torch
from typing_extensions import NamedTuple

from ..core import verbose
from ..core.chain import NO_CHAIN, Chain, EncodedChain, Step, describe_chain
from ..core.dispatch import Context
from ..core.errors import InvalidArguments
from ..core.spec import Spec, T
from ..core.types import data_type
from ..layout import tags
from ..layout.blocks import Blocks
from ..layout.form import Form
from ..layout.scales import check_block, fit_table
from .walk import Walk

FORM_SEPARATOR = ";"
TABLE_ARGUMENTS = ("src_scales", "dst_scales", "src_zero_points", "dst_zero_points")


class ReorderCall(NamedTuple, Generic[T]):
    src: T
    tag: str | None = None
    src_scales: T | None = None
    dst_scales: T | None = None
    src_zero_points: T | None = None
    dst_zero_points: T | None = None
    block: Sequence[int] | None = None
    chain: EncodedChain[T] = NO_CHAIN
    out_dtype: Annotated[torch.dtype | str | None, "ScalarType?"] = None
    forms: str = ""  # If any tensor is a buffer: the joined texts of the forms, or "", of dst, src and each operand.

    def inputs(self) -> list[T]:
        """In the order of the walk's operands."""
        before, after = (self.src, self.src_zero_points, self.src_scales), (self.dst_scales, self.dst_zero_points)
        return [tensor for tensor in (*before, *(self.chain.post_operands or ()), *after) if tensor is not None]


@dataclass(frozen=True)
class Reorder(Walk):
    """The steps' operands are src's zero points and scales, the post-ops', and dst's scales and zero points."""

    forms: tuple[Form | None, ...] = ()  # Of each operand: None for an ordinary tensor.
    attributes: str = ""

    def info(self) -> verbose.Info:
        tensors = _tensor("src", self.src, self.forms[1]), _tensor("dst", self.dst, self.forms[0])
        return verbose.Info(" ".join(tensors), verbose.dims(self.dst), self.attributes)


def describe_reorder(call: ReorderCall[Spec], context: Context) -> Reorder:
    src, tag, block, post_operands = call.src, call.tag, call.block, call.chain.post_operands or ()
    dst_form, src_form, *post_forms = _parse_forms(call.forms, 2 + len(post_operands))
    src = src_form.locate(src, "src") if src_form else src
    dst = _destination(context.out, dst_form, src, tag, call.out_dtype)
    located = [
        form.locate(spec, "post_operands") if form else spec
        for spec, form in zip(post_operands, post_forms, strict=True)
    ]
    chain = describe_chain(call.chain._replace(post_operands=located), dst)

    block, tables = check_block(block, src.ndim), {name: getattr(call, name) for name in TABLE_ARGUMENTS}
    if block and not any(tables.values()):
        raise InvalidArguments(f"block is {block}; there are no scales or zero points for it to describe")

    def operand(side: str, name: str, data: Spec, form: Form | None) -> tuple[Spec, Blocks] | None:
        table = tables[argument := f"{side}_{name}"]
        return table and fit_table(name, table, data, (form and form.block) or block, argument).as_operand(data)

    sub, mul = operand("src", "zero_points", src, src_form), operand("src", "scales", src, src_form)
    div, add = operand("dst", "scales", dst, dst_form), operand("dst", "zero_points", dst, dst_form)

    (before, before_blocks), (after, after_blocks) = _steps(sub=sub, mul=mul), _steps(div=div, add=add)
    if dst_form and dst_form.compensation and dst_form.compensation.scale_adjust != 1:
        before += (Step("binary", "mul", dst_form.compensation.scale_adjust, 1.0, scalar=True),)
    attributes = (
        verbose.attribute("scales", src0=mul and mul[0], dst=div and div[0]),
        verbose.attribute("zero-points", src0=sub and sub[0], dst=add and add[0]),
        verbose.post_ops(chain),
    )
    return Reorder(
        dst,
        src,
        (*before, *chain, *after),
        blocks=(*_blocks(dst_form, src_form), *before_blocks, *_blocks(*post_forms), *after_blocks),
        tables=dst_form.tables if dst_form else (),
        forms=(dst_form, src_form, *(None for _ in before_blocks), *post_forms, *(None for _ in after_blocks)),
        attributes=" ".join(filter(None, attributes)),
    )


def _parse_forms(forms: str, count: int) -> list[Form | None]:
    texts = forms.split(FORM_SEPARATOR) if forms else [""] * count
    if len(texts) != count:
        raise InvalidArguments(f"forms has {len(texts)} entries; expected {count}")
    return [Form.parse(text) if text else None for text in texts]


def _destination(
    out: Spec | None, form: Form | None, src: Spec, text: str | None, dtype: torch.dtype | str | None
) -> Spec:
    tag = tags.parse(text, src.ndim)
    if form:
        dst = form.locate(out or form.buffer(src.device), "out")
    elif tag.blocks and not out:
        raise InvalidArguments(f"tag is {text!r}; its result is a Packed, which only dnnl_torch.reorder returns")
    else:
        dst = out or Spec.dense(src.shape, data_type(dtype or src.type, "out_dtype"), src.device, tag.order)
    if out or form:
        dst.require_device(src.device, "out")
        if dst.shape != src.shape:
            raise InvalidArguments(f"out has shape {list(dst.shape)}; expected src's, {list(src.shape)}")
        if dtype is not None and data_type(dtype, "out_dtype") is not dst.type:
            raise InvalidArguments(f"out_dtype is {dtype}, and out has type {dst.type}; expected one type")
        if text is not None and not (form.tag == tag if form else _lies_in(dst, tag)):
            actual = f"tag {str(form.tag)!r}" if form else f"strides {list(dst.strides)}"
            raise InvalidArguments(f"tag is {text!r}, and out has {actual}; leave tag out, since out gives the layout")
    return dst


def _lies_in(spec: Spec, tag: tags.Tag) -> bool:
    strides = [spec.strides[dim] for dim in tag.order if spec.shape[dim] > 1]
    return not tag.blocks and strides == sorted(strides, reverse=True)


def _steps(**operands: tuple[Spec, Blocks] | None) -> tuple[Chain, list[Blocks]]:
    given = {alg: operand for alg, operand in operands.items() if operand}
    steps = tuple(Step("binary", alg, 0.0, 1.0, (spec,)) for alg, (spec, _) in given.items())
    return steps, [blocks for _, blocks in given.values()]


def _blocks(*forms: Form | None) -> list[Blocks]:
    return [form.blocks if form else () for form in forms]


def _tensor(name: str, spec: Spec, form: Form | None) -> str:
    """A tensor as oneDNN's verbose mode prints it."""
    if form is None:
        return verbose.tensor(name, spec)
    flags, extras = 0, ""
    if sums := form.compensation:
        adjust = sums.scale_adjust != 1 and sums.scale_adjust
        for bit, label, value in ((1, "s8m", sums.s8s8), (8, "zpm", sums.zero_point), (2, "sa", adjust)):
            flags, extras = (flags | bit, f"{extras}:{label}{value:g}") if value else (flags, extras)
    padded = "p" * (form.tag.padded(form.shape) != form.shape)
    return f"{name}:{form.type}:{padded}:blocked:{form.tag}::f{flags}{extras}"
