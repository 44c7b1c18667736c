"""GEMV: the matrix-vector product for a lone token.

Many short programs each hold a few rows of the weight in registers. They load those before they
wait for the kernel ahead, so the memory bus stays busy from one GEMV to the next.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engines.native.kernels.formats.tiles_triton import (
    gemv_step,
    load_gemv_weights,
    matrix_arguments,
)
from serve_app.engines.native.kernels.gemm.epilogue_triton import (
    activate_tile,
    epilogue_options,
    load_scales_and_biases,
    output_for,
    store_tile,
    weight_rows,
)
from serve_app.engines.native.kernels.gemm.linear import Projection
from serve_app.engines.native.kernels.gemm.norm import Norm
from serve_app.engines.native.kernels.launch_triton import dependent_launch, wait_for_inputs


@dataclass(frozen=True)
class Gemv:
    block_k: int
    block_n: int = 8  # rows: enough to share the work on x, and few enough to leave many programs
    warps: int = 8

    def __call__(
        self, x: Tensor, projection: Projection, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        """`norm` is an RMS norm."""
        out = output_for(1, projection, x.dtype, residual)
        rows, depth = projection.matrix.shape
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        _gemv_kernel[(triton.cdiv(rows, self.block_n),)](
            x, gain, eps, projection.bias, out, projection.width, DEPTH=depth,
            ACCUMULATE=residual is not None, BLOCK_N=self.block_n, BLOCK_K=self.block_k,
            num_warps=self.warps, **matrix_arguments(projection.matrix),
            **epilogue_options(projection), **dependent_launch(x.device),
        )  # fmt: skip
        return out


@triton.jit
def _gemv_kernel(
    x: tl.tensor, gain: tl.tensor, eps: tl.tensor, bias: tl.tensor, out: tl.tensor,
    width: tl.tensor, values: tl.tensor, group_scales: tl.tensor, row_scales: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    DEPTH: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    rows = weight_rows(tile, width, BLOCK_N, GATED)
    sums = gemv_rows(
        x, gain, eps, values, group_scales, row_scales, bias, rows,
        DEPTH, FORMAT, GROUP, GROUP_ROWS, BLOCK_K, PDL,
    )  # fmt: skip
    token = tl.arange(0, 1)
    result = activate_tile(sums, ACTIVATION, GATED)
    store_tile(out, result, token, token == 0, tile, width, ACCUMULATE)


@triton.jit
def gemv_rows(
    x: tl.tensor, gain: tl.tensor, eps: tl.tensor, values: tl.tensor, group_scales: tl.tensor,
    row_scales: tl.tensor, bias: tl.tensor, rows: tl.tensor,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [1, rows]: these rows times x, under an RMS norm if there is a `gain`, plus their
    bias. This waits for the kernel ahead once its first loads are on their way."""
    weights = load_gemv_weights(
        values, group_scales, rows, 0, DEPTH, FORMAT, GROUP, GROUP_ROWS, BLOCK_K
    )
    scales, biases = load_scales_and_biases(row_scales, bias, rows)
    wait_for_inputs(PDL)

    partial, squares = gemv_step(weights, x, gain, 0, DEPTH, FORMAT, GROUP, BLOCK_K)
    for start in tl.static_range(BLOCK_K, DEPTH, BLOCK_K):
        weights = load_gemv_weights(
            values, group_scales, rows, start, DEPTH, FORMAT, GROUP, GROUP_ROWS, BLOCK_K
        )
        more, more_squares = gemv_step(weights, x, gain, start, DEPTH, FORMAT, GROUP, BLOCK_K)
        partial, squares = partial + more, squares + more_squares

    sums = tl.sum(partial, 1)
    if gain is not None:
        sums *= tl.rsqrt(tl.sum(squares, 1) / DEPTH + eps)
    # Scaling before the sums become a tile changes Triton's layouts: in FP8, 72 registers and three
    # programs on an SM, not 64 and four. On an H100 that is the quicker.
    return (sums * scales)[None, :] + biases
