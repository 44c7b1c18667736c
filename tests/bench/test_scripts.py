"""The scripts in `benchmarks/` still run, and count the right things. No time is checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import save_tiny_model

SCRIPTS = Path(__file__).parents[2] / "benchmarks"
starts_ray = pytest.mark.xdist_group("deployments")  # or it would starve their cluster


def run(script, *words):
    command = [sys.executable, SCRIPTS / script, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=SCRIPTS.parent)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@starts_ray
def test_ingress_carries_streams():
    output = run("ingress.py", "--streams", 8, "--replicas", 2, "--seconds", 3)
    assert re.search(r"1 ingress: [1-9][\d,]* tokens/s", output)


@starts_ray
def test_routing_finds_no_more_in_caches_than_one_unbounded_cache_does():
    output = run("routing.py", "--replicas", 2, "--ingresses", 1, "--kv-cache-tokens", 131072)
    ours, default, ceiling = map(float, re.findall(r"([\d.]+)% cached", output))
    assert 0 < default < ours <= ceiling == 84.3


@starts_ray
def test_pauses_sends_requests_that_are_served_and_requests_that_are_refused():
    statuses = re.findall(r"MiB  (\d+) after", run("pauses.py"))
    assert statuses == ["200", "200", "400", "200", "400", "200", "400", "400"]


def test_fairness_has_a_row_for_each_load():
    output = run("fairness.py", "tiny", "--long", 256, "--short", 16, "--requests", 4)
    assert [line.split()[0] for line in output.splitlines()[-2:]] == ["1", "8"]


def test_host_cache_reads_its_prompt_from_host_memory():
    sizes = ["--tokens", 256, "--kv-cache-tokens", 512, "--host-cache-gib", 0.01]
    assert re.search(r"in host memory: .* \(240 tokens", run("host_cache.py", "tiny", *sizes))


def test_weight_update_changes_the_model():
    before, after = re.search(r"went from (.+) to (.+)", run("weight_update.py", "tiny")).groups()
    assert before != after


def test_kernel_profile_records_steps():
    assert "2 steps of" in run("kernel_profile.py", "tiny", "2x16/16", "--steps", 2)


def test_speculation_compares_equal_answers(tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=2048)
    assert run("speculation.py", model, "--tokens", 8, "--runs", 1).count("the same") == 4


def test_transformers_generate_reports_its_workload(tiny_model):
    assert run("transformers_generate.py", tiny_model, "2x8/4").startswith("2x8/4 ")


@pytest.mark.parametrize("script", ["perplexity.py", "tiles.py", "vllm_engine.py"])
def test_a_script_that_is_too_slow_or_needs_a_gpu_still_imports(script):
    assert run(script, "--help").startswith(f"usage: {script}")
