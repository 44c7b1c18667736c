"""The whole native engine on a tiny model: as a CPU runs it, and as a GPU does."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from serve_app.config import StartupError
from serve_app.executor.events import Failed, Finished
from serve_app.executor.request import BeamSearch, Choice, Penalties, Request, Returns, Sampling
from tests import engine as native
from tests.checkpoints import TINY_VOCAB_SIZE, save_tiny_model
from tests.engines.native import reference

STYLES = [True] if native.DEVICE.type == "cuda" else [False, True]


def prompt_of(length, seed):
    return tuple(random.Random(seed).choices(range(3, TINY_VOCAB_SIZE), k=length))


@pytest.fixture(scope="module", params=STYLES, ids=lambda like_gpu: f"like_gpu={like_gpu}")
def like_gpu(request):
    return request.param


@pytest.fixture(scope="module")
def engine(tiny_model, like_gpu):
    return native.start(tiny_model, like_gpu=like_gpu)


@pytest.fixture(scope="module")
def model(tiny_model):
    return reference.load(tiny_model)


def test_prompts_of_every_length_round_a_block_and_a_step(engine, model):
    lengths = [1, 15, 16, 17, 63, 64, 65, 255, 256, 257, 700]
    requests = [Request(prompt_of(n, n), 20, returns=Returns(log_probs=True)) for n in lengths]
    for request, result in zip(requests, native.run(engine, requests), strict=True):
        reference.assert_greedy(model, request, result.choices[0])


def test_requests_over_one_long_prefix(engine, model):
    prefix = prompt_of(330, "shared")
    prompts = [prefix + prompt_of(3 + 20 * i, i) for i in range(6)] + [prompt_of(9, "other")]
    requests = [Request(p, 8 + 3 * i, returns=Returns(True)) for i, p in enumerate(prompts)]
    results = native.run(engine, requests)
    assert [result.prompt.cached_tokens for result in results] == [0, *[320] * 5, 0]
    for request, result in zip(requests, results, strict=True):
        reference.assert_greedy(model, request, result.choices[0])


def test_a_sequence_can_fill_the_context(engine, model):
    request = Request(prompt_of(1020, "full"), 4, returns=Returns(log_probs=True))
    [result] = native.run(engine, [request])
    assert result.choices[0].finish_reason == "length"
    reference.assert_greedy(model, request, result.choices[0])


def test_a_warm_cache_gives_the_answer_of_a_cold_one(engine):
    returns = Returns(log_probs=True, top_log_probs=2, prompt_log_probs=True, context_logits=True)
    scored = Request(prompt_of(300, "warm"), 10, returns=returns)
    [cold], [again] = native.run(engine, [scored]), native.run(engine, [scored])
    [warm] = native.run(engine, [replace(scored, returns=Returns(log_probs=True))])
    assert (cold.prompt.cached_tokens, warm.prompt.cached_tokens >= 256) == (0, True)
    assert cold.ids == again.ids == warm.ids
    assert warm.choices[0].log_probs == pytest.approx(cold.choices[0].log_probs, abs=1e-3)
    assert len(again.prompt.log_probs) == len(again.prompt.top_log_probs) == 299
    np.testing.assert_allclose(*(native.logits_array(r.prompt.logits, 300) for r in (cold, again)))


def test_without_reuse_only_a_requests_own_choices_share_blocks(tiny_model):
    engine = native.start(tiny_model, block_reuse=False)
    request = Request(prompt_of(200, 0), 2, choices=(Choice(0), Choice(1)))
    assert [r.prompt.cached_tokens for r in native.run(engine, [request, request])] == [0, 0]


def test_a_resumed_request_goes_on_where_it_was(engine):
    request = Request(
        prompt_of(20, "resume"),
        30,
        sampling=Sampling(temperature=1.0, seed=2**63 + 5),
        penalties=Penalties(repetition=1.2, frequency=0.5),
    )
    [whole] = native.run(engine, [request])
    [rest] = native.run(engine, [replace(request, choices=(Choice(0, tuple(whole.ids[:11])),))])
    assert rest.ids == whole.ids[11:]


def test_cancelling_frees_a_request_wherever_it_is(engine):
    for request_id in range(40):  # some run, one is being read and the rest wait
        engine.add(request_id, Request(prompt_of(70, request_id), 500))
    for _ in range(3):
        engine.step()
    for request_id in [*range(40), 7, 99]:
        engine.cancel(request_id)
    assert engine.step() == [Finished(request_id, cancelled=True) for request_id in range(40)]
    stats = engine.stats()
    assert engine.idle
    assert (stats.running, stats.queued, stats.pending_tokens, stats.kv_blocks_used) == (0,) * 4


def test_a_request_whose_logits_turn_nan_fails_alone(tmp_path, model, like_gpu):
    from safetensors.torch import load_file, save_file

    poison, folder = 1, save_tiny_model(tmp_path)
    weights = load_file(f"{folder}/model.safetensors")
    weights["model.embed_tokens.weight"][poison] = torch.nan
    save_file(weights, tmp_path / "poisoned")
    (tmp_path / "poisoned").replace(f"{folder}/model.safetensors")
    engine = native.start(folder, like_gpu=like_gpu, kv_cache_tokens=512)
    never = Penalties(logit_bias={poison: -100.0})
    good = Request(prompt_of(5, 0), 6, returns=Returns(log_probs=True))
    bad = Request((*prompt_of(100, 1), poison, *prompt_of(100, 2)), 6, penalties=never)
    for _ in range(2):  # the second round gets the blocks that the first left full of NaN
        results = native.run(engine, [good, bad, replace(bad, beams=BeamSearch(2)), good])
        assert [type(result.end) for result in results] == [Finished, Failed, Failed, Finished]
        reference.assert_greedy(model, good, results[3].choices[0])
        bad = replace(bad, cache_salt="another")

    only_scored = Request(bad.prompt, 0, returns=Returns(prompt_log_probs=True))
    [result] = native.run(engine, [only_scored])
    assert [type(event) for event in result.events] == [Failed]


@pytest.mark.parametrize("speculation", ["ngram", "draft"])
def test_speculation_changes_no_token(tiny_model, engine, like_gpu, speculation):
    """As its own draft model it is nearly always right; a bias makes text that lookup can find."""
    draft_model = tiny_model if speculation == "draft" else None
    fast = native.start(
        tiny_model, like_gpu=like_gpu, speculation=speculation, draft_model=draft_model
    )
    repetitive = Penalties(logit_bias={7: 12.0, 9: 12.0}, frequency=0.05)
    plain = Request(prompt_of(300, "draft"), 40, returns=Returns(log_probs=True, top_log_probs=2))
    requests = [
        plain,
        replace(plain, penalties=repetitive, max_tokens=23),
        replace(plain, sampling=Sampling(temperature=0.3, seed=1)),
        replace(plain, beams=BeamSearch(2), max_tokens=10),
    ]
    for batch in [requests[:1], requests]:
        for got, want in zip(native.run(fast, batch), native.run(engine, batch), strict=True):
            got, want = got.choices[0], want.choices[0]
            assert (got.ids, got.finish_reason) == (want.ids, want.finish_reason)
            assert got.log_probs == pytest.approx(want.log_probs, abs=1e-3)
            assert [top[0][0] for top in got.top_log_probs] == [t[0][0] for t in want.top_log_probs]
        stats = fast.stats()
        if speculation == "draft" and len(batch) == 1:
            assert stats.accepted_tokens == stats.drafted_tokens > 0
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_lookup_drafts_for_sequences_that_come_and_go(tiny_model, like_gpu):
    """Each can only repeat its own token, so a draft fails only if it was never made."""
    engine = native.start(tiny_model, like_gpu=like_gpu, speculation="ngram")
    requests = [
        Request((token,) * 4, length, penalties=Penalties(logit_bias={token: 100.0}))
        for token, length in [(7, 30), (8, 80), (9, 50)]
    ]
    native.run(engine, requests, steps_between=3)
    stats = engine.stats()
    assert stats.accepted_tokens == stats.drafted_tokens > 100


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path, vocab_size=1000)
    with pytest.raises(StartupError, match="1000 tokens and the model's has 389"):
        native.start(tiny_model, speculation="draft", draft_model=other)


def test_the_cpu_path_never_imports_triton(tiny_model):
    script = f"""
