"""Persistent GEMV for four-bit weights.

A load of four-bit weights meets four times as many inputs as one of 16 bits, so preparing those
inputs is a large part of a short program's work. Here a program prepares all of x once, keeps it in
registers, and streams tiles of rows past it, loading the next ones while it multiplies.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from serve_app.engines.native.kernels.formats.four_bit_triton import INTERPRETED
from serve_app.engines.native.kernels.formats.tiles_triton import (
    gemv_products,
    load_gemv_inputs,
    load_gemv_weights,
    matrix_arguments,
)
from serve_app.engines.native.kernels.gemm.epilogue_triton import (
    activate_tile,
    epilogue_options,
    load_scales_and_biases,
    output_for,
    weight_rows,
)
from serve_app.engines.native.kernels.gemm.linear import Projection
from serve_app.engines.native.kernels.gemm.norm import Norm
from serve_app.engines.native.kernels.launch_triton import (
    dependent_launch,
    multiprocessors,
    wait_for_inputs,
)

LINE_WORDS = tl.constexpr(32)  # in a cache line
WARP_COLUMNS = 1024  # a chunk of 32 for each thread
MAX_DEPTH = 16 * WARP_COLUMNS  # More warps would leave each thread too few registers.


@dataclass(frozen=True)
class StreamingGemv:
    block_n: int = 4
    resident_warps: int = 16  # on each multiprocessor
    stages: int = 3

    def __call__(
        self, x: Tensor, projection: Projection, norm: Norm | None, residual: Tensor | None
    ) -> Tensor:
        """`norm` is an RMS norm."""
        out = output_for(1, projection, x.dtype, residual)
        rows, depth = projection.matrix.shape
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        warps = triton.next_power_of_2(triton.cdiv(depth, WARP_COLUMNS))
        tiles = triton.cdiv(rows, self.block_n)
        room = max(self.resident_warps // warps, 1) * multiprocessors(x.device)
        programs = triton.cdiv(tiles, triton.cdiv(tiles, room))  # all with as many tiles
        _streaming_kernel[(programs,)](
            x, gain, eps, projection.bias, out, projection.width, DEPTH=depth,
            ACCUMULATE=residual is not None, BLOCK_N=self.block_n, BLOCK_K=warps * WARP_COLUMNS,
            STAGES=self.stages, num_warps=warps, maxnreg=128,
            **matrix_arguments(projection.matrix),
            **epilogue_options(projection), **dependent_launch(x.device),
        )  # fmt: skip
        return out


@triton.jit
def _streaming_kernel(
    x: tl.tensor, gain: tl.tensor, eps: tl.tensor, bias: tl.tensor, out: tl.tensor,
    width: tl.tensor, values: tl.tensor, group_scales: tl.tensor, row_scales: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    DEPTH: tl.constexpr, ACCUMULATE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    first_rows = weight_rows(tl.program_id(0), width, BLOCK_N, GATED)
    _prefetch_rows(values, first_rows, DEPTH // 8, BLOCK_K // 8)
    wait_for_inputs(PDL)
    inputs, squares = load_gemv_inputs(x, gain, 0, DEPTH, FORMAT, BLOCK_K)
    factor = 1.0 if gain is None else tl.rsqrt(tl.sum(squares) / DEPTH + eps)

    tiles = tl.cdiv(width, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        rows = weight_rows(tile, width, BLOCK_N, GATED)
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        residual = tl.load(out + columns, columns < width) if ACCUMULATE else 0.0
        weights = load_gemv_weights(
            values, group_scales, rows, 0, DEPTH, FORMAT, GROUP, GROUP_ROWS, BLOCK_K
        )
        sums = tl.sum(gemv_products(weights, inputs, 0, FORMAT, GROUP), 1) * factor
        scales, biases = load_scales_and_biases(row_scales, bias, rows)
        sums = sums[None, :] * scales + biases
        tl.store(out + columns, activate_tile(sums, ACTIVATION, GATED) + residual, columns < width)


@triton.jit
def _prefetch_rows(
    values: tl.tensor, rows: tl.tensor, WORDS: tl.constexpr, BLOCK_WORDS: tl.constexpr
) -> None:
    """Ask the L2 cache for rows of so many WORDS, while the kernel ahead still runs."""
    if not INTERPRETED:
        word = tl.minimum(tl.arange(0, BLOCK_WORDS // LINE_WORDS) * LINE_WORDS, WORDS - 1)
        lines = values + rows.to(tl.int64)[:, None] * WORDS + word[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines.to(tl.int64)],
            tl.int32, False, 1,
        )  # fmt: skip
