"""transformers' rotary embedding, on `rotate`.

An attention module finds that function among the globals of its file, which every model of the family shares. So the
module runs its own code as a second function, whose globals have ours in its place.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType

from torch import Tensor

from ...core.errors import InvalidArguments
from ...ops.rotate import rotate
from ..recognition import MISSING, Facts
from .fingerprints import fingerprint, nested
from .guards import is_ordinary
from .hub import plain_function

Rotation = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor] | None]
"""From q, k, cos and sin to q and k, or None if the model's own function has to run."""


def _whole(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    return rotate(q, k, cos, sin) if cos.shape[-1] == q.shape[-1] else None


def _in_input_types(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    rotated = _whole(q, k, cos, sin)
    return rotated and (rotated[0].to(q.dtype), rotated[1].to(k.dtype))


def _half_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """The tables hold each angle once, for both channels of its pair."""
    return rotate(q, k, cos, sin, half_tables=True) if 2 * cos.shape[-1] == q.shape[-1] else None


def _interleaved(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """A pair's channels are neighbours in the input, and half a head apart in the result."""
    half = cos.shape[-1] // 2
    if not q.shape[-1] == k.shape[-1] == 2 * half:
        return None
    q, k = (x.unflatten(-1, (half, 2)).mT.flatten(-2) for x in (q, k))
    return _half_tables(q, k, cos[..., :half], sin[..., :half])


ROTATIONS: dict[str | None, Rotation] = {
    "f5df79f5f3059519": _whole,  # Llama, Mixtral, Qwen and most others
    "083022ce4985b071": _in_input_types,  # OLMo 2
    "161bed7736691548": rotate,  # GLM-4.5 and Qwen3-Next, which rotate a part of each head
    "6588d450accbc841": rotate,  # Qwen4
    "471128ed5e66b74a": _half_tables,  # gpt-oss
    "41b5200f90dbd9a6": _interleaved,  # DeepSeek-V3
}
"""By the function's fingerprint."""


def rotary_names(forward: Callable[..., object]) -> list[str]:
    """The global functions in `forward` that are named like a rotary embedding."""
    if type(forward := inspect.unwrap(forward)) is not FunctionType:
        return []
    return [name for name in _globals_read(forward.__code__) if name.startswith("apply_") and "rot" in name]


def with_rotation(facts: Facts, forward: FunctionType) -> FunctionType | None:
    """`forward`, calling `rotate` in place of each rotary function that is known. None if there is none."""
    facts.watch(forward, "__code__")
    if hasattr(forward, "__wrapped__"):
        return _decorated_again(facts, forward)
    names = _globals_read(forward.__code__)
    scope = {name: value for name in names if (value := facts.entry(forward.__globals__, name)) is not MISSING}
    functions = {name: plain_function(facts, scope.get(name)) for name in rotary_names(forward)}
    known = {name: ROTATIONS.get(fingerprint(facts, function)) for name, function in functions.items()}
    ours = {name: _guarded(rotation, forward.__globals__[name]) for name, rotation in known.items() if rotation}
    if not ours:
        return None
    scope |= ours | {name: value for name, value in forward.__globals__.items() if name.startswith("__")}
    return _copy(forward, scope, forward.__closure__)


def _decorated_again(facts: Facts, wrapper: FunctionType) -> FunctionType | None:
    """A decorator's wrapper holds the function in its closure, so a copy of it can hold ours."""
    inner, cells = vars(wrapper)["__wrapped__"], wrapper.__closure__ or ()
    holders = [cell for cell in cells if cell != CellType() and cell.cell_contents is inner]
    if len(holders) != 1 or type(inner) is not FunctionType or (ours := with_rotation(facts, inner)) is None:
        return None
    facts.watch(holders[0], "cell_contents")
    return _copy(wrapper, wrapper.__globals__, tuple(CellType(ours) if cell is holders[0] else cell for cell in cells))


def _copy(function: FunctionType, scope: dict[str, object], cells: tuple[CellType, ...] | None) -> FunctionType:
    # Python and Dynamo keep what they learn of a function's globals with its code, so the copy gets code of its own.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> list[str]:
    """None are given for code that assigns a global, since a copy would assign its own."""
    steps = [step for each in nested(code) for step in dis.get_instructions(each) if step.opname.endswith("_GLOBAL")]
    return sorted({step.argval for step in steps}) if all(step.opname == "LOAD_GLOBAL" for step in steps) else []


def _guarded(rotation: Rotation, own: Callable[..., object]) -> Callable[..., object]:
    def apply(*arguments: Tensor, **options: object) -> object:
        if len(arguments) == 4 and not options and all(map(is_ordinary, arguments)):
            try:
                if (result := rotation(*arguments)) is not None:
                    return result
            except InvalidArguments:
                pass
        return own(*arguments, **options)

    return apply
