"""Which tiles the experts' kernels take for which shape. They are chosen for an H100."""

import torch
from triton import cdiv, next_power_of_2

from serve_app.engines.native.kernels.formats.four_bit import FourBit
from serve_app.engines.native.kernels.formats.fp8 import BlockFp8
from serve_app.engines.native.kernels.formats.matrix import Matrix
from serve_app.engines.native.kernels.launch_triton import has_tma, shared_memory
from serve_app.engines.native.kernels.moe.gemv_triton import ExpertGemv
from serve_app.engines.native.kernels.moe.grouped_triton import GroupedGemm

FEW_PAIRS = 16  # Up to this many for each expert, reading the weights is the limit.
LONG_FP8_ROW = 1024  # Shorter rows would not fill a pipeline of wide steps.


def choose_expand(matrix: Matrix) -> ExpertGemv:
    return _gemv(matrix, rows=8)


def choose_contract(matrix: Matrix) -> ExpertGemv:
    return _gemv(matrix, rows=4)


def _gemv(matrix: Matrix, rows: int) -> ExpertGemv:
    warp_columns = 1024 if isinstance(matrix.format, FourBit) else 256  # one run for each thread
    warps = min(next_power_of_2(cdiv(matrix.shape[1], warp_columns)), 4)
    return ExpertGemv(rows, warps * warp_columns, warps)


def choose_grouped(matrix: Matrix, pairs_per_expert: float) -> GroupedGemm:
    values, format = matrix.values, matrix.format
    if values.dtype == torch.float32:
        return GroupedGemm(16, 64, 32, 4, 2)
    if isinstance(format, FourBit):
        # A second tile would dequantize an expert again, so one has room for twice the average.
        if pairs_per_expert <= FEW_PAIRS / 2:
            return GroupedGemm(16, 64, 256, 4, 3)
        # Older GPUs have too little shared memory and too few registers for the largest.
        if pairs_per_expert <= FEW_PAIRS or not has_tma(values.device):
            return GroupedGemm(32, 64, 128, 4, 4)
        # Two of these fit a multiprocessor, and one dequantizes while the other multiplies.
        return GroupedGemm(128, 128, 128, 4, 3, halves_last=True)
    if pairs_per_expert <= FEW_PAIRS:
        if not format.is_fp8:
            return GroupedGemm(16, 64, 128, 4, 4)
        if matrix.shape[1] >= LONG_FP8_ROW:
            return GroupedGemm(16, 64, 256, 4, 3)
        # A program must first find its expert and tokens. More rows make that worth its while.
        return GroupedGemm(16, 128, 128, 4, 3)
    if isinstance(format, BlockFp8):
        return GroupedGemm(64, 128, 128, 4, 3, halves_last=True)
    stage_bytes = (128 + 256) * 128
    stages = min(4, shared_memory(values.device) // stage_bytes)
    return GroupedGemm(128, 256, 128 // values.itemsize, 8, stages)
