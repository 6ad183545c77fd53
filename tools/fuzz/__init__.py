"""A seeded differential fuzzer: random calls of every operator, against the reference on the CPU."""

import os
import platform

if platform.machine() == "riscv64":  # At VLEN 1024, OpenBLAS's vector kernels give the reference NaN.
    os.environ.setdefault("OPENBLAS_CORETYPE", "RISCV64_GENERIC")
