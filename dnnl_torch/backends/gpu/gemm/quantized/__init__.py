"""Plans for the kernel that takes quantized weights through its registers, and rows in an order of its own."""

from ..product import GemmKernel
from .objections import objections
from .ordering import STAGES, needs_only_order
from .plans import plan, variant
from .tiles import tile

__all__ = ["QUANTIZED", "needs_only_order"]

QUANTIZED = GemmKernel("triton:quantized", objections, tile, plan, variant, STAGES, is_gluon=True)
