import pytest
import torch
import torch.nn.functional as F

from serve_app.engines.native.kernels.gemm.linear import Projection
from serve_app.engines.native.kernels.moe.experts import ExpertWeights, apply_experts
from serve_app.engines.native.kernels.moe.routing import RoutingRule, route
from tests.engines.native.kernels.gemms import (
    FORMATS,
    half_type,
    random_matrix,
    random_norm,
    round_to_fp8_properly,
    worst_row_error,
)

TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
GPT_OSS = {"activation": "clamped_swiglu", "bias": True}
# Experts, hidden size, inner size, experts for each token, and the rest.
REAL_SHAPES = {
    "qwen3-30b": (128, 2048, 768, 8, {}),
    "qwen3-30b-fp8": (128, 2048, 768, 8, {"format": "fp8"}),
    "qwen3-30b-int4": (128, 2048, 768, 8, {"format": "int4"}),
    "qwen3.5-35b-fp8": (257, 2048, 512, 9, {"format": "block_fp8"}),
    "qwen3.5-35b-nvfp4": (257, 2048, 512, 9, {"format": "nvfp4"}),
    "gpt-oss-20b": (32, 2880, 2880, 4, {"format": "mxfp4", **GPT_OSS}),
    "gemma4-26b": (128, 2816, 704, 8, {"activation": "gated_gelu_tanh"}),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make_experts(
    device, dtype, count, hidden, inner, format="dense", activation="gated_silu", bias=False
):
    def stack(rows, depth, activation=None):
        matrix = random_matrix(device, count * rows, depth, FORMATS[format], dtype)
        biases = torch.randn(count * rows, device=device, dtype=dtype) if bias else None
        return Projection(matrix, biases, activation)

    limit = 1.5 if activation == "clamped_swiglu" else None  # low enough to be reached
    return ExpertWeights(count, stack(2 * inner, hidden, activation), stack(hidden, inner), limit)


def make_call(device, dtype, tokens, count, hidden, inner, top_k, **options):
    logits = torch.randn(tokens, count, device=device)
    return (
        torch.randn(tokens, hidden, device=device, dtype=dtype),
        route.twin(logits, RoutingRule(count=count, per_token=top_k)),
        make_experts(device, dtype, count, hidden, inner, **options),
    )


def assert_agrees(out, x, choices, weights, *more, tokens=slice(None)):
    expected = apply_experts.twin(x, choices, weights, *more)[tokens]
    if weights.down.matrix.format.is_fp8 and len(x) > 1:  # Two GEMMs round their inputs to FP8.
        assert worst_row_error(out[tokens].view(1, -1), expected.view(1, -1)) < 0.07
        assert worst_row_error(out[tokens], expected) < 0.15
    else:
        tolerance = TOLERANCES[out.dtype]
        torch.testing.assert_close(out[tokens], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_twins_agree_with_running_every_expert(renormalize):
    x, _, experts = make_call("cpu", torch.float32, 9, 5, 16, 8, 2)
    logits = torch.randn(9, 5)
    choices = route.twin(logits, RoutingRule(count=5, per_token=2, renormalize=renormalize))
    out = apply_experts.twin(x, choices, experts, residual=x)

    weights = logits.softmax(-1) * (logits >= logits.topk(2).values[:, -1:])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    gate_up, down = experts.gate_up.weight.view(5, 16, 16), experts.down.weight.view(5, 16, 8)
    gate, up = torch.einsum("th,eih->tei", x, gate_up).chunk(2, dim=-1)
    torch.testing.assert_close(
        out, x + torch.einsum("te,tei,ehi->th", weights, F.silu(gate) * up, down)
    )


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"renormalize": False}, id="qwen"),
        pytest.param({"num_shared": 1, "has_shared_gate": True}, id="qwen3.5"),
        pytest.param({"bias": True}, id="gpt-oss"),
        pytest.param({"expert_scales": True}, id="gemma4"),
        pytest.param({"groups": 3, "groups_per_token": 2, "scale": 16.0}, id="deepseek-v2"),
        pytest.param(
            {"scoring": "sigmoid", "correction_bias": True, "groups": 6, "groups_per_token": 2}
            | {"num_shared": 2},
            id="deepseek-v3",
        ),
    ],
)
def test_routing_agrees_with_its_twin(device, options):
    vectors = {name: torch.randn(24, device=device) for name in options if options[name] is True}
    vectors.pop("has_shared_gate", None)
    rule = RoutingRule(count=24, per_token=5, **options | vectors)
    logits = torch.randn(6, 32, device=device).round(decimals=1)  # with ties
    actual, expected = route.triton(logits, rule), route.twin(logits, rule)
    assert torch.equal(actual.experts, expected.experts)
    torch.testing.assert_close(actual.weights, expected.weights)


