"""In which type two factors are multiplied, and at which stage each one's scales are applied."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ....core.errors import Reason
from ....core.spec import Spec
from ....core.types import BF16, E4M3, E5M2, E8M0, F4, F32, FLOATS, S4, S8, S32, U4, U8, DataType
from ....formats.format import WHOLE
from ....problems.factor import Factor
from .. import device
from .product import Product, Tile

FP8 = (E4M3, E5M2)
_FACTORS = (*FLOATS, *FP8, S8, U8, S4, U4, F4)
_RESULTS = (*FLOATS, *FP8, S8, U8, S32)
_SCALES = (*FLOATS, *FP8, E8M0, S8)
MAX_GROUPS_IN_A_BLOCK = 8192  # A block holds a count for each group in its registers.
SHALLOWEST_STEP = 32  # The depth of one 8-bit instruction.
_EXACT_DEPTH = 1 << 16  # Sums of this many 8-bit products cannot overflow s32.

_PTX_DECODERS: dict[tuple[DataType, DataType | None, DataType | None], str] = {
    (S8, None, None): "s8_to_bf16",
    **{(U4, scales, U8): "nibbles_to_bf16" for scales in (BF16, E8M0)},
    **{(F4, scales, None): "nibbles_to_bf16" for scales in (BF16, E8M0)},
}
"""The fast readers of decode.py, by a format's types: of the codes, of scales that vary along K, and of zero points."""


@dataclass(frozen=True)
class TableBlock:
    """How many indices share an entry of a table."""

    outer: int
    inner: int


@dataclass(frozen=True)
class Side:
    """A factor as device code sees it: rows of src or columns of the weights are `outer`, and K is `inner`."""

    stored: str  # The type's name.
    stored_scales: str  # That of the scales', or "".
    paired: bool  # Two codes to a byte.
    k_major: bool
    decoder: str  # Of decode.py or words.py. `triton:quantized` has its own, and alone takes "nibbles_to_s8".
    scaled: str  # "decode", after each "step" of K, at the "finish", or "".
    scale_block: TableBlock
    zero_block: TableBlock
    has_further: bool  # Whether there are second scales or float offsets, which go with the next three.
    second_block: TableBlock
    offset_block: TableBlock
    offset_scale_block: TableBlock

    @property
    def k_inner(self) -> bool:
        """Codes are decoded along the way that they lie."""
        return self.k_major or self.decoder == "none"

    @property
    def across(self) -> Side:
        blocks = {name: each for name, each in vars(self).items() if isinstance(each, TableBlock)}
        return dataclasses.replace(self, **{name: TableBlock(each.inner, each.outer) for name, each in blocks.items()})  # type: ignore[arg-type]


class Arithmetic(NamedTuple):
    operand: DataType
    src: Side
    weights: Side

    @property
    def step_limit(self) -> int:
        """The deepest step that stays within a block of scales."""
        blocks = [side.scale_block.inner for side in (self.src, self.weights) if side.scaled == "step"]
        return min((block & -block for block in blocks), default=WHOLE)

    @property
    def scales_steps(self) -> bool:
        return self.step_limit < WHOLE

    @property
    def decodes(self) -> bool:
        return self.src.decoder != "none" or self.weights.decoder != "none"


def _block(entries: Spec | None, block: tuple[int, int]) -> TableBlock:
    strides = entries.strides[-2:] if entries else (0, 0)
    return TableBlock(*(size if stride else WHOLE for size, stride in zip(block, strides, strict=True)))


def _scale_depth(factor: Factor) -> int:
    return _block(factor.scales, factor.scales_block).inner


def _k_major(data: Spec) -> bool:
    return data.strides[-1] == 1 and (data.shape[-1] > 1 or data.strides[-2] != 1)


