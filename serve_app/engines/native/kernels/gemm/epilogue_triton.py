"""The epilogue that the GEMM kernels share, and which rows of the weight make a tile.

A tile is [tokens, BLOCK_N] sums. Under a gated activation it has a run of gates and then the run of
their partners, once or several times, so that it yields BLOCK_N / 2 columns of the output.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engines.native.kernels.gemm import linear
from serve_app.engines.native.kernels.gemm.linear import Projection

# With runs this long, one thread has both a gate and its partner, on either side of a wgmma.
PAIRED_ROWS = tl.constexpr(8)
SWIGLU_ALPHA = tl.constexpr(linear.SWIGLU_ALPHA)


def output_for(
    num_tokens: int, projection: Projection, dtype: torch.dtype, residual: Tensor | None
) -> Tensor:
    if residual is not None:
        return residual
    dtype = torch.float32 if projection.float32_output else dtype
    return projection.weight.new_empty((num_tokens, projection.width), dtype=dtype)


def epilogue_options(projection: Projection) -> dict[str, Any]:
    return {"ACTIVATION": projection.activation, "GATED": projection.gated}


@triton.jit
def weight_rows(
    tile: tl.tensor, width: tl.tensor, BLOCK_N: tl.constexpr, GATED: tl.constexpr,
    RUN: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """A tile that overhangs the output's `width` repeats the last row, so loads need no mask.
    A run is half of the tile, unless RUN says otherwise."""
    lanes = tl.arange(0, BLOCK_N)
    if GATED:
        LENGTH: tl.constexpr = BLOCK_N // 2 if RUN is None else RUN
        columns = tile * (BLOCK_N // 2) + lanes // (2 * LENGTH) * LENGTH + lanes % LENGTH
        rows = tl.minimum(columns, width - 1) + lanes // LENGTH % 2 * width
    else:
        rows = tl.minimum(tile * BLOCK_N + lanes, width - 1)
    return rows


@triton.jit
def load_scales_and_biases(
    row_scales: tl.tensor, bias: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """What to multiply these rows' sums by, [rows], and what then to add, [1, rows].

    No kernel writes these, so a caller may load them before `wait_for_inputs`. Loaded last, their
    latency adds to the kernel's time unless other tiles hide it: 2% of a decode step in FP8.
    """
    scales = 1.0 if row_scales is None else tl.load(row_scales + rows)
    biases = 0.0 if bias is None else tl.load(bias + rows)[None, :]
    return scales, biases


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, QUICK: tl.constexpr = False) -> tl.tensor:
    """QUICK takes the hardware's tanh: half the work, and good to 11 bits."""
    IS_GELU: tl.constexpr = ACTIVATION == "gelu" or ACTIVATION == "gated_gelu"
    if IS_GELU and not QUICK:
        result = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:  # The others are x (1 + tanh(u)) / 2, which is x sigmoid(2 u).
        if IS_GELU:
            # Fitted to the exact GELU within 3e-5, a tenth of the error of the hardware's tanh.
            square = tl.minimum(x * x, 36.0)
            u = x * (0.79749725 + square * (0.03701526 - 0.00035308 * square))
        elif ACTIVATION == "gated_silu":
            u = 0.5 * x
        elif ACTIVATION == "clamped_swiglu":
            u = 0.5 * SWIGLU_ALPHA * x
        else:
            u = 0.7978845608028654 * (x + 0.044715 * x * x * x)
        if QUICK:
            tanh = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, True, 1
            )
            result = 0.5 * x * tanh + 0.5 * x
        else:
            result = tl.fdiv(x, 1.0 + tl.exp(-2.0 * u))
    return result


@triton.jit
def activate_tile(
    sums: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr, QUICK: tl.constexpr = False,
    RUN: tl.constexpr = None, LIMIT: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    if GATED:
        TOKENS: tl.constexpr = sums.shape[0]
        HALF: tl.constexpr = sums.shape[1] // 2
        LENGTH: tl.constexpr = HALF if RUN is None else RUN
        runs = sums.reshape(TOKENS, HALF // LENGTH, 2, LENGTH)
        gate, up = runs.permute(0, 1, 3, 2).reshape(TOKENS, HALF, 2).split()
        if ACTIVATION == "clamped_swiglu":
            gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT) + 1.0
        result = activate(gate, ACTIVATION, QUICK) * up
    elif ACTIVATION is not None:
        result = activate(sums, ACTIVATION, QUICK)
    else:
        result = sums
    return result


@triton.jit
def store_tile(
    out: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
    accumulate: tl.tensor,
) -> None:
    """Write the `real` tokens' results to out [T, width], or add them to the residual there."""
    columns = tile * result.shape[1] + tl.arange(0, result.shape[1])
    pointers = out + tokens.to(tl.int64)[:, None] * width + columns[None, :]
    mask = real[:, None] & (columns < width)[None, :]
    if accumulate:
        result += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, result, mask)
