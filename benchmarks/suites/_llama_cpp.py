"""llama.cpp on this CPU, as a peer for whole models. The first use builds it, which takes about ten minutes."""

from __future__ import annotations

import functools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

SCRIPT = Path(__file__).parents[2] / "tools" / "llama-cpp.sh"


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    generating: float


@functools.cache
def prepare(model: str, weights: str) -> list[str]:
    """The paths of llama-bench and of the converted model."""
    folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"])
    return _output(SCRIPT, folder, weights).splitlines()


def _output(*command: str | Path) -> str:
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def rates(
    model: str, threads: int, *, weights: str = "Q4_0", prompt: int = 512, generated: int = 32, rounds: int = 3
) -> Rates:
    """`model` is a name on the Hub. Each rate is the median of `rounds`, with flash attention if that is faster."""
    bench, converted = prepare(model, weights)
    options = {"-m": converted, "-t": threads, "-p": prompt, "-n": generated, "-r": rounds, "-fa": "0,1", "-o": "json"}
    results = json.loads(_output(bench, *(str(word) for option in options.items() for word in option)))

    def best(count: str) -> float:
        return float(max(statistics.median(result["samples_ts"]) for result in results if result[count]))

    return Rates(best("n_prompt"), best("n_gen"))
