"""Descriptors of the matrix products: the contract between grouped_gemm, moe and their back ends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..core import verbose
from ..core.chain import Chain
from ..core.spec import Spec
from ..core.types import DataType


class Factor(NamedTuple):
    """One side of a product, standing for scales * (data - zero_points).

    Scales and zero points have data's rank, with stride 0 where they repeat. Over the last two dimensions each has
    one entry for a block, so element (i, j) takes entry (i // block[0], j // block[1]). The last block may be partial.
    A 4-bit `data` is dense in either order of those two, with the even offset in a byte's low nibble.
    """

    data: Spec
    scales: Spec | None = None
    zero_points: Spec | None = None
    scale_block: tuple[int, int] = (1, 1)
    zero_point_block: tuple[int, int] = (1, 1)

    @property
    def mT(self) -> Factor:
        data, scales, zero_points, (rows, columns), (zero_rows, zero_columns) = self
        return Factor(
            data.mT, scales and scales.mT, zero_points and zero_points.mT, (columns, rows), (zero_columns, zero_rows)
        )


class Dynamic(NamedTuple):
    """Activations quantized on the fly: each run of `block` along K (None: the row) is scaled by amax / type.max."""

    type: DataType
    block: int | None = None


@dataclass(frozen=True)
class GroupedGemm:
    """src [M, K] times weights [G, K, N] gives dst [M, N]. With weights [K, N], offsets cut K and dst is [G, M, N].

    A plan runs as run(dst, src, weights, offsets, bias, src_scales, weight_scales, src_zero_points,
    weight_zero_points, operands), with None for what is absent and the chain's operands in one sequence.
    It writes all of dst and checks the offsets. Only a tensor's data pointer counts: its spec says how to read it,
    and a `Packed`'s data comes as flat uint8. No size is past describe_gemm's limits.
    """

    src: Factor
    weights: Factor
    offsets: Spec
    dst: Spec
    bias: Spec | None = None
    chain: Chain = ()
    dynamic: Dynamic | None = None
    tf32: bool = False

    @property
    def cuts_k(self) -> bool:
        return self.weights.data.ndim == 2

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """G, M, K, N."""
        (m, k), n = self.src.data.shape, self.dst.shape[-1]
        return self.offsets.shape[0], m, k, n

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        return self.src.data.numel * self.dst.shape[-1]

    def info(self) -> verbose.Info:
        src, weights = self.src, self.weights
        attributes = (
            verbose.attribute("scales", src0=src.scales, wei=weights.scales),
            verbose.attribute("zero-points", src0=src.zero_points, wei=weights.zero_points),
            verbose.post_ops(self.chain),
        )
        tensors = verbose.tensors(src=src.data, wei=weights.data, bia=self.bias, dst=self.dst)
        return verbose.Info(tensors, verbose.dims(src.data, weights.data), " ".join(filter(None, attributes)))


class Gate(NamedTuple):
    """Gated: alg(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Otherwise alg(x), squared for relu2.

    The gate is the pre-activation's first half, or its even columns if interleaved. No limit is inf.
    """

    alg: str
    alpha: float
    beta: float
    gated: bool
    interleaved: bool
    limit: float
    up_offset: float
    squared: bool = False


@dataclass(frozen=True)
class Moe:
    """hidden [T, H], gate_up [G, H, 2I or I], down [G, I, H], expert_ids and expert_weights [T, k], biases [G, N].

    A plan runs as run(dst, saved, hidden, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias), where
    the two weights are triples (data, scales, zero_points). It checks the ids and writes all of dst, which is dense.

    `saved` is None unless `training`. It is then (pre_activation, routing), both dense and written in full.
    A slot is t * k + j. Rows are the slots in stable order of expert, those with no expert last.
        pre_activation  [T * k, 2I or I] in hidden's type and gate_up's column order, bias added; zero for no expert
        routing         int32 [2 * T * k + G]: each row's slot, then each slot's row, then each expert's end row
    """

    hidden: Spec
    gate_up: Factor
    down: Factor
    expert_ids: Spec
    expert_weights: Spec
    gate: Gate
    dst: Spec
    gate_up_bias: Spec | None = None
    down_bias: Spec | None = None
    dynamic: Dynamic | None = None
    tf32: bool = False
    training: bool = False

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """G, T, k, H, I."""
        (groups, intermediate, hidden), (tokens, top_k) = self.down.data.shape, self.expert_ids.shape
        return groups, tokens, top_k, hidden, intermediate

    @property
    def device(self) -> torch.device:
        return self.dst.device

    @property
    def work(self) -> int:
        _, tokens, top_k, hidden, intermediate = self.sizes
        return tokens * top_k * hidden * (intermediate + self.gate_up.data.shape[-1])

    def info(self) -> verbose.Info:
        gate_up, down = self.gate_up, self.down
        return verbose.Info(
            verbose.tensors(src=self.hidden, gate_up=gate_up.data, down=down.data, dst=self.dst),
            verbose.dims(self.hidden, gate_up.data, down.data, self.expert_ids),
            verbose.attribute("scales", gate_up=gate_up.scales, down=down.scales),
            f"alg:eltwise_{self.gate.alg} alpha:{self.gate.alpha:g} gated:{self.gate.gated:d}",
            "forward_training" if self.training else "forward_inference",
        )


class MoeGradients(NamedTuple):
    """The gradients to write, with None for one that nobody needs. A weight's is dense in that weight's order."""

    hidden: Spec | None
    gate_up: Spec | None
    down: Spec | None
    expert_weights: Spec | None
    gate_up_bias: Spec | None
    down_bias: Spec | None


@dataclass(frozen=True)
class MoeBackward:
    """Quantized weights stand for their values, and activations are not quantized on the way back.

    A plan runs as run(gradients, grad_dst, saved, hidden, gate_up, down, expert_weights, down_bias), with tensors in
    the order of `MoeGradients`, each written in full, and the rest as in `Moe`. On the CPU the routing has been
    checked; a GPU kernel clamps what it reads from it.
    """

    forward: Moe
    grad_dst: Spec
    gradients: MoeGradients

    @property
    def device(self) -> torch.device:
        return self.forward.device

    @property
    def work(self) -> int:
        return self.forward.work

    def info(self) -> verbose.Info:
        return self.forward.info()._replace(propagation="backward")
