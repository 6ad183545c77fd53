"""oneDNN's primitives as PyTorch operators, made for Mixture-of-Experts models."""

from . import distributed, nn, post
from .core.errors import InvalidArguments, Unimplemented
from .core.faults import synchronize
from .core.request import explain, using
from .layout.compensation import Compensation
from .layout.packed import Packed
from .ops.binary import binary
from .ops.eltwise import eltwise
from .ops.grouped_gemm import grouped_gemm
from .ops.matmul import matmul
from .ops.moe import moe
from .ops.quantize import quantize
from .ops.reorder import reorder
from .ops.rms_norm import rms_norm
from .ops.route import route
from .overrides import override
from .problems.activation import Activation

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "Compensation",
    "InvalidArguments",
    "Packed",
    "Unimplemented",
    "binary",
    "distributed",
    "eltwise",
    "explain",
    "grouped_gemm",
    "matmul",
    "moe",
    "nn",
    "override",
    "post",
    "quantize",
    "reorder",
    "rms_norm",
    "route",
    "synchronize",
    "using",
]
