"""Which GEMM kernel runs for which shape. The rules come from timings on an H100.

A model meets only a few tile sizes, whatever its token counts, and so compiles few kernels.
"""

import torch
from triton import cdiv, next_power_of_2

from serve_app.engines.native.kernels.formats.four_bit import FourBit
from serve_app.engines.native.kernels.formats.fp8 import BlockFp8
from serve_app.engines.native.kernels.formats.matrix import Matrix
from serve_app.engines.native.kernels.gemm.gemv_triton import Gemv
from serve_app.engines.native.kernels.gemm.linear import Projection
from serve_app.engines.native.kernels.gemm.persistent_triton import BLOCK_T, PersistentGemm
from serve_app.engines.native.kernels.gemm.split_k_triton import BLOCK_N, MAX_BLOCK_T, SplitKGemm
from serve_app.engines.native.kernels.gemm.streaming_triton import MAX_DEPTH, StreamingGemv
from serve_app.engines.native.kernels.launch_triton import multiprocessors, shared_memory

Gemm = Gemv | StreamingGemv | SplitKGemm | PersistentGemm | None  # None stands for cuBLAS.

# The relative time of one persistent GEMM tile of each width. Wide tiles load less for each sum.
TILE_TIMES = {64: 18, 128: 25, 256: 43}
MANY_TOKENS = 2048  # From here on the choice stays the same, so that nothing more is compiled.
MIN_SPLIT_BYTES = 1024  # of a weight's row for each split: less would not fill the load pipeline
MAX_SPLITS = 8  # One program adds up all of a tile's splits, and the others' processors idle.
# This many programs with a deep pipeline fill an H100's memory bus, so split-K would only add its
# reduction. It decides for weights of about 4,096 rows, where there is room for just two splits.
BUS_FILLING_TILES = 64
GEMV_STEP_BYTES = 4096  # of each row: one 16-byte load for each of a program's 256 threads
WIDEN_TOKENS = 512  # From here on, widening four-bit weights in memory costs less than it saves.
MIN_FOUR_BIT_SPLIT = 1024  # columns
DEEP_FOUR_BIT = 8192  # columns; from here on, doubling the splits leaves each one long enough
MIN_WAVE_FILL = 0.8  # With emptier waves than this, cuBLAS and a second kernel are quicker.


def widens_first(num_tokens: int, matrix: Matrix) -> bool:
    return isinstance(matrix.format, FourBit) and num_tokens >= WIDEN_TOKENS


