"""Eltwise, binary and reorder on the C++ kernels."""
