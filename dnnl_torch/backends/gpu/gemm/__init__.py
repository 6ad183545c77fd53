"""Plans for the Triton GEMM kernels. choose.py picks one."""
