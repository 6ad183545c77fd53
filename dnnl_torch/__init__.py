"""oneDNN's primitives as PyTorch operators, made for Mixture-of-Experts models."""

from . import distributed, nn, post
from .core.activation import Activation
from .core.compensation import Compensation
from .core.dispatch import explain, using
from .core.errors import InvalidArguments, Unimplemented
from .core.faults import synchronize
from .core.packed import Packed
from .overrides import override
from .primitives.binary import binary
from .primitives.eltwise import eltwise
from .primitives.grouped_gemm import grouped_gemm
from .primitives.moe import moe
from .primitives.reorder import reorder
from .quantization import quantize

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
    "moe",
    "nn",
    "override",
    "post",
    "quantize",
    "reorder",
    "synchronize",
    "using",
]
