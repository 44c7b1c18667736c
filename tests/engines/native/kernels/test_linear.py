import pytest
import torch

from serve_app.engines.native.kernels.gemm.linear import linear
from tests.engines.native.kernels.gemms import (
    FORMATS,
    assert_matches_twin,
    assert_overlap_changes_nothing,
    half_type,
    insist_on,
    random,
    random_norm,
    random_projection,
    round_to_fp8_properly,
    worst_row_error,
)

# The layers of Llama, Gemma, GPT-2 and the encoders.
LAYERS = {
    "qkv": {"norm": "rms"},
    "gate_up": {"norm": "rms", "activation": "gated_silu"},
    "down": {"residual": True},
    "gated_gelu": {"norm": "rms", "activation": "gated_gelu_tanh"},
    "biased_up": {"norm": "layer", "bias": True, "activation": "gelu_tanh"},
    "exact_gelu": {"bias": True, "activation": "gelu"},
    "gated_exact_gelu": {"activation": "gated_gelu"},
    "biased_qkv": {"bias": True},
    "biased_down": {"bias": True, "residual": True},
}
LLAMA_8B = {"qkv": (6144, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make_call(device, tokens, rows, depth, *, norm=None, residual=False, **options):
    projection = random_projection(device, rows, depth, **options)
    return (
        random(device, tokens, depth, std=3.0 if norm else 1.0),
        projection,
        None,
        norm and random_norm(device, depth, centred=norm == "layer"),
        random(device, tokens, projection.width) if residual else None,
    )


@pytest.mark.parametrize("kind", ["gemv", "unsplit", "split_k", "persistent", "cublas"])
@pytest.mark.parametrize("layer", LAYERS)
def test_matches_twin(device, monkeypatch, layer, kind):
    if kind == "persistent" and "residual" in LAYERS[layer] and device.type == "cpu":
        pytest.skip("the interpreter cannot add through a tensor descriptor")
    insist_on(monkeypatch, kind)
    tokens = 1 if kind == "gemv" else 3
    assert_matches_twin(*make_call(device, tokens, 80, 336, **LAYERS[layer]))


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("layer", ["gate_up", "down"])
def test_sizes_that_divide_nothing(device, layer, tokens):
    assert_matches_twin(*make_call(device, tokens, 74, 301, **LAYERS[layer]))


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_types(device, dtype, tokens):
    x, projection, _, norm, _ = make_call(device, tokens, 48, 112, dtype=dtype, **LAYERS["gate_up"])
    assert_matches_twin(x.to(dtype), projection, None, norm)


@pytest.mark.parametrize("tokens", [1, 3])
def test_logits_keep_float32_precision(device, tokens):
    x, projection, *_ = make_call(device, tokens, 67, 192, float32_output=True)
    assert worst_row_error(linear(x, projection), x.float() @ projection.weight.float().T) < 1e-5


@pytest.mark.parametrize(
    ("layer", "kind"), [("gate_up", "persistent"), ("gate_up", "cublas"), ("down", "split_k")]
)
def test_nan_stays_in_its_row(device, monkeypatch, layer, kind):
    insist_on(monkeypatch, kind)
    x, projection, _, norm, residual = make_call(device, 3, 48, 112, **LAYERS[layer])
    expected = assert_matches_twin(x, projection, None, norm, residual)
    x[0] = torch.nan
    assert torch.equal(linear(x, projection, None, norm, residual)[1:], expected[1:])


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("layer", ["gate_up", "biased_down"])
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "dense"])
def test_every_format_matches_its_twin(device, monkeypatch, format, layer, tokens):
    """352 columns end inside a group, a step and a split."""
    round_to_fp8_properly(device, monkeypatch)
    if tokens > 1:
        insist_on(monkeypatch, "split_groups")
    assert_matches_twin(*make_call(device, tokens, 128, 352, format=format, **LAYERS[layer]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_int4_gemv_keeps_small_inputs_beside_large_ones_and_passes_nan_on(device):
    x, projection, *_ = make_call(device, 1, 48, 256, format="int4", float32_output=True)
    x[0, :32], x[0, 32:64], x[0, 64::32] = 0, x[0, 32:64] / 1000, 300
    assert worst_row_error(linear(x, projection), x.float() @ projection.matrix.widen().T) < 2e-4
    x[0, 100] = torch.nan
    assert linear(x, projection).isnan().all()


@pytest.mark.parametrize("format", ["int4", "int4_by_32", "mxfp4", "nvfp4"])
def test_widening_gives_the_twins_numbers(device, format):
    from serve_app.engines.native.kernels.formats.widen_triton import widen

    matrix, dtype = random_projection(device, 20, 672, format=format).matrix, half_type(device)
    exact = matrix.widen()
    eps = torch.finfo(dtype).eps  # The scale is rounded, and so is the product.
    torch.testing.assert_close(widen(matrix, dtype).values.float(), exact, rtol=eps, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 27, 50, 128, 256, 330, 600, 2100])
@pytest.mark.parametrize("format", ["block_fp8", "int4", "nvfp4"])
def test_packed_real_shapes_match_and_repeat(device, format, tokens):
    """With many tokens a wgmma is slow, so it shows if the next step overwrites its registers."""
    for layer, shape in LLAMA_8B.items():
        call = make_call(device, tokens, *shape, format=format, **LAYERS[layer])
        assert torch.equal(assert_matches_twin(*call), assert_matches_twin(*call))


@pytest.mark.parametrize("layer", ["gate_up", "biased_down"])
@pytest.mark.parametrize(("format", "rows"), [("block_fp8", 256), ("small_blocks", 160)])
def test_tall_tiles_of_block_fp8(device, monkeypatch, format, rows, layer):
    round_to_fp8_properly(device, monkeypatch)
    insist_on(monkeypatch, "tall")
    assert_matches_twin(*make_call(device, 27, rows, 768, format=format, **LAYERS[layer]))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 27, 50, 100, 256, 330, 600, 2100])
@pytest.mark.parametrize("layer", LLAMA_8B)
def test_real_shapes_match_and_repeat(device, layer, tokens, fp8):
    call = make_call(device, tokens, *LLAMA_8B[layer], fp8=fp8, **LAYERS[layer])
    assert torch.equal(assert_matches_twin(*call), assert_matches_twin(*call))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("shape", [(80, 576), (74, 301)])
def test_fp8_with_bias(device, shape, tokens):
    assert_matches_twin(*make_call(device, tokens, *shape, fp8=True, **LAYERS["biased_up"]))


@pytest.mark.gpu
def test_many_logits_keep_float32_precision(device):
    x, projection, *_ = make_call(device, 300, 50257, 768, float32_output=True)
    assert worst_row_error(linear(x, projection), x.float() @ projection.weight.float().T) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 27, 256])
def test_overlapped_launches_in_a_graph_equal_serial_ones(device, tokens):
    x, up, _, norm, _ = make_call(device, tokens, *LLAMA_8B["gate_up"], **LAYERS["gate_up"])
    down = random_projection(device, *LLAMA_8B["down"])
    assert_overlap_changes_nothing(x, up, down, None, norm)
