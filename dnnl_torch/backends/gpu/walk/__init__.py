"""Eltwise, binary and reorder on Triton."""
