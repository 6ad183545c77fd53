"""Post-op chains in their three forms: as users write them, as operators take them, as kernels run them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal

from torch import Tensor
from typing_extensions import NamedTuple

from .algorithms import BINARY, binary_algorithm, eltwise_algorithm
from .errors import InvalidArguments
from .spec import Spec, T

MAX_STEPS = 32


@dataclass(frozen=True, eq=False)
class PostOp:
    """One entry of `post_ops`, made by `dnnl_torch.post`."""

    word: str
    params: tuple[float, float] = (0.0, 0.0)
    operands: tuple[Tensor, ...] = ()


class EncodedChain(NamedTuple, Generic[T]):
    """A chain as the operators take it.

    `post_ops` is words joined by "+". Each word has two of `post_params`, and takes its `post_operands` in turn:

        an eltwise algorithm    alpha, beta          none
        a binary algorithm      unused               other, then select's cond
          with ":scalar"        other, unused        select's cond
          with ":per_group"     unused               as without, but other has a row for each group
        sum                     scale, zero point    old
        prelu                   unused               weights
    """

    post_ops: str = ""
    post_operands: Sequence[T] | None = None
    post_params: Sequence[float] | None = None


NO_CHAIN: EncodedChain[Any] = EncodedChain()


def operand_name(index: int) -> str:
    """What errors and gradients call one of `post_operands`."""
    return f"tensor {index} of post_ops"


def encode(post_ops: Sequence[PostOp] | PostOp) -> EncodedChain[Tensor]:
    if type(post_ops) is tuple and not post_ops:
        return NO_CHAIN
    words: list[str] = []
    operands: list[Tensor] = []
    params: list[float] = []
    for op in post_ops if isinstance(post_ops, (list, tuple)) else (post_ops,):
        if type(op) is not PostOp:
            raise InvalidArguments(f"post_ops is {post_ops!r:.60}; expected a list of entries made by dnnl_torch.post")
        words.append(op.word)
        operands += op.operands
        params += op.params
    return EncodedChain("+".join(words), operands or None, params or None)


class Step(NamedTuple):
    """What a kernel does next to the running value r. Operands come broadcast to the result's shape.

    eltwise               r = alg(r, alpha, beta)
    derivative            r = alg'(r, alpha, beta), r being the forward input
    derivative_from_dst   the same, r being the forward output
    binary                r = alg(r, beta * operands[0]), or alg(r, alpha) if `scalar`;
                          select is r where operands[-1] is non-zero, and that second value elsewhere
    sum                   r += alpha * (operands[0] - beta)
    prelu                 r = r if r > 0 else r * operands[0]
    """

    kind: Literal["eltwise", "derivative", "derivative_from_dst", "binary", "sum", "prelu"]
    alg: str
    alpha: float = 0.0
    beta: float = 0.0
    operands: tuple[Spec, ...] = ()
    scalar: bool = False
    per_group: bool = False  # operands[0] is [G, N], and a row takes its group's.


Chain = tuple[Step, ...]


def describe_chain(encoded: EncodedChain[Spec], dst: Spec, groups: int | None = None) -> Chain:
    """Check an encoded chain against the result that it will finish. No params means every default."""
    words, operands, params = encoded
    entries = [word.strip().lower() for word in words.split("+")] if words.strip() else []
    if len(entries) > MAX_STEPS:
        raise InvalidArguments(f"post_ops has {len(entries)} entries; the limit is {MAX_STEPS}")
    if params is not None and len(params) != 2 * len(entries):
        raise InvalidArguments(
            f"post_params has {len(params)} values; expected two for each of {len(entries)} post-ops"
        )
    unused = list(operands or ())
    steps = []
    for i, entry in enumerate(entries):
        try:
            step, arity = _parse(entry, *(params[2 * i : 2 * i + 2] if params else (None, None)))
            steps.append(step._replace(operands=_take_operands(step, arity, unused, dst, groups)))
        except InvalidArguments as error:
            raise InvalidArguments(f"post_ops[{i}] ({entry}): {error}") from None
    if unused:
        raise InvalidArguments(f"post_operands has {len(unused)} more tensors than post_ops={words!r:.60} takes")
    return tuple(steps)


def _parse(entry: str, first: float | None = None, second: float | None = None) -> tuple[Step, int]:
    """A step without its operands, and how many it takes."""
    if entry == "sum":
        return Step("sum", "sum", 1.0 if first is None else first, second or 0.0), 1
    if entry == "prelu":
        return Step("prelu", "prelu"), 1
    name, _, option = entry.partition(":")
    if name.removeprefix("binary_") not in BINARY:
        return Step("eltwise", *eltwise_algorithm(entry, first, second)), 0
    if option not in ("", "scalar", "per_group"):
        raise InvalidArguments(f"the option is {option!r:.60}; expected scalar or per_group")
    alg, scalar = binary_algorithm(name), option == "scalar"
    if scalar and first is None:
        raise InvalidArguments("post_params is None; expected it to hold the number")
    step = Step("binary", alg, first if scalar and first is not None else 0.0, 1.0, (), scalar, option == "per_group")
    return step, (not scalar) + (alg == "select")


def _take_operands(step: Step, arity: int, unused: list[Spec], dst: Spec, groups: int | None) -> tuple[Spec, ...]:
    if len(unused) < arity:
        raise InvalidArguments(f"it takes {arity} of post_operands, and {len(unused)} are left")
    shapes = [dst.shape] * arity
    if step.per_group:
        if groups is None:
            raise InvalidArguments("per_group is set; only grouped_gemm has groups of rows")
        shapes[0] = (groups, dst.shape[-1])
    taken = [unused.pop(0) for _ in shapes]
    for operand in taken:
        operand.require_device(dst.device, "its operand")
    return tuple(operand.broadcast_to(shape, "its operand") for operand, shape in zip(taken, shapes, strict=True))
