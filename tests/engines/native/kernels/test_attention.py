"""Both versions of paged attention against plain attention in float64.

Every place in the cache that holds no token of a live row is NaN.
"""

import dataclasses
import itertools
import random
from typing import NamedTuple

import pytest
import torch

from serve_app.engines.native.kernels.attention import paged as attention
from serve_app.engines.native.kernels.attention.paged import paged_attention
from serve_app.engines.native.state.batch import Batch

FP8 = torch.float8_e4m3fn
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Shape(NamedTuple):
    dtype: torch.dtype
    q_heads: int
    kv_heads: int
    head_dim: int
    block_tokens: int
    window: int | None = None
    softcap: float | None = None
    cache_dtype: torch.dtype | None = None
    sinks: bool = False
    gated: bool = False
    value_dim: int | None = None  # of latent attention


class Step(NamedTuple):
    decode: tuple = ()  # each row's length; 0 has finished
    chunks: tuple = ()  # (tokens, length)
    runs: tuple = ()  # (first row, rows, shared blocks)
    padding: int = 0  # tokens, and a few rows


def make_batch(step, block_tokens, device):
    rows = [(1, length) for length in step.decode] + list(step.chunks)
    rows += [(0, 0)] * min(step.padding, 3)
    counts, lengths = zip(*rows, strict=True)
    width = max(lengths) // block_tokens + 1
    tables = torch.randperm(len(rows) * width).view(len(rows), width) + 1
    runs = torch.tensor([[row, 1, 0] for row in range(len(rows))])
    for first, size, blocks in step.runs:
        tables[first : first + size, :blocks] = tables[first, :blocks].clone()
        runs[first : first + size] = torch.tensor([first, size, blocks * block_tokens])
    slots = torch.randperm(len(rows))

    def ints(values):
        return torch.as_tensor(values).to(device, torch.int32)

    return dataclasses.replace(
        Batch(**dict.fromkeys(field.name for field in dataclasses.fields(Batch))),
        slots=ints(slots),
        query_starts=ints([0, *itertools.accumulate(counts)]),
        kv_lengths=ints(lengths),
        block_tables=ints(tables[slots.argsort()]),
        num_decode_rows=ints([len(step.decode)]),
        has_chunks=bool(step.chunks),
        shared_prefixes=ints(runs) if step.runs else None,
    )


