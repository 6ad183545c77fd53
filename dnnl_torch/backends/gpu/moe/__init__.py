"""moe on Triton: the GEMM kernels with their options, and a few small kernels around them."""

from ....core.dispatch import Implementation
from . import backward, forward, unsorted

FORWARD = (
    Implementation("triton:unsorted", unsorted.objections, unsorted.plan),
    Implementation("triton:sorted", forward.objections, forward.plan),
)
BACKWARD = (Implementation("triton:sorted", backward.objections, backward.plan),)
