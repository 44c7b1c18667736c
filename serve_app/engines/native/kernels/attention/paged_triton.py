"""Paged FlashAttention: one kernel for decode, chunked prefill and cascade attention alike.

A program takes one work item of the step's split-KV plan and one KV head. The rows of its query
tile are called lanes: one for each of the item's tokens and each query head of that KV head. A
decode row fills few of the lanes, which costs nothing while memory bandwidth is the limit.

In latent attention (MLA) a cached vector is a key, and all of it but its rotary tail is the value.
The two pieces are loaded apart, so that each has a power of two for its width, and are read once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from serve_app.engines.native.kernels.attention.dispatch_triton import MAX_LANES, choose_tiling
from serve_app.engines.native.kernels.attention.merge_triton import (
    LOG2_E,
    LOWEST,
    gate_strides,
    merge_parts,
)
from serve_app.engines.native.kernels.attention.split_kv_triton import (
    SplitKVSizes,
    plan_attention,
    read_item,
)
from serve_app.engines.native.kernels.launch_triton import (
    dependent_launch,
    multiprocessors,
    wait_for_inputs,
)
from serve_app.engines.native.state.batch import Batch

# A softmax's denominator beyond this leaves too little of float32's range for the weighted values.
MAX_TOTAL = tl.constexpr(2.0**100)


def paged_attention(
    q: Tensor,
    layer_cache: Tensor,
    batch: Batch,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
    value_dim: int | None = None,
) -> Tensor:
    tokens, heads, head_dim = q.shape
    _, _, kv_heads, block_tokens, _ = layer_cache.shape
    value_dim, sharing = value_dim or head_dim, heads // kv_heads
    dims = _padded(value_dim)
    tiling = choose_tiling(q, layer_cache, batch, dims)
    # The query heads of one program, which all read one KV head.
    most = MAX_LANES if dims <= 256 else tiling.lanes
    group = max(size for size in range(1, min(sharing, most) + 1) if sharing % size == 0)
    groups, lanes = heads // group, max(tiling.lanes, triton.next_power_of_2(group))
    keys = min(tiling.keys, block_tokens)
    programs = multiprocessors(q.device) * tiling.programs_per_multiprocessor
    sizes = SplitKVSizes(lanes // group, keys, target_items=max(1, programs // groups))
    out_shape = torch.Size([tokens, heads, value_dim])
    plan = batch.once_for_all_tables(plan_attention, out_shape, window, sizes)

    k_tiles = v_tiles = None
    if tiling.by_tma:
        k_tiles, v_tiles = (
            TensorDescriptor.from_tensor(half.view(-1, head_dim), [keys, dims])
            for half in layer_cache
        )
    out = q.new_empty(tokens, heads * value_dim)
    _attend[(len(plan.items) * groups,)](
        out, q.contiguous(), layer_cache[0], layer_cache[-1], k_tiles, v_tiles,
        batch.block_tables, batch.block_tables.stride(0),
        plan.items, plan.num_items, plan.partials, plan.log_sums, sinks, gate, *gate_strides(gate),
        SCALE=(softcap or scale) * math.log2(math.e),
        CAP_SCALE=scale / softcap if softcap else None,
        WINDOW=window, GROUP=group, GROUPS=groups, KV_HEADS=kv_heads, HEAD_DIM=head_dim,
        VALUE_DIM=value_dim, BLOCK_TOKENS=block_tokens, LANES=lanes, KEYS=keys, DIMS=dims,
        TAIL_DIMS=_padded(head_dim - value_dim) if len(layer_cache) == 1 else 0,
        FIXED_TOP=tiling.fixed_top, maxnreg=tiling.registers,
        num_stages=tiling.stages, num_warps=tiling.warps, **dependent_launch(q.device),
    )  # fmt: skip
    merge_parts(out, plan, sinks, gate)
    return out


def _padded(size: int) -> int:
    """A side of a tile: a power of two, and no less than tensor cores take."""
    return max(16, triton.next_power_of_2(size))


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    out: tl.tensor, q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, k_tiles: tl.tensor,
    v_tiles: tl.tensor, block_tables: tl.tensor, table_stride: tl.tensor, items: tl.tensor,
    num_items: tl.tensor, partials: tl.tensor, log_sums: tl.tensor, sinks: tl.tensor,
    gate: tl.tensor, gate_stride: tl.tensor, gate_head_stride: tl.tensor,
    SCALE: tl.constexpr, CAP_SCALE: tl.constexpr, WINDOW: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    TAIL_DIMS: tl.constexpr, FIXED_TOP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One work item and one group of heads: the final result, or a partial one to be merged."""
    Q_HEADS: tl.constexpr = GROUP * GROUPS
    index, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    kv_head = group // (GROUPS // KV_HEADS)
    # Read before the wait: no kernel that may still be running writes the plan or the tables.
    first_token, tokens, position, slot, start, end, line, parts = read_item(items, index)
    if index >= tl.load(num_items):
        wait_for_inputs(PDL)
        return
    table = block_tables + slot.to(tl.int64) * table_stride
    first_key = start // KEYS * KEYS
    block = tl.load(table + first_key // BLOCK_TOKENS, first_key < end, 0)
    wait_for_inputs(PDL)

    lane, dim = tl.arange(0, LANES), tl.arange(0, DIMS)[None, :]
    token, head, real = lane // GROUP, group * GROUP + lane % GROUP, lane < tokens * GROUP
    row = (first_token + token).to(tl.int64)
    vectors = (row * Q_HEADS + head)[:, None]
    present = real[:, None] & (dim < VALUE_DIM)
    queries = _as_operand(tl.load(q + vectors * HEAD_DIM + dim, present, 0.0), k_cache)
    tails = None
    if TAIL_DIMS > 0:
        tail_dim = VALUE_DIM + tl.arange(0, TAIL_DIMS)[None, :]
        in_tail = real[:, None] & (tail_dim < HEAD_DIM)
        tails = _as_operand(tl.load(q + vectors * HEAD_DIM + tail_dim, in_tail, 0.0), k_cache)
    nothing = (
        tl.zeros((LANES, DIMS), tl.float32),
        tl.full((LANES,), LOWEST, tl.float32),
        tl.zeros((LANES,), tl.float32),
    )
    source = (k_cache, v_cache, k_tiles, v_tiles, table, kv_head)
    view = (position + token, start, end)
    if k_tiles is None:
        state = _scan(
            nothing, queries, tails, source, view, block, first_key, end,
            SCALE, CAP_SCALE, WINDOW, KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_TOKENS, KEYS,
        )  # fmt: skip
    else:
        # Between the window's edge and the diagonal, every lane sees every key. The diagonal goes
        # first. Every lane sees a key there too, and so has a maximum to start those tiles with.
        low = start
        if WINDOW is not None:
            low = tl.maximum(start, position + tokens - WINDOW)
        low = tl.minimum(tl.cdiv(low, KEYS), tl.cdiv(end, KEYS)) * KEYS
        high = tl.maximum(low, tl.minimum(position, end - 1) // KEYS * KEYS)
        state = _scan(
            nothing, queries, tails, source, view, None, high, end,
            SCALE, CAP_SCALE, WINDOW, KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_TOKENS, KEYS, STAGES=1,
        )  # fmt: skip
        if WINDOW is not None:
            state = _scan(
                state, queries, tails, source, view, block, first_key, low,
                SCALE, CAP_SCALE, WINDOW, KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_TOKENS, KEYS,
                STAGES=1,
            )  # fmt: skip
        state = _scan(
            state, queries, tails, source, view, None, low, high,
            SCALE, CAP_SCALE, WINDOW, KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_TOKENS, KEYS,
            MASKED=False, FIXED_TOP=FIXED_TOP,
        )  # fmt: skip
        if FIXED_TOP and tl.max(tl.where(real, state[2], 0.0)) > MAX_TOTAL:
            state = _scan(
                nothing, queries, tails, source, view, block, first_key, end,
                SCALE, CAP_SCALE, WINDOW, KV_HEADS, HEAD_DIM, VALUE_DIM, BLOCK_TOKENS, KEYS,
                STAGES=1,
            )  # fmt: skip
    weighted, top, total = state

    total = tl.maximum(total, 1e-30)  # a lane may see nothing of one part
    if sinks is not None:  # A partial result leaves it to the merge.
        total += tl.where(parts == 0, tl.exp2(tl.load(sinks + head) * LOG2_E - top), 0.0)
    result = weighted * (1 / total)[:, None]
    if parts == 0:
        if gate is not None:
            gates = gate + (row * gate_stride + head * gate_head_stride)[:, None] + dim
            result *= tl.sigmoid(tl.load(gates, present).to(tl.float32))
        tl.store(out + vectors * VALUE_DIM + dim, result, present)
    else:
        place = (line + token * parts) * Q_HEADS + head
        tl.store(log_sums + place, top + tl.log2(total), real)
        tl.store(partials + place[:, None] * VALUE_DIM + dim, result, present)


@triton.jit
def _as_operand(queries: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """The queries, in the type to which K and V are widened."""
    if cache.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # FP8 widens to this in one instruction, to bf16 in three
    return queries


@triton.jit
def _scan(
    state: tl.tuple, queries: tl.tensor, tails: tl.tensor, source: tl.tuple, view: tl.tuple,
    block: tl.tensor, first_key: tl.tensor, last_key: tl.tensor,
    SCALE: tl.constexpr, CAP_SCALE: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_TOKENS: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr = True, FIXED_TOP: tl.constexpr = False, STAGES: tl.constexpr = None,
) -> tl.tuple:  # fmt: skip
    """Fold tiles of keys into an online softmax, in base 2.

    `block` is looked up a tile ahead, so that the loads of K and V wait for no other load.

    The running maximum `top` is only there to keep the weights within a float's range. With
    FIXED_TOP it stays as it came, which spares finding a tile's maximum and rescaling the sums:
    about half of the softmax's work. Nothing is lost unless a score is some 69 above it, for
    e^69 is `MAX_TOTAL`. Then the caller must start again without.
    """
    weighted, top, total = state
    k_cache, v_cache, k_tiles, v_tiles, table, kv_head = source
    positions, start, end = view
    offset, dim = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    if block is None:
        block = tl.load(table + first_key // BLOCK_TOKENS, first_key < end, 0)
    for tile in tl.range(first_key, last_key, KEYS, num_stages=STAGES):
        key = tile + offset
        if MASKED:  # V is masked too: a recycled block may hold NaN, and 0 * NaN is NaN
            vector = (block.to(tl.int64) * KV_HEADS + kv_head) * BLOCK_TOKENS + tile % BLOCK_TOKENS
            within = offset[:, None] * HEAD_DIM + dim
            live = ((key >= start) & (key < end))[:, None]
            present = (dim < VALUE_DIM) & live
            k = tl.load(k_cache + vector * HEAD_DIM + within, present, 0.0)
            if tails is None:
                v = tl.load(v_cache + vector * HEAD_DIM + within, present, 0.0)
            else:
                v = k
                tail_dim = VALUE_DIM + tl.arange(0, tails.shape[1])[None, :]
                k_tails = k_cache + vector * HEAD_DIM + (offset[:, None] * HEAD_DIM + tail_dim)
                k_tails = tl.load(k_tails, (tail_dim < HEAD_DIM) & live, 0.0)
        else:
            vector = (block * KV_HEADS + kv_head) * BLOCK_TOKENS + tile % BLOCK_TOKENS
            k, v = k_tiles.load([vector, 0]), v_tiles.load([vector, 0])
        block = tl.load(table + (tile + KEYS) // BLOCK_TOKENS, tile + KEYS < end, 0)

        scores = tl.dot(queries, k.to(queries.dtype).T, input_precision="ieee")
        if tails is not None:
            scores = tl.dot(tails, k_tails.to(tails.dtype).T, scores, input_precision="ieee")
        if CAP_SCALE is not None:
            scores = 2 * tl.sigmoid(2 * CAP_SCALE * scores) - 1  # tanh
        if MASKED:
            visible = key[None, :] <= tl.minimum(positions, end - 1)[:, None]
            if WINDOW is not None:
                visible &= key[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        if not FIXED_TOP:
            new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
            decay = tl.exp2(top - new_top)
            weighted, top, total = weighted * decay[:, None], new_top, total * decay
        weights = tl.exp2(scores * SCALE - top[:, None])
        total += tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(queries.dtype), v.to(queries.dtype), weighted, input_precision="ieee"
        )
    return weighted, top, total