def choose_gemm(num_tokens: int, projection: Projection, *, has_residual: bool) -> Gemm:
    if isinstance(projection.matrix.format, FourBit):
        return _four_bit(num_tokens, projection.matrix)
    weight = projection.weight
    (rows, depth), size = weight.shape, weight.element_size()
    if num_tokens == 1:
        return Gemv(block_k=max(min(next_power_of_2(depth), GEMV_STEP_BYTES // size), 16))
    if weight.dtype == torch.float32:
        return None
    if isinstance(projection.matrix.format, BlockFp8):
        return _block_fp8(num_tokens, weight)
    fp8, aligned = size == 1, depth % 16 == 0 and projection.width % 16 == 0
    if num_tokens <= MAX_BLOCK_T or (fp8 and not aligned):
        return _split_k(num_tokens, rows, depth * size, weight)
    # cuBLAS is as fast or faster wherever it needs no second kernel.
    fuses = projection.activation is not None or (
        has_residual and (fp8 or projection.bias is not None)
    )
    if fuses and aligned and not projection.float32_output and _is_hopper(weight.device):
        return _persistent(num_tokens, projection)
    return None


def _split_k(num_tokens: int, rows: int, row_bytes: int, weight: torch.Tensor) -> SplitKGemm:
    block_t = min(max(next_power_of_2(num_tokens), 16), MAX_BLOCK_T)
    tiles = cdiv(rows, BLOCK_N) * cdiv(num_tokens, block_t)
    spare = multiprocessors(weight.device) // tiles
    splits = max(min(spare, row_bytes // MIN_SPLIT_BYTES, MAX_SPLITS), 1)
    if block_t == MAX_BLOCK_T:
        step_bytes, stages = (256, 4) if spare else (128, 6)  # so that two programs fit together
    else:
        # With a deep pipeline, half of the multiprocessors can fill the memory bus.
        step_bytes, stages = 256, 7 if spare > 1 else 4
        splits = 1 if spare == 2 and tiles >= BUS_FILLING_TILES else splits
    room = shared_memory(weight.device) // ((BLOCK_N + block_t) * step_bytes)
    return SplitKGemm(block_t, step_bytes // weight.element_size(), min(stages, room), splits)


def _block_fp8(num_tokens: int, weight: torch.Tensor) -> SplitKGemm:
    (rows, depth), processors = weight.shape, multiprocessors(weight.device)
    large_tiles = cdiv(num_tokens, 128) * cdiv(rows, 128)
    if num_tokens > MAX_BLOCK_T and 2 * large_tiles > processors:
        return SplitKGemm(128, 128, 3, block_n=128, warps=8)
    gemm = _split_k(num_tokens, rows, depth, weight)
    # With tiles of 64 rows some multiprocessors would have two, and the others wait for them.
    is_uneven = large_tiles <= processors < 2 * large_tiles
    if gemm.block_t == 32 and is_uneven and _is_hopper(weight.device):
        return SplitKGemm(32, 128, 5, block_n=128)
    return gemm


def _four_bit(num_tokens: int, matrix: Matrix) -> Gemm:
    """These are bound by each multiprocessor's work and not by the memory bus, so splits go on
    until all have one program or two."""
    (rows, depth), device = matrix.shape, matrix.values.device
    if num_tokens == 1:
        return Gemv(4096, 8, 4) if depth > MAX_DEPTH else StreamingGemv()
    processors = multiprocessors(device)
    if not _is_hopper(device):  # Older GPUs have too little shared memory for the larger tiles.
        block_t = 16 if num_tokens <= 16 else 32
    elif num_tokens > MAX_BLOCK_T and cdiv(num_tokens, 128) * cdiv(rows, 128) > processors:
        return SplitKGemm(128, 128, 3, block_n=128)
    else:
        block_t = 128 if num_tokens > 128 else min(max(next_power_of_2(num_tokens), 16), 64)
    tiles = cdiv(rows, BLOCK_N) * cdiv(num_tokens, block_t)
    programs = 2 * processors if block_t == 16 else 3 * processors // 2
    most = max(min(programs // tiles, depth // MIN_FOUR_BIT_SPLIT, MAX_SPLITS), 1)
    splits = 2 ** (most.bit_length() - 1)  # Other counts divide the usual depths unevenly.
    if _is_hopper(device) and block_t in (32, 64):
        # Tiles of 128 rows load x half as often. With twice the splits, there are as many programs.
        if depth >= DEEP_FOUR_BIT and tiles <= programs and splits < MAX_SPLITS:
            return SplitKGemm(block_t, 256, 3, 2 * splits, block_n=128, warps=8)
        if block_t == 32 and tiles > 3 * processors:  # more than can run at once
            return SplitKGemm(block_t, 256, 3, block_n=128)
    return SplitKGemm(block_t, 128 if block_t == 128 else 256, 3, splits)


def _persistent(num_tokens: int, projection: Projection) -> PersistentGemm | None:
    """The tile that ends soonest, counting the last wave over the multiprocessors as full."""
    # The output tile takes shared memory too, and half as much under a gate.
    stages = {64: 8, 128: 6, 256: 4 if projection.gated else 3}
    if num_tokens >= MANY_TOKENS:
        return PersistentGemm(256, stages[256])
    if BLOCK_T < num_tokens < 4 * BLOCK_T and num_tokens % BLOCK_T:
        return None  # Too much of the tiles would be empty.
    rows, processors = len(projection.weight), multiprocessors(projection.weight.device)
    times = {
        width: cdiv(cdiv(num_tokens, BLOCK_T) * cdiv(rows, width), processors) * time
        for width, time in TILE_TIMES.items()
    }
    width = min(times, key=times.__getitem__)
    ideal = num_tokens / BLOCK_T * rows / 256 / processors * TILE_TIMES[256]
    is_dense = not projection.matrix.format.is_fp8
    if is_dense and num_tokens > BLOCK_T and ideal < MIN_WAVE_FILL * times[width]:
        return None  # cuBLAS has more tile sizes to fit the waves with.
    return PersistentGemm(width, stages[width])


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
