"""Reorder's descriptor: dst = convert(chain(src_scales * (src - src_zero_points)) / dst_scales + dst_zero_points)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..core import verbose
from ..core.chain import Chain, Step, describe_chain
from ..core.errors import InvalidArguments
from ..core.spec import Spec
from ..core.types import data_type
from ..layout import tags
from ..layout.blocks import Blocks
from ..layout.form import Form
from ..layout.scales import check_block, spread_scales, spread_zero_points
from .walk import Walk

FORM_SEPARATOR = ";"


@dataclass(frozen=True)
class Reorder(Walk):
    """The steps' operands are src's zero points and scales, the post-ops', and dst's scales and zero points."""

    forms: tuple[Form | None, ...] = ()  # Of each operand: None for an ordinary tensor.
    attributes: str = ""

    @functools.cached_property
    def storage(self) -> tuple[torch.dtype, ...]:
        """The dtype in which a plan takes each operand."""
        return tuple(operand.type.storage for operand in self.operands)

    def info(self) -> verbose.Info:
        tensors = _tensor("src", self.src, self.forms[1]), _tensor("dst", self.dst, self.forms[0])
        return verbose.Info(" ".join(tensors), verbose.dims(self.dst), self.attributes)


def describe(
    out: Spec | None,
    forms: str,
    src: Spec,
    tag: str | None = None,
    src_scales: Spec | None = None,
    dst_scales: Spec | None = None,
    src_zero_points: Spec | None = None,
    dst_zero_points: Spec | None = None,
    block: Sequence[int] | None = None,
    post_ops: str = "",
    post_operands: Sequence[Spec] | None = None,
    post_params: Sequence[float] | None = None,
    out_dtype: torch.dtype | str | None = None,
) -> Reorder:
    """`forms` has a text for dst, src and each post operand, or none. Where it is not "", the spec is a buffer's."""
    post_operands = post_operands or ()
    dst_form, src_form, *post_forms = _parse_forms(forms, 2 + len(post_operands))
    src = src_form.locate(src, "src") if src_form else src
    dst = _destination(out, dst_form, src, tag, out_dtype)
    located = [
        form.locate(spec, "post_operands") if form else spec
        for spec, form in zip(post_operands, post_forms, strict=True)
    ]
    chain = describe_chain(post_ops, located, post_params, dst)

    block = check_block(block, src.ndim)
    if block and not (src_scales or dst_scales or src_zero_points or dst_zero_points):
        raise InvalidArguments(f"block is {block}; there are no scales or zero points for it to describe")
    src_block, dst_block = ((form and form.block) or block for form in (src_form, dst_form))
    sub = src_zero_points and spread_zero_points(src_zero_points, src, src_block, "src_zero_points")
    mul = src_scales and spread_scales(src_scales, src, src_block, "src_scales")
    div = dst_scales and spread_scales(dst_scales, dst, dst_block, "dst_scales")
    add = dst_zero_points and spread_zero_points(dst_zero_points, dst, dst_block, "dst_zero_points")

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
