"""transformers' rotary embedding, on `rotate`."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType

from torch import Tensor

from ...core.errors import InvalidArguments
from ...ops.rotate import rotate
from ..recognition import Facts
from .fingerprints import fingerprint
from .guards import is_ordinary
from .hub import plain_function
from .scopes import globals_read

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
    return [name for name in globals_read(forward) if name.startswith("apply_") and "rot" in name]


def rotary_globals(facts: Facts, forward: FunctionType) -> dict[str, object]:
    """What calls `rotate` in place of each rotary function of `forward` that is known."""
    functions = {name: plain_function(facts, facts.entry(forward.__globals__, name)) for name in rotary_names(forward)}
    known = {name: ROTATIONS.get(fingerprint(facts, function)) for name, function in functions.items()}
    return {name: _guarded(rotation, forward.__globals__[name]) for name, rotation in known.items() if rotation}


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
