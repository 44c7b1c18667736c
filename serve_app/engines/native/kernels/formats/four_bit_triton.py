"""Dequantizing four-bit weights in registers. `four_bit.py` describes their layout.

No code is converted with an instruction for that, which would be several times too slow. Its bits
are moved to where a float has them, and a multiplication that is needed anyway mends the exponent.
"""

import triton
import triton.language as tl

from serve_app.engines.native.kernels.formats import four_bit

CHUNK = tl.constexpr(four_bit.CHUNK)
ZERO_POINT_BITS = tl.constexpr(four_bit.ZERO_POINT_BITS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter runs no assembly.
BOTH_HALVES = tl.constexpr(0x10001)  # A 16-bit value times this fills both halves of a register.
# An E2M1 code in bfloat16's bits is 2^-126 of its value. The scales take all of that factor but
# this much, which would overflow large ones, and which the sums get afterwards.
FP4_HEADROOM = tl.constexpr(2.0**16)


@triton.constexpr_function
def scale_word_columns(format: str, group: int) -> int:
    """How many columns one word of `group_scales` serves."""
    return group if format == "int4" else 4 * group


@triton.jit
def decode_scale(word: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A group's float32 scale. For FP4 it is the word's lowest byte."""
    if FORMAT == "int4":
        scale = (word & ~ZERO_POINT_BITS).to(tl.float32, bitcast=True)
    elif FORMAT == "mxfp4":
        scale = ((word & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:  # e4m3, by its bits: a GPU without FP8 has no other way
        scale = ((word & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    return scale


@triton.jit
def dequantize_tile(
    values: tl.tensor, group_scales: tl.tensor, rows: tl.tensor, start: tl.tensor, depth: tl.tensor,
    DTYPE: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
    EVEN: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """[rows, BLOCK_K] weights from column `start`, zero past `depth`, and too small by
    `tile_factor`. The result is in the registers where a wgmma wants its left operand."""
    ROWS: tl.constexpr = rows.shape[0]
    CHUNKS: tl.constexpr = BLOCK_K // CHUNK
    SPAN: tl.constexpr = scale_word_columns(FORMAT, GROUP)
    SCALE_WORDS: tl.constexpr = (BLOCK_K + SPAN - 1) // SPAN
    rows = rows.to(tl.int64)[:, None]
    # Written so, Triton sees that the words are aligned, and copies 16 bytes at a time.
    word = (start // BLOCK_K * (BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8))[None, :]
    pointers = values + rows * (depth // CHUNK * 4) + word
    words = tl.load(pointers) if EVEN else tl.load(pointers, word < depth // CHUNK * 4, 0)
    words = words.reshape(ROWS, CHUNKS, 4)
    word, per_row = (start // SPAN + tl.arange(0, SCALE_WORDS))[None, :], tl.cdiv(depth, SPAN)
    pointers = group_scales + rows * per_row + word
    if SCALE_WORDS == 1:  # As a vector, the load is spread over all the threads.
        scales = tl.load(pointers.reshape(ROWS))[:, None]
    else:
        scales = tl.load(pointers) if EVEN else tl.load(pointers, word < per_row, 0)

    # From here on everything derives from those two loads and from constants alone. Only then does
    # Triton choose the wgmma's layout at the loads, instead of converting the finished tile.
    pairs: tl.tuple = ()
    for p in tl.static_range(4):
        if FORMAT == "int4":
            own = scales[:, :, None].broadcast_to(ROWS, SCALE_WORDS, CHUNKS // SCALE_WORDS)
            pairs += (_int4_pair(words, p, own.reshape(ROWS, CHUNKS, 1), DTYPE),)
        else:
            if FORMAT == "mxfp4" and CHUNKS == 2:  # This tile has only half of the word.
                half = scales >> start // BLOCK_K % 2 * 16
                own = tl.join(half, half >> 8)
            elif FORMAT == "mxfp4":  # Each chunk has one byte, and in NVFP4 each of its halves.
                own = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24))
            else:
                own = tl.join(scales >> p // 2 * 8, scales >> p // 2 * 8 + 16)
            pairs += (_fp4_pair(words, p, own.reshape(ROWS, CHUNKS, 1), FORMAT, DTYPE),)
    # [rows, chunk, c, p's high bit, its low bit, e], and then in the order of the columns
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    tile = tl.join(*_halves(joined, DTYPE))
    return tile.permute(0, 1, 3, 4, 2, 5).reshape(ROWS, BLOCK_K)


@triton.constexpr_function
def tile_factor(format: str, dtype: tl.dtype) -> float:
    return FP4_HEADROOM.value if format in ("mxfp4", "nvfp4") and dtype == tl.bfloat16 else 1.0


@triton.jit
def _int4_pair(
    words: tl.tensor, P: tl.constexpr, group: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """The float whose last bit is worth one (128 in bfloat16, 1,024 in float16) takes a code into
    its low bits as an addition. The zero point is put into the same float, and subtracted."""
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
    if INTERPRETED:
        codes = words >> 4 * P & 0xF * BOTH_HALVES | BASE * BOTH_HALVES
    else:  # The same in one instruction, which the compiler does not find.
        codes = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;", "=r,r,r",
            [words >> 4 * P, tl.full((), BASE * BOTH_HALVES, tl.int32)], tl.int32, True, 1,
        )  # fmt: skip
    offset = (group & ZERO_POINT_BITS | BASE | 0x8000) * BOTH_HALVES
    ONE: tl.constexpr = 0x3F80 if tl.bfloat16 == DTYPE else 0x3C00
    steps = _fma_pairs(codes, tl.full((), ONE * BOTH_HALVES, tl.int32), offset, DTYPE)
    return _multiply_pairs(steps, _twice(decode_scale(group, "int4"), DTYPE), DTYPE)


@triton.jit
def _fp4_pair(
    words: tl.tensor, P: tl.constexpr, group: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A code's sign goes to a float's, and its other three bits to the last two of the exponent
    and the first of the mantissa. E2M1's one subnormal value then is the float's too."""
    words = words.to(tl.uint32, bitcast=True)
    if tl.bfloat16 == DTYPE:  # One multiplication makes both of the shifted copies.
        SHIFT: tl.constexpr = P % 2 * 4
        codes = words >> P // 2 * 8 & (0xF * BOTH_HALVES << SHIFT)
        bits = codes * (2**6 + 2**12 >> SHIFT) & 0x81C0 * BOTH_HALVES
        pair = bits.to(tl.int32, bitcast=True)
        if FORMAT == "mxfp4":  # Add to the exponent: 2^110 is 2^126 / FP4_HEADROOM.
            scale = (group & 0xFF) * (BOTH_HALVES << 7) + (110 * BOTH_HALVES << 7)
        else:  # It has four bits, so its float32's upper half is exact.
            lifted = decode_scale(group, FORMAT) * (2.0**126 / FP4_HEADROOM)
            scale = (lifted.to(tl.int32, bitcast=True) >> 16) * BOTH_HALVES
    else:
        codes = words >> 4 * P & 0xF * BOTH_HALVES
        bits = codes << 9 & 0x0E00 * BOTH_HALVES | codes << 12 & 0x8000 * BOTH_HALVES
        unit = tl.full((), 0x7400 * BOTH_HALVES, tl.int32)  # 2^14 mends the exponent
        pair = _multiply_pairs(bits.to(tl.int32, bitcast=True), unit, DTYPE)
        scale = _twice(decode_scale(group, FORMAT), DTYPE)
    return _multiply_pairs(pair, scale, DTYPE)


@triton.jit
def _twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pair is two 16-bit floats in the halves of an int32. This one holds x in both."""
    return x.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * BOTH_HALVES


@triton.jit
def _halves(pair: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if INTERPRETED:
        low, high = pair.to(tl.int16), (pair >> 16).to(tl.int16)
    else:  # The assembler cancels this against the packing of the wgmma's operand.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1
        )
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    NEGATIVE_ZEROS: tl.constexpr = 0x8000 * BOTH_HALVES - 2**32  # Ampere has only the fma.
    return _fma_pairs(a, b, tl.full((), NEGATIVE_ZEROS, tl.int32), DTYPE)


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a_low, a_high = _halves(a, DTYPE)
        b_low, b_high = _halves(b, DTYPE)
        c_low, c_high = _halves(c, DTYPE)
        low, high = _twice(a_low * b_low + c_low, DTYPE), _twice(a_high * b_high + c_high, DTYPE)
        result = low & 0xFFFF | high << 16
    else:
        KIND: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
        result = tl.inline_asm_elementwise(
            "fma.rn." + KIND + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1
        )
    return result
