"""Random inputs for the tests of GEMMs, and how their results are judged."""

from dataclasses import replace

import pytest
import torch

from serve_app.engines.native.kernels.formats.four_bit import FourBit, Int4, Mxfp4, Nvfp4
from serve_app.engines.native.kernels.formats.fp8 import BlockFp8, Fp8, RowFp8
from serve_app.engines.native.kernels.formats.matrix import Dense, Matrix
from serve_app.engines.native.kernels.gemm.linear import Projection, linear
from serve_app.engines.native.kernels.gemm.norm import Norm, normalize
from serve_app.engines.native.weights.formats.random import random_four_bit

FORMATS = {
    "dense": Dense(),
    "fp8": RowFp8(),
    "block_fp8": BlockFp8(128, 128),
    "small_blocks": BlockFp8(32, 16),
    "int4": Int4(128),
    "int4_by_32": Int4(32),
    "mxfp4": Mxfp4(),
    "nvfp4": Nvfp4(),
}


def insist_on(monkeypatch, kind):
    """Send every GEMM one way, which then takes no large input to reach."""
    from serve_app.engines.native.kernels.gemm import dispatch_triton as dispatch
    from serve_app.engines.native.kernels.gemm import linear_triton as linear

    if (
        kind in ("persistent", "tall")
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability()[0] != 9
    ):
        pytest.skip("needs a Hopper GPU")
    gemm = {
        "gemv": dispatch.Gemv(256),
        "unsplit": dispatch.SplitKGemm(16, 64, 3),
        "split_k": dispatch.SplitKGemm(16, 64, 3, splits=6),
        "split_groups": dispatch.SplitKGemm(16, 128, 3, splits=2),
        "tall": dispatch.SplitKGemm(32, 128, 5, block_n=128),
        "persistent": dispatch.PersistentGemm(64, 3),
        "cublas": None,
    }[kind]
    monkeypatch.setattr(linear, "choose_gemm", lambda *_, **__: gemm)


def round_to_fp8_properly(device, monkeypatch):
    """The interpreter's own rounding to FP8 drops the carry into the exponent."""
    if device.type == "cpu":
        from triton.runtime import interpreter

        convert = interpreter._convert_float

        def rounding(values, source, target, mode):
            if not (source.is_fp32() and target.is_fp8e4nv()):
                return convert(values, source, target, mode)
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

        monkeypatch.setattr(interpreter, "_convert_float", rounding)


def half_type(device):
    """The interpreter has no bfloat16 arithmetic."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def random(device, *shape, std=1.0):
    return (torch.randn(*shape, device=device) * std).to(half_type(device))


def random_norm(device, width, *, centred=False):
    bias = torch.randn(width, device=device) if centred else None
    return Norm(torch.rand(width, device=device) + 0.5, 1e-5, bias)


def random_matrix(device, rows, depth, format, dtype=None):
    """Its scales differ widely, so that a kernel that takes the wrong one is far off."""
    if isinstance(format, FourBit):
        generator = torch.Generator(device).manual_seed(rows + depth)
        matrix = random_four_bit(format, rows, depth, depth**-0.5, generator)
        if isinstance(format, Int4):  # zero points of 6 to 9
            matrix.group_scales.add_(torch.randint_like(matrix.group_scales, -2, 2))
        if matrix.row_scales is not None:
            matrix.row_scales.mul_(torch.rand(rows, device=device) + 0.5)
        return matrix
    weight = torch.randn(rows, depth, device=device, dtype=dtype or half_type(device))
    weight *= depth**-0.5
    if not isinstance(format, Fp8):
        return Matrix(weight)
    matrix = format.quantize(weight)
    scales = matrix.group_scales if format.group else matrix.row_scales
    scales.mul_(torch.rand_like(scales) + 0.5)
    return matrix


def random_projection(device, rows, depth, *, fp8=False, format="dense", bias=False, **options):
    matrix = random_matrix(
        device, rows, depth, FORMATS["fp8" if fp8 else format], options.pop("dtype", None)
    )
    return Projection(matrix, random(device, rows) if bias else None, **options)


def worst_row_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.float(), expected.float()
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def rounded_as_on_a_gpu(x, projection, norm):
    """A GPU rounds the inputs of both FP8 formats, unless there is just one token."""
    format = projection.matrix.format
    if format.is_fp8 and len(x) == 1:
        return x, replace(projection, matrix=Matrix(projection.matrix.widen())), norm
    if isinstance(format, BlockFp8):
        normed = normalize.twin(x.float(), norm) if norm else x.float()
        return BlockFp8(format.group).quantize(normed).widen().to(x.dtype), projection, None
    return x, projection, norm


def assert_matches_twin(x, projection, slots=None, norm=None, residual=None):
    its_x, its_projection, its_norm = rounded_as_on_a_gpu(x, projection, norm)
    expected = linear.twin(its_x, its_projection, slots, its_norm, residual)
    actual = linear(x, projection, slots, norm, None if residual is None else residual.clone())
    tolerance = 0.015 if x.dtype == torch.bfloat16 else 0.003
    if projection.matrix.format.is_fp8 and len(x) > 1:  # Roundings may flip.
        tolerance = 0.04
    assert worst_row_error(actual, expected) < tolerance
    return actual


def assert_overlap_changes_nothing(x, up, down, slots, norm):
    """A chain of MLPs in a CUDA graph, against the same with each `linear` left to finish."""

    def layers(between):
        hidden = x.clone()
        for _ in range(6):
            inner = linear(hidden, up, slots, norm)
            between()
            hidden = linear(inner, down, slots, None, hidden)
            between()
        return hidden

    expected = layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = layers(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(actual, expected)
