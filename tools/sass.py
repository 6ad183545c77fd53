"""Find a race that neither Triton nor the assembler refuses, in the machine code of a kernel for Hopper.

A warpgroup's product reads its left operand from registers while later instructions run. Until it has been waited for,
none of those may write the registers. If one does, the result is wrong only when the tensor cores are busy.
"""

import re
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?(\S+) *(.*?) *;")
_WIDTHS = {".128": 4, ".64": 2, ".WIDE": 2, "M88.4": 4, "M88.2": 2, "T88.4": 4, "T88.2": 2, "CS2R": 2}
_OPERAND_REGISTERS = 4

Registers = frozenset[int]


class Instruction(NamedTuple):
    is_conditional: bool
    name: str
    operands: list[str]


class Running(NamedTuple):
    """The registers that products have yet to read."""

    committed: tuple[Registers, ...] = ()  # For each group of products, oldest first.
    uncommitted: Registers = frozenset()


def _registers(operand: str, count: int) -> Registers:
    first = re.fullmatch(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _written(instruction: Instruction) -> Registers:
    width = max((width for suffix, width in _WIDTHS.items() if suffix in instruction.name), default=1)
    return _registers(instruction.operands[0], width)


def _after(instruction: Instruction, running: Running) -> Running:
    name, operands = instruction.name, instruction.operands
    if "GMMA" in name:
        group = running.uncommitted | _registers(operands[1], _OPERAND_REGISTERS)
        return Running((*running.committed[-7:], group)) if "gsb0" in operands else Running(running.committed, group)
    if name.startswith("WARPGROUP.DEPBAR"):
        left = int(operands[1], 16)
        return running._replace(committed=running.committed[-left:] if left else ())
    return running


def _successors(address: int, instruction: Instruction) -> list[int]:
    name, operands = instruction.name.partition(".")[0], instruction.operands
    targets = [int(operands[-1].split()[-1], 16)] if name == "BRA" else []
    goes_on = name not in ("BRA", "EXIT") or instruction.is_conditional or len(operands) > 1
    return targets + [address + 16] * goes_on


def races(sass: str) -> list[str]:
    """The instructions that, on some path, write a register which a running product reads."""
    code = {
        int(address, 16): Instruction(bool(condition), name, operands.split(", "))
        for address, condition, name, operands in _LINE.findall(sass)
    }
    seen = {(address, Running()) for address, instruction in code.items() if "GMMA" in instruction.name}
    waiting, found = list(seen), set()
    while waiting:
        address, running = waiting.pop()
        if _written(code[address]) & running.uncommitted.union(*running.committed):
            found.add(address)
        running = _after(code[address], running)
        paths = {(each, running) for each in _successors(address, code[address]) if each in code} - seen
        if running != Running():
            seen |= paths
            waiting += paths
    return [f"{address:#x}: {code[address].name} {', '.join(code[address].operands)}" for address in sorted(found)]
