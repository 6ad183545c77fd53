"""DNNL_TORCH_VERBOSE: oneDNN's values, and lines in its format."""

from __future__ import annotations

import functools
import os
import re
import string
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from .chain import Chain, Step
from .spec import Spec

_PROFILE = {"profile_create", "profile_exec"}
_LEVELS: dict[str, set[str]] = {
    **{quiet: set() for quiet in ("", "0", "none", "error", "warn")},
    **{topic: {topic} for topic in ("check", "dispatch", *_PROFILE)},
    "1": {"profile_exec"},
    "2": _PROFILE,
    "profile": _PROFILE,
    "all": {"check", "dispatch", *_PROFILE},
}


class Info(NamedTuple):
    """The fields of a line that come from the descriptor."""

    tensors: str
    problem: str
    attributes: str = ""
    auxiliary: str = ""
    propagation: str = "undef"

    def line(self, device: torch.device, kind: str, impl: str) -> str:
        engine = "cpu" if device.type == "cpu" else "gpu"
        return ",".join(
            (engine, kind, impl, self.propagation, self.tensors, self.attributes, self.auxiliary, self.problem)
        )


def _read(setting: str) -> tuple[set[str], re.Pattern[str]]:
    topics: set[str] = set()
    kinds = re.compile("")
    for word in (word.strip().lower() for word in setting.split(",")):
        if word.startswith("filter="):
            try:
                kinds = re.compile(word.removeprefix("filter="))
            except re.error as error:
                warnings.warn(f"DNNL_TORCH_VERBOSE has {word!r}, which is no regular expression: {error}", stacklevel=1)
        elif word in _LEVELS:
            topics |= _LEVELS[word]
        else:
            known = ", ".join(filter(None, _LEVELS))
            warnings.warn(f"DNNL_TORCH_VERBOSE has {word!r}; expected a comma list of {known}", stacklevel=1)
    return topics, kinds


TOPICS, _KINDS = _read(os.environ.get("DNNL_TORCH_VERBOSE", ""))


def wants(topic: str, kind: str) -> bool:
    return topic in TOPICS and _KINDS.search(kind) is not None


@functools.cache
def _header() -> None:
    print(f"onednn_verbose,v1,info,dnnl_torch on torch {torch.__version__},nthr:{torch.get_num_threads()}")


def emit(*fields: object) -> None:
    _header()
    print("onednn_verbose,v1,primitive", *fields, sep=",", flush=True)


def milliseconds_since(start: float) -> str:
    return f"{(time.perf_counter() - start) * 1e3:g}"


def timed(run: Callable[..., None], device: torch.device, line: str) -> Callable[..., None]:
    """`run`, printing an exec line. It waits for the GPU, unless a graph is being captured."""

    def settle() -> None:
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(device)

    def run_and_report(*operands: object) -> None:
        settle()
        start = time.perf_counter()
        run(*operands)
        settle()
        emit("exec", line, milliseconds_since(start))

    return run_and_report


def dims(*specs: Spec) -> str:
    return ":".join("x".join(map(str, spec.shape)) for spec in specs)


def tensors(**specs: Spec | None) -> str:
    return " ".join(tensor(name, spec) for name, spec in specs.items() if spec)


def tensor(name: str, spec: Spec) -> str:
    tag = "".join(string.ascii_lowercase[dim] for dim in spec.order)
    strides = "" if spec.span == spec.numel else "x".join(map(str, spec.strides))
    return f"{name}:{spec.type}::blocked:{tag}:{strides}:f0"


def mask(spec: Spec) -> int:
    """Bit d is set if the values vary along dimension d."""
    return sum(1 << dim for dim in range(spec.ndim) if spec.shape[dim] > 1 and spec.strides[dim])


def attribute(name: str, **specs: Spec | None) -> str:
    entries = "+".join(f"{argument}:{mask(spec)}:{spec.type}" for argument, spec in specs.items() if spec)
    return entries and f"attr-{name}:{entries}"


def post_ops(chain: Chain) -> str:
    return f"attr-post-ops:{'+'.join(map(_step, chain))}" if chain else ""


def _step(step: Step) -> str:
    if step.kind == "prelu":
        return f"prelu:{mask(step.operands[0])}"
    if step.kind == "binary":
        return f"binary_{step.alg}:" + ("f32:0" if step.scalar else f"{step.operands[0].type}:{mask(step.operands[0])}")
    name = "sum" if step.kind == "sum" else f"eltwise_{step.alg}"
    params = (step.alpha, step.beta)[: 2 if step.beta else 1 if step.alpha else 0]
    return ":".join((name, *(f"{param:g}" for param in params)))
