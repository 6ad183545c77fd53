"""Count the instructions of calls on an emulated riscv64 machine, and ask llvm-mca about their hottest loop.

Neither is speed. Counts reward wide register groups, and llvm-mca knows nothing of caches.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .case import Figures

CHECKOUT = Path(__file__).parent.parent
MARKER = 1000000  # Of tools/rv64-count.c.
ITERATIONS = 50

CORES = {128: ("sifive-p670",), 256: ("spacemit-x60",), 512: ("sifive-x280",)}
"""llvm-mca's models, by their VLEN."""

Calls = dict[str, Callable[[], Any]]


class Block(NamedTuple):
    address: int
    runs: int
    vsetvli: int  # In force on entry.
    code: bytes


class Count(NamedTuple):
    """Of one warm call."""

    instructions: int
    vector_instructions: int
    blocks: tuple[Block, ...]  # Those that ran often.
    vlen: int

    @property
    def loop(self) -> list[Block]:
        """The block with the most instructions, and the blocks that it falls into or out of about as often."""
        loop = [max(self.blocks, key=lambda block: block.runs * len(block.code))]
        alike = [block for block in self.blocks if 0.6 < block.runs / loop[0].runs < 1.6]
        by_start, by_end = {b.address: b for b in alike}, {b.address + len(b.code): b for b in alike}
        while before := by_end.get(loop[0].address):
            loop.insert(0, before)
        while after := by_start.get(loop[-1].address + len(loop[-1].code)):
            loop.append(after)
        return loop

    def assembly(self) -> list[str]:
        return _disassemble(b"".join(block.code for block in self.loop))

    def cycles(self, core: str, only: str = "") -> float:
        """In all turns of the hottest loop, of the instructions that match the regex `only`."""
        loop, lines = self.loop, [line for line in self.assembly() if re.search(only, line)]
        setting = " ".join(_disassemble(loop[0].vsetvli.to_bytes(4, "little"))) if loop[0].vsetvli else ""
        if state := re.search(r"(e\d+), (mf?\d)", setting):
            lines[:0] = f"# LLVM-MCA-RISCV-LMUL {state[2].upper()}", f"# LLVM-MCA-RISCV-SEW {state[1].upper()}"
        options = "-mtriple=riscv64", f"-mcpu={core}", f"-iterations={ITERATIONS}", "-summary-view"
        report = _llvm("mca", *options, "-skip-unsupported-instructions=any", text="\n".join(lines))
        return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS * max(block.runs for block in loop)

    def vector_cycles(self, core: str) -> float:
        """In every block that ran often and has vector instructions, each taken as a loop of its own."""
        alone = (self._replace(blocks=(block,)) for block in self.blocks)
        return sum(each.cycles(core) for each in alone if any(line.startswith("v") for line in each.assembly()))

    def figures(self, work: float, unit: str) -> Figures:
        """Columns for a call that does `work` of `unit`: "an element", say."""
        in_loop = len(self.assembly()) * max(block.runs for block in self.loop)
        return {
            f"instructions {unit}": self.instructions / work,
            "share in the hottest loop": in_loop / self.instructions,
            **{f"its cycles {unit}, {core}": self.cycles(core) / work for core in CORES.get(self.vlen, ())},
        }


@functools.cache
def counts(make_calls: Callable[[], Calls], vlen: int = 256, extensions: str = "") -> dict[str, Count]:
    """Run `make_calls`, a module's own function, on the emulated machine, and count each call that it gives.

    It should check their results. `extensions` is a list such as "zvfh,zvfbfmin,zvfbfwma".
    """
    cpu = "--vlen", str(vlen), *(("--ext", extensions) if extensions else ())
    command = CHECKOUT / "tools/rv64.sh", "count", *cpu, "-m", __name__, make_calls.__module__, make_calls.__name__
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulated machine failed: {done.stderr.strip().splitlines()[-1]}\n{done.stderr}")
    names = re.findall(r"^call: (.*)", done.stdout, re.MULTILINE)
    return dict(zip(names, list(_parse(done.stderr, vlen))[1::2], strict=True))


def _parse(log: str, vlen: int) -> Iterator[Count]:
    blocks: list[Block] = []
    for kind, *fields in filter(None, map(str.split, log.splitlines())):
        if kind == "block:":
            address, runs, vsetvli = (int(field, 16) for field in fields[:3])
            blocks.append(Block(address, runs, vsetvli, bytes.fromhex(fields[3])))
        elif kind == "count:":
            yield Count(int(fields[0]), int(fields[1]), tuple(blocks), vlen)
            blocks.clear()


@functools.cache
def _llvm(tool: str, *options: str, text: str) -> str:
    command = str(CHECKOUT / "tools/rv64-env.sh"), "llvm", tool, *options
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def _disassemble(code: bytes) -> list[str]:
    features = "-mattr=+m,+a,+f,+d,+c,+v,+zba,+zbb,+zbs,+zfh,+zvfh,+zvfbfmin,+zvfbfwma"
    text = _llvm("mc", "--disassemble", "-triple=riscv64", features, text=" ".join(map(hex, code)))
    return [line.strip() for line in text.splitlines() if not line.strip().startswith(".")]


def _count_here(module: str, function: str) -> None:
    for name, call in getattr(importlib.import_module(module), function)().items():
        print("call:", name)
        call()
        call()
        os.isatty(MARKER)
        call()
        os.isatty(MARKER)


if __name__ == "__main__":
    _count_here(*sys.argv[1:])
