"""Plans for the C++ kernels, and the hand-over to PyTorch's own."""
