"""A GEMV's products with four-bit weights.

Only tensor cores need weights as 16-bit floats, and a GEMV uses none. So a chunk's codes are
multiplied as they are, and its scale and zero point are applied once, to their sum.
"""

import triton
import triton.language as tl

from serve_app.engines.native.kernels.formats.four_bit_triton import (
    INTERPRETED,
    ZERO_POINT_BITS,
    decode_scale,
)

# FP4 codes become tiny float32s, so the inputs are raised by this to meet them.
INPUT_LIFT = tl.constexpr(2.0**90)
INT16_MAX = tl.constexpr(2**15 - 1)
SMALLEST_PEAK = tl.constexpr(1e-30)  # of a chunk's inputs, so that zeros have a step too


@triton.jit
def dot_chunks(
    words: tl.tensor, scales: tl.tensor, byte: tl.tensor, inputs: tl.tuple,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For a GEMV: each chunk's sum of products, float32 [rows, chunks].

    `words` is [rows, chunks, 4], and `scales` has each chunk's word, with its first `byte` there.
    `inputs` has for each p the float32 [1, chunks, 8] at the chunks' columns 8 p to 8 p + 7.
    """
    if FORMAT == "int4":
        result = _dot_int4_chunks(words, scales, inputs)
    else:
        result = _dot_fp4_chunks(words, scales, byte, inputs, FORMAT)
    return result


@triton.jit
def _dot_fp4_chunks(
    words: tl.tensor, scales: tl.tensor, byte: tl.tensor, inputs: tl.tuple, FORMAT: tl.constexpr
) -> tl.tensor:
    words = words.to(tl.uint32, bitcast=True)
    HALVES: tl.constexpr = 2 if FORMAT == "nvfp4" else 1  # NVFP4 has two groups in a chunk.
    result = tl.zeros(scales.shape, tl.float32)
    for half in tl.static_range(HALVES):
        sums = tl.zeros(words.shape, tl.float32)
        for p in tl.static_range(half * 4 // HALVES, (half + 1) * 4 // HALVES):
            even, odd = inputs[p].reshape(1, words.shape[1], 4, 2).split()
            sums += _small_e2m1(words, p) * (even * INPUT_LIFT)
            sums += _small_e2m1(words, p + 4) * (odd * INPUT_LIFT)
        result += tl.sum(sums, 2) * decode_scale(scales >> 8 * (byte + half), FORMAT)
    return result * (2.0**126 / INPUT_LIFT)


@triton.jit
def _small_e2m1(words: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """A float32 that is 2^-126 of the code's value, as in `_fp4_pair`. Only the last two nibbles
    lie too high for the multiplication, and need a shift first."""
    PLACE: tl.constexpr = 4 * (NIBBLE if NIBBLE < 6 else NIBBLE - 2)
    code = (words if NIBBLE < 6 else words >> 8) & 0xF << PLACE
    return (code * (2**22 + 2**28 >> PLACE) & 0x81C00000).to(tl.float32, bitcast=True)


@triton.jit
def _dot_int4_chunks(words: tl.tensor, scales: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    """In integers, two products to an instruction. A chunk's inputs are rounded to 16 bits, with a
    step that follows the largest of them, and so lose less than a bfloat16 result does."""
    peaks = tl.maximum(
        tl.maximum(tl.abs(inputs[0]), tl.abs(inputs[1])),
        tl.maximum(tl.abs(inputs[2]), tl.abs(inputs[3])),
    )
    step = tl.maximum(tl.max(peaks, 2), SMALLEST_PEAK) / INT16_MAX
    per_step = (1 / step)[:, :, None]
    sums = tl.zeros(words.shape, tl.int32)
    for p in tl.static_range(2):
        pairs = _round_to_int16(inputs[p] * per_step) & 0xFFFF
        pairs |= _round_to_int16(inputs[p + 2] * per_step) << 16
        even, odd = pairs.reshape(1, words.shape[1], 4, 2).split()
        codes = words >> 4 * p & 0x0F0F0F0F  # bytes for p and p + 2: even columns, and then odd
        sums = _dp2a(even, codes, sums, "lo")
        sums = _dp2a(odd, codes, sums, "hi")
    # This sum is of the inputs as they came, so that a NaN among them reaches the result.
    input_sum = tl.sum(inputs[0] + inputs[1] + inputs[2] + inputs[3], 2)
    total = tl.sum(sums, 2).to(tl.float32) * step - (scales & ZERO_POINT_BITS) * input_sum
    return total * decode_scale(scales, "int4")


@triton.jit
def _round_to_int16(x: tl.tensor) -> tl.tensor:
    """In the low half of an int32: the last bit of this float is worth one."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True)


@triton.jit
def _dp2a(pair: tl.tensor, codes: tl.tensor, sums: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`sums` plus the products of two int16s with the two bytes in one HALF of `codes`."""
    if INTERPRETED:
        two = codes if HALF == "lo" else codes >> 16
        result = sums + (pair << 16 >> 16) * (two & 0xFF) + (pair >> 16) * (two >> 8 & 0xFF)
    else:
        result = tl.inline_asm_elementwise(
            "dp2a." + HALF + ".s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [pair, codes, sums],
            tl.int32, True, 1,
        )  # fmt: skip
    return result