def _multiplies_as_stored(p: Product, factors: tuple[Factor, Factor]) -> bool:
    src, weights = (factor.data.type for factor in factors)
    integers = src in (S8, U8) and weights is S8 and p.sizes.k <= _EXACT_DEPTH
    return (integers or (src in FP8 and weights in FP8) or (src is weights and src in FLOATS)) and all(
        not (factor.zero_points or factor.further_tables) and _scale_depth(factor) % SHALLOWEST_STEP == 0
        for factor in factors
    )


def _common_type(p: Product, factors: tuple[Factor, Factor]) -> DataType:
    """Decoding rounds to it, which a result of 16 bits or fewer can bear."""
    wide = {factor.data.type for factor in factors} & set(FLOATS)
    rounds = any(factor.zero_points or factor.further_tables or _scale_depth(factor) < WHOLE for factor in factors)
    if len(wide) > 1 or (rounds and (not wide or (p.rounded_to or p.dst.type).bits > 16)):
        return F32
    return wide.pop() if wide else BF16


def _pairs_share_entries(factor: Factor) -> bool:
    """Whether the two codes of each byte have one scale and one zero point."""
    blocks = _block(factor.scales, factor.scales_block), _block(factor.zero_points, factor.zero_points_block)
    return all((block.inner if _k_major(factor.data) else block.outer) % 2 == 0 for block in blocks)


def _lies_in_words(factor: Factor) -> bool:
    """Whether K is aligned 32-bit words of integer or f4 codes, each with one entry of every table."""
    data, zero_points = factor.data, factor.zero_points
    if zero_points and (data.type is F4 or zero_points.type not in (S8, U8)):
        return False
    blocks = (_block(table, factor.block(name)).inner for name, table in factor.tables.items())
    lengths = data.shape[-1], *data.strides[:-1], *blocks
    is_whole = data.alignment >= 4 and all(length * data.type.bits % 32 == 0 for length in lengths)
    return data.type in (S8, U8, S4, U4, F4) and _k_major(data) and is_whole


def _decoder(factor: Factor, operand: DataType, scaled: str, has_ptx: bool) -> str:
    if operand is S8 and factor.data.type is U4:
        return "nibbles_to_s8"
    if factor.further_tables:
        return "through_f32"
    format = factor.format
    scales = format.scales.type if format.scales and scaled == "decode" else None
    zero_points = format.zero_points.type if format.zero_points else None
    if not (scales or zero_points) and (format.codes is operand or operand.bits == 8):
        return "u8_to_s8" if format.codes is U8 else "none"
    if has_ptx and operand is BF16 and (format.codes.bits == 8 or _pairs_share_entries(factor)):
        return _PTX_DECODERS.get((format.codes, scales, zero_points), "through_f32")
    return "through_f32"


def arithmetic(p: Product, *, tensor_cores: bool = True) -> Arithmetic:
    factors = p.src, p.weights.mT
    as_stored = tensor_cores and _multiplies_as_stored(p, factors)
    operand = S8 if p.rounds_weights else p.weights.data.type if as_stored else _common_type(p, factors)

    def side(factor: Factor) -> Side:
        is_stored = as_stored or (p.rounds_weights and factor is p.src)
        blocked = _scale_depth(factor) < WHOLE or bool(factor.further_tables)
        scaled = "" if not factor.scales else "finish" if not blocked else "step" if is_stored else "decode"
        decoder = _decoder(factor, operand, scaled, p.gpu.backend == "cuda")
        if decoder == "through_f32" and not tensor_cores and factor is not p.src and _lies_in_words(factor):
            decoder = "words_to_f32"
        return Side(
            factor.data.type.name,
            factor.scales.type.name if factor.scales else "",
            factor.data.type.bits == 4,
            _k_major(factor.data),
            decoder,
            scaled,
            _block(factor.scales, factor.scales_block),
            _block(factor.zero_points, factor.zero_points_block),
            bool(factor.further_tables),
            _block(factor.second_scales, factor.second_scales_block),
            _block(factor.float_offsets, factor.float_offsets_block),
            _block(factor.offset_scales, factor.offset_scales_block),
        )

    return Arithmetic(operand, *map(side, factors))


