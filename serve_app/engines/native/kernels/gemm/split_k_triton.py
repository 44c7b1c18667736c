"""Split-K GEMM for the few tokens of a decode step, which takes as long as reading the weight.

A weight with too few rows to occupy the multiprocessors is also split along K. Whichever
of a tile's programs ends last adds up their sums, always in the same order.
Formats with scales by group have no other kernel, and use this one with larger tiles too.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engines.native.kernels.formats.tiles_triton import (
    gemm_tile,
    matrix_arguments,
)
from serve_app.engines.native.kernels.gemm.epilogue_triton import (
    PAIRED_ROWS,
    activate_tile,
    epilogue_options,
    load_scales_and_biases,
    output_for,
    store_tile,
    weight_rows,
)
from serve_app.engines.native.kernels.gemm.linear import Projection
from serve_app.engines.native.kernels.launch_triton import dependent_launch, wait_for_inputs

BLOCK_N = 64  # the least that a wgmma takes on its left, which gives the most programs
MAX_BLOCK_T = 64  # Beyond this, arithmetic counts too, and larger tiles win.
DECODE_TOKENS = tl.constexpr(MAX_BLOCK_T)
MAX_SPLIT_SUMS = 1 << 22  # over all of a GEMM's programs: two of 128 by 128 for each multiprocessor
MAX_SPLIT_TILES = 1024
SUMS_IN_FLIGHT = tl.constexpr(128 * 128)  # as a tile's splits are added up; more would spill


@cache
def _scratch(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each program's sums, and how many of each tile's have arrived: zero between GEMMs."""
    partials = torch.empty(MAX_SPLIT_SUMS, dtype=torch.float32, device=device)
    return partials, torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class SplitKGemm:
    block_t: int
    block_k: int
    stages: int
    splits: int = 1
    block_n: int = BLOCK_N
    warps: int = 4

    def __call__(
        self,
        x: Tensor,
        scales: Tensor | None,
        projection: Projection,
        dtype: torch.dtype,
        residual: Tensor | None,
    ) -> Tensor:
        num_tokens = len(x)
        rows, depth = projection.matrix.shape
        down, across = triton.cdiv(num_tokens, self.block_t), triton.cdiv(rows, self.block_n)
        if self.splits > 1:
            assert down * across <= MAX_SPLIT_TILES
            assert down * self.block_t * across * self.block_n * self.splits <= MAX_SPLIT_SUMS
        span = triton.cdiv(depth, self.splits * self.block_k) * self.block_k
        out = output_for(num_tokens, projection, dtype, residual)
        _split_k_kernel[(down, across, triton.cdiv(depth, span))](
            x, scales, projection.bias, out, *_scratch(x.device), num_tokens, projection.width,
            depth, span, int(residual is not None),
            BLOCK_T=self.block_t, BLOCK_N=self.block_n, BLOCK_K=self.block_k, STAGES=self.stages,
            EVEN=projection.matrix.format.group > 0 and depth % self.block_k == 0,
            num_warps=self.warps, **matrix_arguments(projection.matrix),
            **epilogue_options(projection), **dependent_launch(x.device),
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["num_tokens", "accumulate"])
def _split_k_kernel(
    x: tl.tensor, x_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, partials: tl.tensor,
    arrivals: tl.tensor, num_tokens: tl.tensor, width: tl.tensor, depth: tl.tensor,
    span: tl.tensor, accumulate: tl.tensor,
    values: tl.tensor, group_scales: tl.tensor, row_scales: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, EVEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    real = tokens < num_tokens
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    RUN: tl.constexpr = PAIRED_ROWS if GATED else BLOCK_N // 2
    rows = weight_rows(tile, width, BLOCK_N, GATED, RUN)
    scales, biases = load_scales_and_biases(row_scales, bias, rows)
    wait_for_inputs(PDL)
    sums = gemm_tile(
        x, x_scales, num_tokens, tokens, real, values, group_scales, rows, depth, split * span,
        tl.cdiv(tl.minimum(span, depth - split * span), BLOCK_K),
        FORMAT, GROUP, GROUP_ROWS, RUN, BLOCK_K, STAGES, EVEN, ONCE=BLOCK_T <= DECODE_TOKENS,
    )  # fmt: skip

    last = splits == 1
    if splits > 1:
        SIZE: tl.constexpr = BLOCK_T * BLOCK_N
        index = tl.program_id(0) * tl.num_programs(1) + tile
        cells = tl.arange(0, BLOCK_T)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        cells = partials + index * splits * SIZE + cells
        tl.store(cells + split * SIZE, sums, real[:, None])
        tl.debug_barrier()  # One thread announces the stores of all.
        last = tl.atomic_add(arrivals + index, 1, sem="acq_rel") == splits - 1
        if last:
            tl.store(arrivals + index, 0)
            sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
            AT_ONCE: tl.constexpr = max(min(SUMS_IN_FLIGHT // SIZE, 4), 1)
            for first in range(0, splits, AT_ONCE):
                for other in tl.static_range(AT_ONCE):
                    mask = real[:, None] & (first + other < splits)
                    sums += tl.load(cells + (first + other) * SIZE, mask, 0.0, cache_modifier=".cg")
    if last:
        result = activate_tile(sums * scales + biases, ACTIVATION, GATED, RUN=RUN)
        store_tile(out, result, tokens, real, tile, width, accumulate != 0)
