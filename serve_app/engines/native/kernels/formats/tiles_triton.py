"""The inner loops of every GEMM and GEMV, for each weight format.

A kernel takes `matrix_arguments`, chooses a tile's rows and calls one of these. Scales by group are
applied here, and scales by row are left to its epilogue.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from serve_app.engines.native.kernels.formats.four_bit_gemv_triton import dot_chunks
from serve_app.engines.native.kernels.formats.four_bit_triton import (
    CHUNK,
    INTERPRETED,
    dequantize_tile,
    scale_word_columns,
    tile_factor,
)
from serve_app.engines.native.kernels.formats.matrix import Matrix

# In a GEMV a thread takes this many neighbours of a row, and sums them by itself.
RUN = tl.constexpr(8)
WGMMA_ROWS = tl.constexpr(64)  # A wgmma wants this many on its left, and takes 8 on its right.


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    return {
        "values": matrix.values,
        "group_scales": matrix.group_scales,
        "row_scales": matrix.row_scales,
        "FORMAT": matrix.format.name,
        "GROUP": matrix.format.group,
        "GROUP_ROWS": matrix.format.group_rows,
    }


@triton.constexpr_function
def is_four_bit(format: str) -> bool:
    return format in ("int4", "mxfp4", "nvfp4")


@triton.jit
def gemm_tile(
    x: tl.tensor, x_scales: tl.tensor, num_inputs: tl.tensor, tokens: tl.tensor, real: tl.tensor,
    values: tl.tensor, group_scales: tl.tensor, rows: tl.tensor, depth: tl.tensor,
    first: tl.tensor, steps: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr, RUN_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr, EVEN: tl.constexpr, ONCE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [tokens, rows]: the `real` ones of these rows of x [num_inputs, depth], times these
    rows of the matrix, over `steps` of BLOCK_K columns from `first`.

    FP8 inputs come with `x_scales` [groups of columns, num_inputs]. `rows` alternates between two
    ranges in runs of RUN_ROWS. EVEN says that no step passes `depth`, and ONCE that no other
    program reads the same weights, so that the L2 cache need not keep them.
    """
    # Only the left operand can come from registers, where four-bit weights are dequantized.
    WEIGHTS_LEFT: tl.constexpr = is_four_bit(FORMAT) or tokens.shape[0] < WGMMA_ROWS or ONCE
    if WEIGHTS_LEFT:
        sums = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    else:
        sums = tl.zeros((tokens.shape[0], rows.shape[0]), tl.float32)
    PIECE: tl.constexpr = min(GROUP, BLOCK_K) if FORMAT == "block_fp8" else BLOCK_K
    EVICTION: tl.constexpr = "evict_first" if ONCE else ""
    x += tl.where(real, tokens, 0).to(tl.int64)[:, None] * depth
    row_starts = values + rows.to(tl.int64)[:, None] * depth
    if FORMAT == "fp8":
        token_scales = tl.load(x_scales + tokens, real, 0.0)
    tl.assume(steps > 0)  # Or the assembler sees sums that no wgmma made, and serializes them all.
    for step in tl.range(steps, num_stages=STAGES):
        for piece in tl.static_range(0, BLOCK_K, PIECE):
            start = tl.multiple_of(first + step * BLOCK_K + piece, PIECE)
            k = (start + tl.arange(0, PIECE))[None, :]
            if is_four_bit(FORMAT):
                block = dequantize_tile(
                    values, group_scales, rows, start, depth, x.dtype.element_ty, FORMAT, GROUP,
                    PIECE, EVEN,
                )  # fmt: skip
            elif EVEN:
                block = tl.load(row_starts + k, eviction_policy=EVICTION)
            else:
                block = tl.load(row_starts + k, k < depth, 0.0, eviction_policy=EVICTION)
            if EVEN and tokens.shape[0] >= WGMMA_ROWS:  # A mask would cost more than it saves.
                inputs = tl.load(x + k)
            else:
                inputs = tl.load(x + k, real[:, None] if EVEN else real[:, None] & (k < depth), 0.0)
            left, right = (block, inputs) if WEIGHTS_LEFT else (inputs, block)
            if FORMAT == "block_fp8":
                groups = tl.cdiv(depth, GROUP)
                group = tl.minimum(start // GROUP, groups - 1)
                of_tokens = tl.load(x_scales + group * num_inputs + tokens, real, 0.0)
                of_rows = _block_scales(
                    group_scales + group, rows, groups, GROUP_ROWS, RUN_ROWS, WEIGHTS_LEFT
                )
                of_left, of_right = (of_rows, of_tokens) if WEIGHTS_LEFT else (of_tokens, of_rows)
                sums += tl.dot(left, right.T) * (of_left[:, None] * of_right[None, :])
            else:
                sums = tl.dot(left, right.T, sums, input_precision="ieee")
        if is_four_bit(FORMAT):
            _wait_for_wgmmas()
    if WEIGHTS_LEFT:
        sums = sums.T
    if FORMAT == "fp8":
        sums *= token_scales[:, None]
    return sums * tile_factor(FORMAT, x.dtype.element_ty)


@triton.jit
def _wait_for_wgmmas() -> None:
    """A wgmma reads its left operand's registers while it runs. Triton lets a step's wgmmas run on
    into the next step, which dequantizes into those same registers (triton-lang/triton#9433)."""
    if not INTERPRETED and (cuda_capability_geq(9) and not cuda_capability_geq(10)):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _block_scales(
    scales: tl.tensor, rows: tl.tensor, stride: tl.tensor,
    GROUP_ROWS: tl.constexpr, RUN_ROWS: tl.constexpr, WEIGHTS_LEFT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row's. With the weights on the right a thread has sums for a quarter of all the rows, so
    it pays to know when those lie in just two blocks."""
    if not WEIGHTS_LEFT and rows.shape[0] <= 2 * GROUP_ROWS:
        lower = tl.load(scales + tl.min(rows) // GROUP_ROWS * stride)
        upper = tl.load(scales + tl.max(rows) // GROUP_ROWS * stride)
        result = tl.where(tl.arange(0, rows.shape[0]) & RUN_ROWS == 0, lower, upper)
    else:
        result = tl.load(scales + rows // GROUP_ROWS * stride)
    return result


@triton.constexpr_function
def gemv_lanes(format: str, block_k: int) -> int:
    """How many partial sums a GEMV keeps for each row."""
    return block_k // (CHUNK.value if format in ("int4", "mxfp4", "nvfp4") else RUN.value)


@triton.jit
def load_gemv_weights(
    values: tl.tensor, group_scales: tl.tensor, rows: tl.tensor, start: tl.tensor,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, GROUP_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """BLOCK_K columns of these rows and, if there are any, each lane's scales."""
    LANES: tl.constexpr = gemv_lanes(FORMAT, BLOCK_K)
    rows = rows.to(tl.int64)[:, None]
    if is_four_bit(FORMAT):
        word = (start // 8 + tl.arange(0, BLOCK_K // 8))[None, :]
        pointers, inside = values + rows * (DEPTH // 8) + word, word < DEPTH // 8
        block = tl.load(pointers, inside, 0, eviction_policy="evict_first")
    else:
        k = start + tl.max_contiguous(tl.arange(0, BLOCK_K), RUN)[None, :]
        block = tl.load(values + rows * DEPTH + k, k < DEPTH, 0.0, eviction_policy="evict_first")
    if group_scales is None:
        result: tl.tuple = (block,)
    else:
        SPAN: tl.constexpr = scale_word_columns(FORMAT, GROUP) if is_four_bit(FORMAT) else GROUP
        k = (start + tl.arange(0, LANES) * (BLOCK_K // LANES))[None, :]
        pointers = group_scales + rows // GROUP_ROWS * ((DEPTH + SPAN - 1) // SPAN) + k // SPAN
        # Loaded as a vector, they are spread over the threads as the weights' lanes are.
        inside = (k < DEPTH).broadcast_to(pointers.shape)
        scales = tl.load(pointers.reshape(pointers.numel), inside.reshape(pointers.numel), 0)
        result = (block, scales.reshape(pointers.shape))
    return result


@triton.jit
def gemv_step(
    weights: tl.tuple, x: tl.tensor, gain: tl.tensor, start: tl.tensor,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """What `load_gemv_weights` gave, times its columns of x times `gain`: partial sums
    [rows, lanes], and those of the squares of x [1, lanes], from which an RMS norm follows."""
    inputs, squares = load_gemv_inputs(x, gain, start, DEPTH, FORMAT, BLOCK_K)
    return gemv_products(weights, inputs, start, FORMAT, GROUP), squares


@triton.jit
def load_gemv_inputs(
    x: tl.tensor, gain: tl.tensor, start: tl.tensor,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:  # fmt: skip
    if is_four_bit(FORMAT):
        CHUNKS: tl.constexpr = BLOCK_K // CHUNK
        first = (start + tl.arange(0, CHUNKS) * CHUNK)[None, :, None]
        inputs: tl.tuple = ()
        squares = tl.zeros((1, CHUNKS), tl.float32)
        for p in tl.static_range(4):
            k = first + 8 * p + tl.arange(0, 8)[None, None, :]
            some = tl.load(x + k, k < DEPTH, 0.0).to(tl.float32)
            squares += tl.sum(some * some, 2)
            inputs += (some if gain is None else some * tl.load(gain + k, k < DEPTH, 0.0),)
    else:
        k = start + tl.max_contiguous(tl.arange(0, BLOCK_K), RUN)[None, :]
        some = tl.load(x + k, k < DEPTH, 0.0).to(tl.float32)
        squares = _sum_runs(some * some)
        inputs = (some if gain is None else some * tl.load(gain + k, k < DEPTH, 0.0),)
    return inputs, squares


@triton.jit
def gemv_products(
    weights: tl.tuple, inputs: tl.tuple, start: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    block = weights[0]
    if is_four_bit(FORMAT):
        CHUNKS: tl.constexpr = block.shape[1] // 4
        byte = (start + tl.arange(0, CHUNKS) * CHUNK)[None, :] // GROUP % 4
        words = block.reshape(block.shape[0], CHUNKS, 4)
        sums = dot_chunks(words, weights[1], byte, inputs, FORMAT)
    else:
        sums = _sum_runs(block.to(tl.float32) * inputs[0])
        if FORMAT == "block_fp8":
            sums *= weights[1]
    return sums


@triton.jit
def _sum_runs(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN)), 2)
