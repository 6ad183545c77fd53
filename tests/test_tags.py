"""The grammar of tags, and the loop nests that the planner makes of them."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnl_torch as dt
from dnnl_torch.core.types import S32
from dnnl_torch.layout import nest, tags
from dnnl_torch.layout.nest import Loop
from tests import layouts

SEEDED = settings(derandomize=True, deadline=None, database=None)

NAMES = """
    x=a nc=ab cn=ba io=ba tnc=abc ntc=bac ncw=abc nwc=acb nchw=abcd nhwc=acdb chwn=bcda ncdhw=abcde ndhwc=acdeb
    nChw8c=aBcd8b nChw16c=aBcd16b nCdhw16c=aBcde16b NChw16n16c=ABcd16a16b oihw=abcd hwio=cdba ohwi=acdb dhwio=cdeba
    Ohwi16o=Acdb16a OIhw16i16o=ABcd16b16a OIhw4i16o4i=ABcd4b16a4b OI16i64o4i=AB16b64a4b goiw=abcd goihw=abcde
    hwigo=decab Goihw16g=Abcde16a gOIhw16i16o=aBCde16c16b gOIhw4i16o4i=aBCde4c16b4c gOIdhw8o16i2o=aBCdef8b16c2b
    ldigo=abcde ldgoi=abdec ldgOi32o=abdEc32e
