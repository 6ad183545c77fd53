"""moe on Triton: the GEMM kernels with their options, and a few small kernels around them."""

from ....core.dispatch import Implementation
from ..gemm.choose import NAMES
from . import backward, forward, unsorted

FORWARD = (
    Implementation("triton:unsorted", unsorted.objections, unsorted.plan, parts=("triton:vector",)),
    Implementation("triton:sorted", forward.objections, forward.plan, parts=NAMES),
)
BACKWARD = (Implementation("triton:sorted", backward.objections, backward.plan, parts=NAMES),)