@pytest.mark.parametrize(
    ("dtype", "tokens", "experts", "hidden", "inner", "top_k"),
    [
        pytest.param(torch.float32, 1, 6, 42, 22, 3, id="one token"),
        pytest.param(torch.float32, 40, 3, 72, 40, 2, id="several tiles"),
        pytest.param(torch.float16, 3, 12, 128, 24, 3, id="idle experts"),
        pytest.param(torch.float16, 70, 2, 64, 64, 2, id="long prompt"),
    ],
)
def test_the_kernel_agrees_with_its_twin(device, dtype, tokens, experts, hidden, inner, top_k):
    call = make_call(device, dtype, tokens, experts, hidden, inner, top_k)
    more = random_norm(device, hidden), torch.randn_like(call[0]) if experts % 3 == 0 else None
    assert_agrees(apply_experts.triton(*call, *more), *call, *more)


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {}),
        ("block_fp8", {}),
        ("small_blocks", {}),
        ("int4", {"activation": "gated_gelu_tanh"}),
        ("mxfp4", GPT_OSS),
        ("nvfp4", {}),
    ],
)
def test_every_format_agrees_with_its_twin(device, monkeypatch, format, options, tokens):
    round_to_fp8_properly(device, monkeypatch)
    sizes = (128, 128) if format == "block_fp8" else (64, 32)
    call = make_call(device, half_type(device), tokens, 2, *sizes, 2, format=format, **options)
    assert_agrees(apply_experts.triton(*call), *call)


@pytest.mark.parametrize("format", ["int4_by_32", "mxfp4", "nvfp4"])
def test_rows_that_end_in_a_narrow_step(device, format):
    call = make_call(device, half_type(device), 2, 2, 320, 384, 1, format=format)
    assert_agrees(apply_experts.triton(*call), *call)


@pytest.mark.parametrize("tokens", [128 + 64, 128 + 65])
def test_a_last_tile_of_half_the_height_and_one_token_more(device, tokens):
    call = make_call(device, half_type(device), tokens, 1, 64, 32, 1, format="mxfp4")
    assert_agrees(apply_experts.triton(*call), *call)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_padding_tokens_harm_no_other(device):
    x, _, experts = make_call(device, torch.float32, 5, 3, 72, 40, 2)
    logits, rule = torch.randn(5, 3, device=device), RoutingRule(count=3, per_token=2)
    x[2:], logits[2], logits[3], logits[4, 1:] = torch.nan, torch.nan, -torch.inf, torch.inf
    choices = route.triton(logits, rule)
    assert all(len(set(row) & {0, 1, 2}) == 2 for row in choices.experts.tolist())
    out = apply_experts.triton(x, choices, experts)
    assert_agrees(out, x, route.twin(logits, rule), experts, tokens=slice(2))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 128, 512, 3000])
@pytest.mark.parametrize("shape", REAL_SHAPES)
def test_a_graph_follows_the_routing_at_real_shapes(device, shape, tokens):
    count, hidden, inner, top_k, options = REAL_SHAPES[shape]
    x, _, experts = make_call(device, torch.bfloat16, tokens, count, hidden, inner, 1, **options)
    logits, rule = x.new_zeros(tokens, count).float(), RoutingRule(count=count, per_token=top_k)
    apply_experts(x, route(logits, rule), experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = apply_experts(x, route(logits, rule), experts)
    for favour in (0, 100):  # the second sends every token to the same experts
        logits.normal_()[:, 20 : 20 + top_k] += favour
        graph.replay()
        assert_agrees(out, x, route.twin(logits, rule), experts)
