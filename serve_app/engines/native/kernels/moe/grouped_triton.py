"""Grouped GEMM: every expert's tokens times that expert's matrix, in one launch.

A pair is one token with one of its experts, numbered token * k + rank. Pairs are listed by expert,
and each program takes a tile of one expert's list. The grid follows from shapes alone, so a graph
can hold it.
"""

from dataclasses import dataclass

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
    store_tile,
    weight_rows,
)
from serve_app.engines.native.kernels.gemm.linear import Projection
from serve_app.engines.native.kernels.launch_triton import dependent_launch, wait_for_inputs
from serve_app.engines.native.kernels.moe.routing_triton import ExpertLists


@dataclass(frozen=True)
class GroupedGemm:
    block_t: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    halves_last: bool = False  # an expert's last tile has half as many tokens, where those suffice

    def __call__(
        self,
        x: Tensor,
        scales: Tensor | None,
        projection: Projection,
        lists: ExpertLists,
        out: Tensor,
        limit: float | None = None,
    ) -> None:
        """Fill out [pairs, width]. x has a row for each token, or one for each pair."""
        experts, pairs = len(lists.lengths), len(out)
        most_tiles = min(pairs, experts + pairs // self.block_t)
        across = triton.cdiv(projection.matrix.shape[0] // experts, self.block_n)
        _grouped_kernel[(most_tiles * across,)](
            out, x, scales, len(x), projection.bias, *lists, lists.pairs.stride(0),
            EXPERTS=experts, EXPERT_LANES=triton.next_power_of_2(experts), ACROSS=across,
            WIDTH=out.shape[1], DEPTH=x.shape[1], PAIRS_PER_ROW=pairs // len(x), LIMIT=limit,
            BLOCK_T=self.block_t, BLOCK_N=self.block_n, BLOCK_K=self.block_k, STAGES=self.stages,
            HALVES_LAST=self.halves_last, QUICK=x.is_cuda and x.itemsize < 4, num_warps=self.warps,
            **matrix_arguments(projection.matrix), **epilogue_options(projection),
            **dependent_launch(x.device),
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_inputs", "list_stride"])
def _grouped_kernel(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, num_inputs: tl.tensor, bias: tl.tensor,
    lists: tl.tensor, lengths: tl.tensor, list_stride: tl.tensor,
    values: tl.tensor, group_scales: tl.tensor, row_scales: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    EXPERTS: tl.constexpr, EXPERT_LANES: tl.constexpr, ACROSS: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, LIMIT: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    HALVES_LAST: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, QUICK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    lane = tl.arange(0, EXPERT_LANES)
    all_lengths = tl.load(lengths + lane, lane < EXPERTS, 0)
    tiles = tl.cdiv(all_lengths, BLOCK_T)
    earlier = tl.cumsum(tiles) <= tl.program_id(0) // ACROSS
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    # An expert's tiles go down its list first, so that they read each weight at the same time.
    within = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0)) * ACROSS
    length = tl.load(lengths + expert)
    down = tl.cdiv(length, BLOCK_T)
    top, tile = within % down * BLOCK_T, within // down
    RUN: tl.constexpr = PAIRED_ROWS if GATED else BLOCK_N // 2
    rows = expert * (2 if GATED else 1) * WIDTH + weight_rows(tile, WIDTH, BLOCK_N, GATED, RUN)

    is_short = HALVES_LAST and length - top <= BLOCK_T // 2
    for HALVED in tl.static_range(2 if HALVES_LAST else 1):  # Each height has code of its own.
        if is_short == HALVED:
            place = top + tl.arange(0, BLOCK_T >> HALVED)
            real = place < length
            pairs = tl.load(lists + expert * list_stride + place, real, 0)
            sums = _multiply(
                x, x_scales, num_inputs, pairs // PAIRS_PER_ROW, real, values, group_scales, rows,
                DEPTH, FORMAT, GROUP, GROUP_ROWS, RUN, BLOCK_K, STAGES,
            )  # fmt: skip
            scales, biases = load_scales_and_biases(row_scales, bias, rows)
            result = activate_tile(sums * scales + biases, ACTIVATION, GATED, QUICK, RUN, LIMIT)
            store_tile(out, result.to(out.dtype.element_ty), pairs, real, tile, WIDTH, False)


@triton.jit
def _multiply(
    x: tl.tensor, x_scales: tl.tensor, num_inputs: tl.tensor, tokens: tl.tensor, real: tl.tensor,
    values: tl.tensor, group_scales: tl.tensor, rows: tl.tensor,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    RUN: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`gemm_tile` over whole rows. Where wide steps leave just 64 or 128 columns over, one narrow
    step takes those, and then no load needs a mask."""
    LEFT: tl.constexpr = DEPTH % BLOCK_K
    HAS_TAIL: tl.constexpr = (BLOCK_K > 128 and DEPTH > BLOCK_K) and (LEFT == 64 or LEFT == 128)
    BODY: tl.constexpr = DEPTH - LEFT if HAS_TAIL else DEPTH
    sums = gemm_tile(
        x, x_scales, num_inputs, tokens, real, values, group_scales, rows, DEPTH,
        0, (BODY + BLOCK_K - 1) // BLOCK_K, FORMAT, GROUP, GROUP_ROWS, RUN, BLOCK_K, STAGES,
        EVEN=BODY % BLOCK_K == 0, ONCE=False,
    )  # fmt: skip
    if HAS_TAIL:
        sums += gemm_tile(
            x, x_scales, num_inputs, tokens, real, values, group_scales, rows, DEPTH,
            BODY, 1, FORMAT, GROUP, GROUP_ROWS, RUN, LEFT, 1, EVEN=True, ONCE=False,
        )  # fmt: skip
    return sums