import sys
from serve_app.executor.request import *
from tests import engine
requests = [Request((5, 6), 3, sampling=Sampling(1.0)), Request((5, 6), 3, beams=BeamSearch(2))]
assert all(len(result.ids) == 3 for result in engine.run(engine.start({tiny_model!r}), requests))
assert "triton" not in sys.modules
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.gpu
@pytest.mark.parametrize("speculation", ["ngram", "draft"])
def test_nothing_compiles_once_the_engine_has_started(
    tiny_model, model, monkeypatch, tmp_path, speculation
):
    import triton

    settings = {"max_step_tokens": 5000, "kv_cache_tokens": 32768, "speculation": speculation}
    if speculation == "draft":  # of another width, so that it needs kernels of its own
        settings["draft_model"] = save_tiny_model(tmp_path, hidden_size=128, head_dim=16)
    engine = native.start(tiny_model, **settings)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    scored = Returns(log_probs=True, prompt_log_probs=True, generation_logits=True)
    for count, length in [(1, 1), (3, 7), (5, 333), (3, 777), (31, 101), (9, 1001)]:
        for returns in [Returns(log_probs=True), scored]:
            prompts = [prompt_of(length, f"{i}{returns}{count}") for i in range(count)]
            requests = [Request(prompt, 9, returns=returns) for prompt in prompts]
            results = native.run(engine, requests)
            reference.assert_greedy(model, requests[-1], results[-1].choices[0])
    assert compiled == []
