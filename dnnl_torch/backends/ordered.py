"""Each primitive's implementations, best first."""

from . import stepwise
from .cpu import aten, isa
from .cpu import attention as cpu_attention
from .cpu import grouped_gemm as cpu_grouped_gemm
from .cpu import moe as cpu_moe
from .cpu import rows as cpu_rows
from .cpu.walk import plan as cpu_walk
from .gpu import grouped_gemm as gpu_grouped_gemm
from .gpu import moe as gpu_moe
from .gpu import project as gpu_project
from .gpu import rms_norm as gpu_rms_norm
from .gpu import route as gpu_route
from .gpu.attention import attend as gpu_attend
from .gpu.attention import rotate as gpu_rotate
from .gpu.walk import plan as gpu_walk
from .reference import attention, grouped_gemm, moe, rms_norm, route, walk

ATTEND = (*gpu_attend.IMPLEMENTATIONS, *cpu_attention.ATTEND, *attention.ATTEND)
ATTEND_PROMPT = (*cpu_attention.ATTEND_PROMPT, *attention.ATTEND_PROMPT)
ROTATE = (*gpu_rotate.IMPLEMENTATIONS, *cpu_attention.ROTATE, *attention.ROTATE)
GROUPED_GEMM = (
    *gpu_grouped_gemm.IMPLEMENTATIONS,
    *aten.GROUPED_GEMM,
    *cpu_grouped_gemm.IMPLEMENTATIONS,
    *grouped_gemm.IMPLEMENTATIONS,
)
MOE = (*gpu_moe.FORWARD, *aten.MOE, *cpu_moe.FORWARD, *moe.FORWARD)
MOE_BACKWARD = (*gpu_moe.BACKWARD, *aten.MOE_BACKWARD, *cpu_moe.BACKWARD, *moe.BACKWARD)
RMS_NORM = (*gpu_rms_norm.FORWARD, *cpu_rows.RMS_NORM, *rms_norm.FORWARD)
RMS_NORM_BACKWARD = (*gpu_rms_norm.BACKWARD, *cpu_rows.RMS_NORM_BACKWARD, *rms_norm.BACKWARD)
ROUTE = (*gpu_route.IMPLEMENTATIONS, *cpu_rows.ROUTE, *route.IMPLEMENTATIONS)
WALK = (*gpu_walk.IMPLEMENTATIONS, *cpu_walk.IMPLEMENTATIONS, *walk.IMPLEMENTATIONS)
PROJECT = (
    *gpu_project.IMPLEMENTATIONS,
    *stepwise.implementations(stepwise.Rankings(WALK, RMS_NORM, GROUPED_GEMM), ("triton", *isa.FAMILIES, "ref")),
)
