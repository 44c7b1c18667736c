"""Time the GEMM and MoE kernels' tiles at real shapes on a GPU, and print the best for each case.

    python benchmarks/tiles.py [REGEX ...]

It is for tuning the rules in kernels/gemm/dispatch_triton.py and kernels/moe/dispatch_triton.py. A
line has the microseconds of the present choice, and then those of the quickest tiles. Each is timed
in a CUDA graph that takes turns over more weights than the L2 cache holds, and is checked first.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, is_dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from triton.errors import TritonError

from serve_app.engines.native.kernels.compiler_triton import compile_ahead
from serve_app.engines.native.kernels.formats.four_bit import FourBit, Int4, Mxfp4
from serve_app.engines.native.kernels.formats.fp8 import BlockFp8, Fp8
from serve_app.engines.native.kernels.formats.matrix import Dense, Format, Matrix
from serve_app.engines.native.kernels.gemm import dispatch_triton, linear_triton
from serve_app.engines.native.kernels.gemm.gemv_triton import Gemv
from serve_app.engines.native.kernels.gemm.linear import Activation, Projection, linear
from serve_app.engines.native.kernels.gemm.norm import Norm
from serve_app.engines.native.kernels.gemm.split_k_triton import SplitKGemm
from serve_app.engines.native.kernels.gemm.streaming_triton import StreamingGemv
from serve_app.engines.native.kernels.moe import experts_triton
from serve_app.engines.native.kernels.moe.experts import ExpertWeights, apply_experts
from serve_app.engines.native.kernels.moe.gemv_triton import ExpertGemv
from serve_app.engines.native.kernels.moe.grouped_triton import GroupedGemm
from serve_app.engines.native.kernels.moe.routing import RoutingRule, route
from serve_app.engines.native.weights.formats.random import random_four_bit

GPU, DTYPE = torch.device("cuda", 0), torch.bfloat16
ROTATED_BYTES = 200e6  # four times an H100's L2 cache
MOST_COPIES = 24
SHOWN = 5

# Format, rows, columns and activation.
LINEARS: dict[str, tuple[Format, int, int, Activation | None]] = {
    "int4 qkv": (Int4(128), 6144, 4096, None),
    "int4 out": (Int4(128), 4096, 4096, None),
    "int4 gate_up": (Int4(128), 28672, 4096, "gated_silu"),
    "int4 down": (Int4(128), 4096, 14336, None),
    "bf16 router": (Dense(), 264, 2048, None),
    "bf16 qkv": (Dense(), 6144, 4096, None),
    "bf16 out": (Dense(), 4096, 4096, None),
    "block qkvz": (BlockFp8(128, 128), 12288, 2048, None),
    "block out": (BlockFp8(128, 128), 2048, 4096, None),
}
# Format, experts, hidden size, inner size, experts for each token and activation.
MIXTURES: dict[str, tuple[Format, int, int, int, int, Activation]] = {
    "qwen3.5-35b": (BlockFp8(128, 128), 257, 2048, 512, 9, "gated_silu"),
    "gpt-oss": (Mxfp4(), 32, 2880, 2880, 4, "clamped_swiglu"),
    "gemma4": (Dense(), 128, 2816, 704, 8, "gated_gelu_tanh"),
    "qwen3-30b": (Dense(), 128, 2048, 768, 8, "gated_silu"),
}


def linear_tiles(projection: Projection, tokens: int) -> Iterator[Any]:
    """None stands for cuBLAS, and "widen" for dequantizing first."""
    format, (rows, depth) = projection.matrix.format, projection.matrix.shape
    is_four_bit, block_t = isinstance(format, FourBit), min(max(tokens, 16), 128)
    if tokens == 1:
        streaming = [StreamingGemv(*each) for each in product((2, 4), (12, 16), (3, 4))]
        yield from streaming if is_four_bit else [Gemv(2048, 8, 8), Gemv(2048, 4, 4)]
        return
    # Tokens, columns, stages, rows and warps.
    if is_four_bit and tokens <= 64:
        shapes = [(block_t, *each, 64, 4) for each in [(128, 4), (256, 3), (256, 4)]]
        shapes += [(block_t, 256, 3, 128, warps) for warps in (4, 8)]
    elif is_four_bit:
        shapes = [(128, 128, *each) for each in [(3, 64, 4), (4, 128, 8), (3, 128, 4)]]
        shapes += [(64, 256, 3, 64, 4), (64, 256, 3, 128, 8)]
    elif tokens <= 64:
        shapes = [(block_t, 256 // projection.weight.itemsize, each, 64, 4) for each in (4, 7)]
        shapes += [(block_t, 128 // projection.weight.itemsize, 5, 128, 4)]
    else:
        shapes = [(64, 128, 6, 64, 4), (128, 128, 4, 128, 8), (128, 128, 4, 64, 8)]
    for (t, k, stages, n, warps), splits in product(shapes, (1, 2, 3, 4, 6, 8)):
        programs = -(-tokens // t) * -(-rows // n) * splits
        if splits == 1 or (programs <= 528 and programs * t * n <= 2**22 and depth >= 256 * splits):
            yield SplitKGemm(t, k, stages, splits, n, warps)
    if tokens > 64 and not format.is_fp8:
        yield "widen" if is_four_bit else None


def mixture_tiles(format: Format, pairs_per_expert: float) -> Iterator[GroupedGemm]:
    """Tokens, rows, columns, warps and stages."""
    if isinstance(format, FourBit) and pairs_per_expert <= 8:
        tiles = [(16, 64, 128, 4, 6), (16, 64, 256, 4, 4), (16, 128, 256, 4, 3)]
    elif isinstance(format, FourBit) and pairs_per_expert <= 32:
        tiles = [(32, 128, 128, 4, 3), (32, 128, 128, 8, 4)]
    elif isinstance(format, FourBit):
        tiles = [(128, 128, 128, 4, 2), (128, 256, 128, 8, 4), (256, 128, 128, 8, 3)]
    elif pairs_per_expert <= 32:
        columns = 256 if format.is_fp8 else 128
        tiles = [
            (16, 64, columns, 4, 3),
            (16, 128, columns // 2, 4, 3),
            (16, 128, columns // 2, 4, 4),
            (16, 64, 2 * columns, 4, 2),
        ]
    elif format.is_fp8:
        tiles = [(128, 128, 128, 8, 4), (128, 64, 128, 8, 3)]
    else:
        tiles = [(128, 256, 64, 8, 4), (128, 128, 64, 8, 3)]
    yield from (GroupedGemm(*each, halves_last=each[0] >= 64) for each in tiles)


def expert_gemvs(format: Format) -> list[ExpertGemv]:
    """Rows, columns and warps."""
    if isinstance(format, FourBit):
        tiles = [(2, 4096, 4), (4, 4096, 4)]
    else:
        tiles = [(4, 1024, 4), (2, 256, 1), (8, 2048, 8)]
    return [ExpertGemv(*each) for each in tiles]


@dataclass(frozen=True)
class Sweep:
    """Each call does the same on other weights, under whatever tile `choose` has set."""

    calls: Sequence[Callable[[], Tensor]]
    expected: Callable[[], Tensor]
    choose: Callable[[Any], None]  # "present" leaves the choice to the engine
    tiles: Sequence[Any]
    weight_bytes: float
    operations: float


@cache
def projections(format: Format, rows: int, depth: int, act: Activation | None) -> list[Projection]:
    def draw() -> Matrix:
        if isinstance(format, FourBit):
            return random_four_bit(format, rows, depth, depth**-0.5, torch.Generator(GPU))
        weight = torch.empty(rows, depth, device=GPU, dtype=DTYPE).normal_(0, depth**-0.5)
        return format.quantize(weight) if isinstance(format, Fp8) else Matrix(weight)

    if COMPILING:  # Nothing runs, so nothing is drawn.
        empty = format.allocate(
            lambda s, d: torch.empty(s, dtype=d, device=GPU), rows, depth, DTYPE
        )
        return [Projection(empty, None, act)]
    first = draw()
    copies = [
        replace(first, values=first.values.clone())
        for _ in range(min(int(ROTATED_BYTES // first.values.nbytes), MOST_COPIES))
    ]
    return [Projection(matrix, None, act) for matrix in [first, *copies]]


def linear_sweep(name: str, tokens: int) -> Sweep:
    _, rows, depth, _ = LINEARS[name]
    weights = projections(*LINEARS[name])
    x = torch.randn(tokens, depth, device=GPU, dtype=DTYPE)
    norm = Norm(torch.ones(depth, device=GPU), 1e-5) if rows > depth else None

    def choose(tile: Any) -> None:
        linear_triton.choose_gemm = dispatch_triton.choose_gemm
        linear_triton.widens_first = dispatch_triton.widens_first
        if tile != "present":
            linear_triton.widens_first = lambda *_: tile == "widen"  # type: ignore[assignment]
        if tile not in ("present", "widen"):
            linear_triton.choose_gemm = lambda *_, **__: tile

    return Sweep(
        [partial(linear, x, each, None, norm) for each in weights],
        partial(linear.twin, x, weights[0], None, norm),
        choose,
        list(linear_tiles(weights[0], tokens)),
        weights[0].weight.nbytes,
        2 * tokens * rows * depth,
    )


def mixture_sweep(name: str, tokens: int, half: str) -> Sweep:
    """The time is that of the whole layer, of which only one `half` takes other tiles."""
    format, count, hidden, inner, top_k, activation = MIXTURES[name]
    gate_up = projections(format, count * 2 * inner, hidden, activation)[0]
    down = projections(format, count * hidden, inner, None)[0]
    weights = ExpertWeights(count, gate_up, down, 7.0)
    x = torch.randn(tokens, hidden, device=GPU, dtype=DTYPE)
    rule, turns = RoutingRule(count=count, per_token=top_k), 16 if tokens == 1 else 2
    generator = torch.Generator(GPU).manual_seed(0)
    logits = torch.randn(turns, tokens, count, device=GPU, generator=generator)
    choices = [route.twin(each, rule) for each in logits]
    varied = (gate_up if half == "up" else down).matrix

    def choose(tile: Any) -> None:
        for function, present in PRESENT_CHOICES.items():

            def chosen(matrix: Matrix, *more: Any, present: Any = present) -> Any:
                return tile if tile != "present" and matrix is varied else present(matrix, *more)

            setattr(experts_triton, function, chosen)

    touched = len(choices[0].experts.unique())
    return Sweep(
        [partial(apply_experts, x, each, weights) for each in choices],
        partial(apply_experts.twin, x, choices[0], weights),
        choose,
        expert_gemvs(format)
        if tokens == 1
        else list(mixture_tiles(format, tokens * top_k / count)),
        (gate_up.weight.nbytes + down.weight.nbytes) * touched / count,
        6 * tokens * top_k * hidden * inner,
    )


PRESENT_CHOICES = {
    name: getattr(experts_triton, name)
    for name in ("choose_expand", "choose_contract", "choose_grouped")
}
COMPILING = "TILES_SHARE" in os.environ


def cases() -> Iterator[tuple[str, Callable[[], Sweep]]]:
    for name, (format, *_) in LINEARS.items():
        more = (256, 512, 1024) if isinstance(format, FourBit) else (512, 8192)
        for tokens in (1, 16, 32, 64, 128, *more):
            yield f"{name} T={tokens}", partial(linear_sweep, name, tokens)
    for name, tokens, half in product(MIXTURES, (1, 32, 128, 1024, 8192), ("up", "down")):
        yield f"{name} {half} T={tokens}", partial(mixture_sweep, name, tokens, half)


def microseconds(sweep: Sweep) -> float:
    calls = [*sweep.calls] * max(1, 4 // len(sweep.calls))
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    for _ in range(4):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return min(times)


def report(name: str, sweep: Sweep) -> str:
    expected, times, faults = sweep.expected().float(), {}, []
    for tile in ["present", *sweep.tiles]:
        label = "/".join(map(str, astuple(tile))) if is_dataclass(tile) else str(tile)
        sweep.choose(tile)
        try:
            error = (sweep.calls[0]() - expected).norm() / expected.norm()
        except (TritonError, RuntimeError, ValueError) as refusal:
            faults.append(f"{label} {str(refusal)[:60]!r}")
            continue
        times[label] = microseconds(sweep)
        if not error < 0.07:  # FP8 inputs make most of that
            faults.append(f"{label} WRONG by {error:.3f}")
    present = times.pop("present", float("nan"))
    best = sorted(times, key=times.__getitem__)[:SHOWN]
    least = times[best[0]] * 1e6 if best else float("nan")
    rates = f"{sweep.weight_bytes / least:.2f} TB/s {sweep.operations / least:.0f} TF"
    tiles = " ".join(f"{label}={times[label]:.1f}" for label in best)
    return f"{name}: {present:.1f} | {tiles} | {rates} {' '.join(faults[:2])}"


def compile_share(sweeps: dict[str, Callable[[], Sweep]], share: int, shares: int) -> None:
    """Triton's front end holds the GIL, so several processes fill its cache."""
    owners: dict[tuple[object, ...], int] = {}
    for name, make in sweeps.items():
        sweep, layer = make(), name.partition(" T=")[0]
        for tile in ["present", *sweep.tiles]:
            kernel: tuple[object, ...] = (name if tile == "present" else layer, tile)
            if isinstance(tile, SplitKGemm):  # Neither its splits nor the shape is compiled in.
                kernel = (LINEARS[layer][::3], replace(tile, splits=1))
            elif isinstance(tile, StreamingGemv):
                kernel = (layer, tile.block_n, tile.stages)
            if owners.setdefault(kernel, len(owners) % shares) == share:
                sweep.choose(tile)
                with suppress(TritonError, RuntimeError, ValueError):  # `report` will say
                    compile_ahead(sweep.calls[0], GPU)  # type: ignore[arg-type]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="of the cases to run")
    patterns = parser.parse_args().patterns
    chosen = {name: make for name, make in cases() if any(re.search(p, name) for p in patterns)}
    shares = len(os.sched_getaffinity(0))
    if COMPILING:
        compile_share(chosen, int(os.environ["TILES_SHARE"]), shares)
        return
    environments = [os.environ | {"TILES_SHARE": str(share)} for share in range(shares)]
    for compiler in [subprocess.Popen([sys.executable, *sys.argv], env=e) for e in environments]:
        compiler.wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name, make in chosen.items():
            print(report(name, make()), flush=True)


if __name__ == "__main__":
    main()
