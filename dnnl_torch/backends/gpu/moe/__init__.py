"""moe on Triton: the GEMM kernels with their options, and a few small kernels around them."""

from ....core.dispatch import Implementation
from ..gemm.choose import NAMES
from ..rehearsal import rehearsed
from . import backward, forward, unsorted

FORWARD = (
    Implementation("triton:unsorted", unsorted.objections, rehearsed(unsorted.plan), parts=("triton:vector",)),
    Implementation("triton:sorted", forward.objections, rehearsed(forward.plan), parts=NAMES),
)
BACKWARD = (Implementation("triton:sorted", backward.objections, rehearsed(backward.plan), parts=NAMES),)