def variant(p: Product, tile: Tile, *, tensor_cores: bool = True) -> str:
    """For `explain`: the tile, the type that is multiplied, and the reader of quantized weights."""
    how = arithmetic(p, tensor_cores=tensor_cores)
    reader = "" if how.weights.decoder == "none" else f" {how.weights.decoder}"
    return f"{tile.rows}x{tile.columns * p.strips}x{tile.depth} {how.operand}{reader}"


def is_exact(p: Product) -> bool:
    """Whether the result must be the integer sums themselves."""
    factors = p.src, p.weights
    return p.dst.type is S32 and not any(factor.data.type.is_float or factor.scales for factor in factors)


def objections(p: Product) -> Iterator[str]:
    """What no Triton GEMM takes."""
    factors = p.src, p.weights.mT
    tables = (item for factor in factors for item in factor.tables.items())
    scales = [table.type for name, table in tables if name not in ("zero_points", "permutation")]
    others = [spec.type for spec in (p.bias, *(spec for step in p.chain for spec in step.operands)) if spec]
    stored = [factor.data.type for factor in factors]
    yield from device.objections(p.device, (*_converted_types(p), *others, p.dst.type))
    for kind, given, known in (
        ("factor", stored, _FACTORS),
        ("scale", scales, _SCALES),
        ("result", [p.dst.type], _RESULTS),
    ):
        yield from (f"{Reason.DATATYPE}: a {kind} is {one}" for one in given if one not in known)
    yield from (f"{Reason.DATATYPE}: an operand is {one}" for one in others if one.bits < 8 or one is E8M0)
    if is_exact(p) and (p.bias or p.chain or not _multiplies_as_stored(p, factors)):
        yield f"{Reason.DATATYPE}: only a bare product of s8 or u8 by s8 is exact, up to K = {_EXACT_DEPTH}"
    if p.weights.permutation:
        yield f"{Reason.SCALES}: the weights have a permutation that no stage undoes"
    if p.src.further_tables or (p.weights.further_tables and not p.weights.scales):
        yield f"{Reason.SCALES}: second scales and float offsets are read only beside the weights' scales"
    if p.src.zero_points or (p.weights.zero_points and p.weights.zero_points.type.bits < 8):
        yield f"{Reason.ZERO_POINTS}: they are on src, or of 4 bits"
    if p.sizes.groups > MAX_GROUPS_IN_A_BLOCK:
        yield f"{Reason.SHAPE}: there are {p.sizes.groups} groups, and {MAX_GROUPS_IN_A_BLOCK} is the most"
    for factor in factors:
        if factor.data.type.bits == 4 and not _bytes_are_whole(p, factor):
            yield f"{Reason.TAG}: 4-bit rows start or are cut within a byte"
    quantized = p.weights.data.type.bits <= 8 or p.weights.scales
    if quantized and p.strips == 2 and not _k_major(factors[1].data) and p.sizes.n % 128:
        yield f"{Reason.TAG}: quantized weights have N fastest, and the gate's halves are no multiple of 128"


def _converted_types(p: Product) -> Iterator[DataType]:
    """Those that need the GPU's own instructions. Weights and their first scales in e4m3 can do without."""
    yield p.src.data.type
    if p.weights.data.type is not E4M3:
        yield p.weights.data.type
    for name, table in (*p.src.tables.items(), *p.weights.tables.items()):
        if table.type in FP8 and (name, table.type) != ("scales", E4M3):
            yield table.type


def _bytes_are_whole(p: Product, factor: Factor) -> bool:
    if p.ragged_k:
        return False
    if _k_major(factor.data):
        return factor.data.shape[-1] % 2 == 0
    return factor is not p.src and factor.data.shape[-2] % 2 == 0