def live_rows(batch, block_tokens):
    """Each one's tokens, and the block and offset of each of its keys."""
    starts = batch.query_starts.tolist()
    for row, length in enumerate(batch.kv_lengths.tolist()):
        if length:
            keys = torch.arange(length, device=batch.slots.device)
            blocks = batch.block_tables[batch.slots[row], keys // block_tokens]
            yield slice(starts[row], starts[row + 1]), blocks, keys % block_tokens


def make_inputs(shape, step, batch):
    device = batch.slots.device
    tokens = int(batch.query_starts[-1]) + step.padding
    q = torch.randn(tokens, shape.q_heads, shape.head_dim, device=device) * 2
    parts, blocks = 1 if shape.value_dim else 2, batch.block_tables.numel() + 1
    size = (parts, blocks, shape.kv_heads, shape.block_tokens, shape.head_dim)
    cache = torch.full(size, torch.nan, dtype=shape.dtype, device=device)
    for _, blocks, offsets in live_rows(batch, shape.block_tokens):
        cache[:, blocks, :, offsets] = torch.randn_like(cache[:, blocks, :, offsets])
    return q.to(shape.dtype), cache.to(shape.cache_dtype or shape.dtype)


def sinks_of(q):
    """From negligible to most of a head's weight."""
    return torch.linspace(-2, 9, q.shape[1], device=q.device)


def gate_of(q):
    """The second half of each head of a wider tensor, as Qwen3.5's is."""
    return torch.cat([q, q.flip(-1)], dim=-1)[..., q.shape[-1] :]


def plain_attention(q, k, v, shape):
    k, v = (x.double().repeat_interleave(shape.q_heads // shape.kv_heads, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * shape.head_dim**-0.5
    if shape.softcap:
        scores = shape.softcap * (scores / shape.softcap).tanh()
    positions = torch.arange(len(k), device=q.device)
    age = positions[-len(q) :, None] - positions
    scores.masked_fill_((age < 0) | (age >= (shape.window or len(k))), -torch.inf)
    if shape.sinks:
        scores = torch.cat([scores, sinks_of(q)[:, None, None].expand(-1, len(q), 1)], dim=-1)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v[..., : shape.value_dim])
    return (out * gate_of(q).double().sigmoid() if shape.gated else out).flatten(1)


def attend(function, q, cache, batch, shape):
    options = {"window": shape.window, "softcap": shape.softcap, "value_dim": shape.value_dim}
    options["sinks"] = sinks_of(q) if shape.sinks else None
    options["gate"] = gate_of(q) if shape.gated else None
    return function(q, cache, batch, scale=shape.head_dim**-0.5, **options)


def assert_right(out, q, cache, batch, shape):
    cache, tolerance = cache.to(shape.dtype), TOLERANCES[shape.dtype]
    for tokens, blocks, offsets in live_rows(batch, shape.block_tokens):
        cached = cache[:, blocks, :, offsets]
        expected = plain_attention(q[tokens], cached[:, 0], cached[:, -1], shape)
        torch.testing.assert_close(out[tokens].double(), expected, rtol=0, atol=tolerance)


def check(function, shape, step, device, layers=1):
    torch.manual_seed(0)
    batch = make_batch(step, shape.block_tokens, device)
    for _ in range(layers):
        q, cache = make_inputs(shape, step, batch)
        assert_right(attend(function, q, cache, batch, shape), q, cache, batch, shape)


def random_step(rng, block_tokens, longest):
    decode, runs = [], []
    for _ in range(rng.randint(1, 4)):
        size, blocks = rng.choice([1, 2, 7]), rng.randint(0, longest // block_tokens)
        if size > 1 and blocks:
            runs.append((len(decode), size, blocks))
        tails = [rng.randint(1, longest) for _ in range(size)]
        decode += [blocks * block_tokens + tail if rng.random() < 0.8 else 0 for tail in tails]
    counts = [rng.randint(1, rng.choice([9, longest])) for _ in range(rng.randint(0, 3))]
    chunks = [(count, count + rng.choice([0, rng.randint(1, longest)])) for count in counts]
    return Step(decode, chunks, runs, padding=rng.randint(0, 2))


SHAPES = {
    "smollm": Shape(torch.float32, 3, 1, 64, 64),
    "gemma": Shape(torch.float16, 2, 1, 256, 64, window=70, softcap=3.0),
    "phi3": Shape(torch.float16, 2, 2, 96, 64, window=150),
    "many heads": Shape(torch.float16, 20, 1, 16, 64),
    "small blocks": Shape(torch.float16, 7, 1, 32, 16, window=40),
    "fp8": Shape(torch.float16, 4, 1, 32, 64, cache_dtype=FP8),
    "sinks and gate": Shape(torch.float16, 6, 2, 8, 64, sinks=True, gated=True),
    "latent": Shape(torch.float32, 5, 1, 32, 64, value_dim=24),
}
STEPS = {
    "decode": Step(decode=[1, 64, 0, 65, 130], padding=2),
    "split": Step(decode=[530]),
    "drafts": Step(chunks=[(3, 450)], padding=1),
    "mixed": Step(decode=[40, 0], chunks=[(1, 1), (37, 37), (5, 0), (30, 200)], padding=3),
    # The first row has finished, and one row ends where the prefix does.
    "runs": Step([0, 129, 140, 0, 200, 131, 133, 9, 64, 70], runs=[(0, 7, 2), (8, 2, 1)]),
}
REAL_SHAPES = {
    "8b": Shape(torch.bfloat16, 32, 8, 128, 64),
    "smollm": Shape(torch.bfloat16, 9, 3, 64, 64),
    "phi3": Shape(torch.float16, 4, 4, 96, 64, window=500, softcap=20.0),
    "gemma": Shape(torch.bfloat16, 8, 4, 256, 64, window=1000, softcap=50.0),
    "fp8": Shape(torch.bfloat16, 28, 4, 128, 64, cache_dtype=FP8),
    "qwen3.5": Shape(torch.bfloat16, 16, 4, 256, 64, gated=True),
    "gpt-oss": Shape(torch.bfloat16, 16, 2, 64, 64, sinks=True),
    "gemma 4": Shape(torch.bfloat16, 16, 2, 512, 64),
    "glm": Shape(torch.bfloat16, 20, 1, 576, 64, value_dim=512),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("step", STEPS)
def test_the_twin(shape, step, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 16)
    monkeypatch.setattr(attention, "GROUP_ELEMENTS", 1 << 15)
    check(paged_attention.twin, SHAPES[shape], STEPS[step], torch.device("cpu"), layers=2)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel(device, shape):
    for step in STEPS.values():
        check(paged_attention.triton, SHAPES[shape], step, device)


def test_a_kv_head_with_more_query_heads_than_a_program_takes(device):
    shape = Shape(torch.float16, 132, 2, 16, 64, sinks=True)
    check(paged_attention.triton, shape, Step([200], [(2, 9)]), device)


def test_layers_can_share_a_plan(device):
    check(paged_attention.triton, SHAPES["smollm"], STEPS["split"], device, layers=2)


def test_a_long_prefix_of_few_rows_is_both_shared_and_split(device):
    step = Step(decode=[520, 0, 800], runs=[(0, 3, 8)])
    check(paged_attention.triton, SHAPES["many heads"], step, device)


def test_a_chunk_of_several_tiles_is_split_over_a_long_context(device):
    check(paged_attention.triton, SHAPES["many heads"], Step(chunks=[(4, 900)]), device)


@pytest.mark.parametrize("window", [None, 200])
def test_a_large_step(device, window):
    step = Step([70, 81], [(330, 400)], runs=[(0, 2, 1)], padding=200)
    check(paged_attention.triton, Shape(torch.float16, 2, 1, 32, 64, window), step, device)


def check_outlying_key(shape, step, device, score):
    """One early key scores so much for every query, where the others score about 0 to 10."""
    torch.manual_seed(0)
    batch = make_batch(step, shape.block_tokens, device)
    q, cache = make_inputs(shape, step, batch)
    q[..., 0] = 8
    for _, blocks, offsets in live_rows(batch, shape.block_tokens):
        cache[0, blocks[70], :, offsets[70], 0] = score * shape.head_dim**0.5 / 8
    assert_right(attend(paged_attention.triton, q, cache, batch, shape), q, cache, batch, shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("score", [-200, 60, 200])  # the last overflows
def test_a_fixed_maximum_loses_nothing(device, monkeypatch, window, score):
    """In float32, since the interpreter has no bfloat16."""
    from serve_app.engines.native.kernels.attention import dispatch_triton, paged_triton

    tiling = dispatch_triton.Tiling(32, 64, stages=2, by_tma=True, fixed_top=True)
    monkeypatch.setattr(paged_triton, "choose_tiling", lambda *_: tiling)
    shape = Shape(torch.float32, 2, 1, 32, 64, window, sinks=True)
    check_outlying_key(shape, Step([256], [(20, 260)]), device, score)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["8b", "gpt-oss", "qwen3.5"])
def test_a_long_prompt_with_one_key_far_above_the_rest(device, shape):
    for score in (60, 200):
        check_outlying_key(REAL_SHAPES[shape], Step([900], [(2100, 3000)]), device, score)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", REAL_SHAPES)
def test_real_sizes(device, shape):
    rng = random.Random(0)
    steps = [
        Step(decode=[65_000]),
        Step(decode=[rng.randint(100, 2000) for _ in range(256)]),
        Step(decode=[2048 + rng.randint(1, 190) for _ in range(100)], runs=[(0, 100, 32)]),
        Step(decode=[300, 9000], chunks=[(2048, 2048), (700, 3000), (5, 5000)], padding=200),
        Step(decode=[70], chunks=[(17, 17), (63, 64), (65, 1200), (400, 0)], padding=200),
        Step(chunks=[(3, 40)], padding=600),
        Step(chunks=[(40, 60_000)]),
        *(random_step(rng, 64, rng.choice([200, 3000])) for _ in range(8)),
    ]
    for step in steps:
        check(paged_attention.triton, REAL_SHAPES[shape], step, device)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [Step(decode=[65_536]), Step(chunks=[(128, 65_536)])])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_an_fp8_cache_keeps_its_accuracy_over_64k_tokens(device, step, head_dim):
    """Soft attention over values that are all near one sums 65,536 like terms. The 14 bits that
    Hopper's FP8 tensor cores accumulate in would stop counting them long before the end."""
    torch.manual_seed(0)
    shape = Shape(torch.bfloat16, 8, 2, head_dim, 64, cache_dtype=FP8)
    batch = make_batch(step, shape.block_tokens, device)
    q, cache = make_inputs(shape, step, batch)
    q /= 8
    cache[1] = (cache[1].float() / 4 + 1).to(FP8)
    out = attend(paged_attention, q, cache, batch, shape)
    [(tokens, blocks, offsets)] = live_rows(batch, shape.block_tokens)
    cached = cache.float()[:, blocks, :, offsets]
    expected = plain_attention(q[tokens], cached[:, 0], cached[:, 1], shape)
    torch.testing.assert_close(out[tokens].double(), expected, rtol=2**-7, atol=0)


@pytest.mark.gpu
def test_a_graph_follows_the_batch_and_repeats_exactly(device):
    shape, step = REAL_SHAPES["8b"], Step(decode=[9000, 700, 3000, 4000], runs=[(2, 2, 30)])
    batch = make_batch(step, shape.block_tokens, device)
    q, cache = make_inputs(shape, step, batch)
    attend(paged_attention, q, cache, dataclasses.replace(batch), shape)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [attend(paged_attention, q, cache, batch, shape) for _ in range(50)]
    for lengths in ([9000, 700, 3000, 4000], [5, 600, 2000, 1921]):
        batch.kv_lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert_right(outs[0], q, cache, batch, shape)
        assert all(torch.equal(out, outs[0]) for out in outs)


def test_the_plan_of_the_modules_worked_example(device):
    from serve_app.engines.native.kernels.attention import split_kv_triton as split_kv

    batch = make_batch(Step([1536, 300, 280], [(20, 20)], runs=[(1, 2, 4)]), 64, device)
    sizes = split_kv.SplitKVSizes(tokens=16, keys=64, target_items=4)
    plan = split_kv.plan_attention(batch, torch.Size([23, 4, 16]), None, sizes)
    items = plan.items[: plan.num_items.item()].tolist()
    assert [(i[0], i[1], i[4], i[5], i[6] if i[7] else "final") for i in items] == [
        (1, 2, 0, 256, 0),
        (0, 1, 0, 512, 2),
        (0, 1, 512, 1024, 3),
        (0, 1, 1024, 1536, 4),
        (1, 1, 256, 300, 5),
        (2, 1, 256, 280, 6),
        (19, 4, 0, 20, "final"),
        (3, 16, 0, 16, "final"),
    ]


def test_a_plan_fits_its_table_when_the_steps_work_passes_32_bits(device):
    from serve_app.engines.native.kernels.attention.split_kv_triton import (
        SplitKVSizes,
        plan_attention,
    )

    tokens, length, cut = 65536, 300_000, SplitKVSizes(tokens=8, keys=64, target_items=66)
    assert tokens // cut.tokens * length > 2**31
    batch = make_batch(Step(decode=(length,), chunks=((tokens, length),)), 64, device)
    plan = plan_attention(batch, torch.Size([1 + tokens, 8, 16]), None, cut)
    assert plan.num_items.item() == 1 + tokens // cut.tokens <= len(plan.items)
