"""Which tiles paged attention takes for which step. They are chosen for an H100."""

from typing import NamedTuple

import torch
from torch import Tensor

from serve_app.engines.native.kernels.gemm.fp8 import FP8
from serve_app.engines.native.kernels.launch_triton import has_tma, shared_memory
from serve_app.engines.native.state.batch import Batch

# Two programs fit in an SM's shared memory, and one's loads overlap the other's arithmetic.
PROGRAMS_PER_MULTIPROCESSOR = 2
# In a step of more tokens than this, most tiles of keys need no mask, and so can come by TMA.
LARGE_STEP_TOKENS = 512
# Beyond this, prefill so outweighs the step's decode rows that wider tiles pay, which those waste.
HUGE_STEP_TOKENS = 2048
# The shared memory that a three-stage pipeline of K and V takes, with heads of 256.
BULKY_PIPELINE_BYTES = 128 * 1024
# The rows of one wgmma instruction. A KV head with more query heads gets several programs.
MAX_LANES = 64


class Tiling(NamedTuple):
    lanes: int
    keys: int  # in a tile
    stages: int
    warps: int = 4
    programs_per_multiprocessor: int = PROGRAMS_PER_MULTIPROCESSOR
    by_tma: bool = False  # tiles that need no mask come by TMA
    fixed_top: bool = False  # and do not move the softmax's maximum; see paged_triton.py
    registers: int | None = None  # the most for a thread, so that all the programs fit


def choose_tiling(q: Tensor, layer_cache: Tensor, batch: Batch, dims: int) -> Tiling:
    """Wider heads and float32 get smaller tiles, to fit in shared memory and registers."""
    if q.dtype == torch.float32:
        return Tiling(lanes=16, keys=32 if dims <= 256 else 16, stages=2)
    is_cramped = shared_memory(q.device) < BULKY_PIPELINE_BYTES
    if dims > 256:
        if is_cramped:
            return Tiling(lanes=16, keys=16, stages=2)
        # 64 lanes of 512 float32 sums fill the registers of four warps, so eight share them.
        return Tiling(MAX_LANES, keys=32, stages=2, warps=8, programs_per_multiprocessor=1)
    # With 64 lanes Hopper uses wgmma, which reads K and V from shared memory: FP8 would have to be
    # widened in registers and stored back. With 16 lanes it multiplies straight from registers.
    is_fp8_decode = layer_cache.dtype == FP8 and not batch.has_chunks
    lanes = 16 if is_fp8_decode and batch.shared_prefixes is None else MAX_LANES
    is_large = batch.has_chunks and len(q) > LARGE_STEP_TOKENS
    # TMA needs rows of a multiple of 16 bytes, and K apart from V.
    fits_tma = q.shape[2] * layer_cache.itemsize % 16 == 0 and len(layer_cache) == 2
    by_tma = is_large and fits_tma and has_tma(q.device)
    if by_tma and layer_cache.dtype != FP8 and not is_cramped:
        return _prefill_tiling(q, dims)
    if dims > 128:
        programs = 2 if layer_cache.dtype == FP8 else 1  # as many as fit in shared memory
        return Tiling(lanes, 32, 2 if is_cramped else 3, programs_per_multiprocessor=programs)
    return Tiling(lanes, keys=64, stages=3, by_tma=by_tma)


def _prefill_tiling(q: Tensor, dims: int) -> Tiling:
    """Prefill is bound by arithmetic. Small heads spend most of it on the softmax, which many
    programs hide from each other, and large ones on products, which large tiles feed best."""
    # float16 would not have the range for a fixed maximum.
    tiling = Tiling(MAX_LANES, 64, stages=3, by_tma=True, fixed_top=q.dtype == torch.bfloat16)
    if dims > 128:
        return tiling._replace(lanes=128, stages=2, warps=8, programs_per_multiprocessor=1)
    if tiling.fixed_top and dims <= 64:
        return tiling._replace(stages=2, programs_per_multiprocessor=5, registers=96)
    if tiling.fixed_top and len(q) > HUGE_STEP_TOKENS:
        return tiling._replace(lanes=128, stages=2, warps=8, registers=128)
    return tiling
