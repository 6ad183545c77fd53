"""Sizes of blocks, which Triton wants as powers of two."""

import math


def power_of_two(wanted: float, least: int, most: int) -> int:
    """The first one from `wanted` on, within those bounds."""
    return min(1 << (max(math.ceil(wanted), least) - 1).bit_length(), most)