"""


@pytest.mark.parametrize(("name", "letters"), [pair.split("=") for pair in NAMES.split()])
def test_names_are_read_by_rule(name, letters):
    ndim = len(re.match("[A-Za-z]+", letters)[0])
    assert str(tags.parse(name, ndim)) == str(tags.parse(f" {letters}\r\n", ndim)) == letters


@pytest.mark.parametrize(
    ("tag", "position", "cause"),
    [
        ("", 1, "has 0 dimensions"),
        ("abc", 4, "has 3 dimensions, and the tensor has 4"),
        ("abcde", 5, "has 5 dimensions"),
        ("abbd", 3, "'b' comes twice"),
        ("nchq", 4, "'q' is not one of the dimensions 'nchw'"),
        ("ab-cd", 3, "neither a letter nor a block size"),
        ("NHWC", 1, "'N' is a capital, so a block such as '16n' must follow"),
        ("nchw16c", 2, "'c' has a block, so it must be a capital"),
        ("aBcd16", 7, "expected the blocked dimension"),
        ("aBcd16B", 7, "expected the blocked dimension"),
        ("aBcd16e", 7, "one of 'abcd'"),
        ("aBcd0b", 5, "from 1 up"),
        ("aBcd8bb", 7, "expected a block size"),
        ("aBcd\N{ARABIC-INDIC DIGIT EIGHT}b", 5, "neither a letter nor a block size"),
        ("aBcd" + "2b" * 13, 29, "the limit is 12 blocks"),
        pytest.param("aBcd" + "9" * 5000 + "b", 5, "pass the limit", id="thousands of digits"),
    ],
)
def test_an_error_points_at_the_character_and_shows_a_valid_tag(tag, position, cause):
    with pytest.raises(dt.InvalidArguments) as refusal:
        dt.reorder(torch.ones(1, 2, 3, 4), tag)
    first, shown, caret, example = str(refusal.value).split("\n")
    assert f"at character {position}: " in first and cause in first
    assert shown[caret.index("^") :][:1] == tag[position - 1 :][:1]
    assert example == "A tag of 4 dimensions looks like 'abcd' or 'aBcd16b'"


@settings(SEEDED, max_examples=400)
@given(st.data(), st.integers(1, 5))
def test_fuzzed_text_is_a_tag_or_a_clear_error(data, ndim):
    text = data.draw(layouts.tags(ndim))
    assert str(tags.parse(text, ndim)) == text
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 3))
    text = text[:start] + data.draw(st.text("abcdABCnhwoiOI0126 \n", max_size=3) | st.text()) + text[start + length :]
    try:
        tag = tags.parse(text, ndim)
    except dt.InvalidArguments as error:
        assert all(tags.parse(example, ndim) for example in re.findall("'(.*?)'", str(error).split("\n")[-1]))
        assert len(str(error).split("\n")) == 4
    else:
        assert sorted(tag.order) == list(range(ndim)) and tags.parse(str(tag), ndim) == tag


def plan(shape, source, tag):
    return nest.plan(
        *zip(*(tags.parse(each, len(shape)).lay_out(shape, S32, None) for each in (tag, source)), strict=True)
    )


def addresses(loops, operand, start):
    counters = (torch.arange(loop.count) * loop.strides[operand] for loop in loops)
    return start + torch.cartesian_prod(*counters).sum(1)


@settings(SEEDED, max_examples=150)
@given(layouts.reorders())
def test_the_nests_write_each_element_once(case):
    shape, source, tag = case
    numbers = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
    src, expected = layouts.laid_out(numbers, source), layouts.laid_out(numbers, tag)
    if len(nests := plan(*case)) > nest.MAX_NESTS:
        return
    dst = torch.full_like(expected, -1)
    for loops, offsets, padding, _ in nests:
        dst[addresses(loops, 0, offsets[0])] = src[addresses(loops, 1, offsets[1])]
        dst[
            addresses(
                [Loop(padding, loops[0].strides), *loops[1:]], 0, offsets[0] + loops[0].count * loops[0].strides[0]
            )
        ] = 0
    assert torch.equal(dst, expected) and sum(each.size for each in nests) == len(expected)


@pytest.mark.parametrize(
    ("shape", "source", "tag", "counts", "transposed"),
    [
        ((2, 3, 4, 5), "acdb", "acdb", [120, 1], False),
        ((2, 3, 4, 5), "abcd", "acdb", [3, 20, 2], True),
        ((2, 3, 4, 5), "abcd", "dcba", [2, 5, 3, 4], True),
        ((2, 3, 4, 5), "abcd", "bacd", [20, 2, 3], False),
        ((2, 32, 4, 5), "abcd", "aBcd16b", [16, 20, 4], True),
        ((2, 3, 4, 5), "abcd", "aBcd16b", [3, 20, 2], True),
        ((2, 32, 4, 5), "aBcd16b", "aBcd8b", [8, 20, 2, 4], False),
    ],
)
def test_loops_are_sorted_merged_and_moved(shape, source, tag, counts, transposed):
    (only,) = plan(shape, source, tag)
    assert [loop.count for loop in only.loops] == counts and only.transposed == transposed


def test_blocks_that_do_not_divide_need_few_nests_however_long_the_dimension():
    assert len(plan((96 * 10**6, 2, 3, 3), "Acdb48a", "Acdb32a")) == 4


def test_blocks_that_need_too_many_nests_run_on_the_reference():
    x = torch.randn(70, 70)
    src = dt.reorder(x, "AB7a11b")
    assert dt.explain(dt.reorder, src, "AB11a7b").impl.startswith("ref")
    assert torch.equal(dt.reorder(src, "AB11a7b").buffer.view(torch.float32), layouts.laid_out(x, "AB11a7b"))


def test_explain_prints_the_nest():
    options = {"dst_scales": torch.ones(2, 1, 1), "out_dtype": "s8", "compensation": dt.Compensation(s8s8=1)}
    lines = [
        " ".join(line.split())
        for line in str(dt.explain(dt.reorder, torch.ones(2, 3, 5), "aBc4b", **options)).split("\n")
    ]
    assert "dst:s8:p:blocked:aBc4b::f1:s8m1" in lines[0]
    assert lines[-8:] == [
        *("transpose dst src div", "for 2 20 15 1", "for 5 4 1 0", "for 3 1 5 0", "1 zeros 1"),
        *("table of -128 * sum, at byte 40", "for 2 20", "sum 20 1"),
    ]
