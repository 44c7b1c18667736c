"""Counts that each process keeps for itself, and that add up to the whole application's.

An ingress counts requests in a `Recorder`; an engine's counts come from its `Stats`. Both give a
`Snapshot`, and a `Tally` sums the latest of each. Gauges are not here: `Status` has them.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from serve_app.executor.contract import Stats

Outcome = Literal["success", "cancelled", "invalid", "overloaded", "error"]

# (metric, model, part) -> amount. A part is an outcome, a bucket's position, "sum" or "".
Snapshot = dict[tuple[str, str, str], float]

ENGINE_COUNTERS = {
    "prompt_tokens": "Prompt tokens read, from the KV cache or not.",
    "cached_tokens": "Prompt tokens that were already in the KV cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens proposed by speculative decoding.",
    "accepted_tokens": "Proposed tokens that were kept.",
    "preemptions": "Times that a running request gave up its KV blocks.",
    "steps": "Engine steps.",
}

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_SECONDS_PER_TOKEN = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_TOKENS = tuple(2**power for power in range(18))
HISTOGRAMS: Mapping[str, tuple[str, tuple[float, ...]]] = {
    "time_to_first_token_seconds": ("From admission to the first token.", _SECONDS),
    "time_per_token_seconds": ("A request's mean time between tokens.", _SECONDS_PER_TOKEN),
    "request_duration_seconds": ("From admission to the end of a successful request.", _SECONDS),
    "request_prompt_tokens": ("Prompt length of a successful request.", _TOKENS),
    "request_generated_tokens": ("Tokens in all choices of a successful request.", _TOKENS),
}


class Recorder:
    """One ingress's counts. A request here is one prompt, with all of its choices."""

    def __init__(self) -> None:
        self._amounts: Snapshot = {}

    def admitted(self, model: str) -> "RequestMeter":
        return RequestMeter(self, model)

    def ended(self, model: str, outcome: Outcome) -> None:
        """Count a request that has no meter, because it was refused."""
        self._add(("requests", model, outcome), 1)

    def failed_over(self, model: str) -> None:
        self._add(("failovers", model, ""), 1)

    def observe(self, histogram: str, model: str, value: float) -> None:
        _, bounds = HISTOGRAMS[histogram]
        self._add((histogram, model, str(bisect_left(bounds, value))), 1)
        self._add((histogram, model, "sum"), value)

    def snapshot(self) -> Snapshot:
        return dict(self._amounts)

    def _add(self, key: tuple[str, str, str], amount: float) -> None:
        self._amounts[key] = self._amounts.get(key, 0) + amount


class RequestMeter:
    """Times one admitted request. It ends once, by `succeeded` or `ended`."""

    def __init__(self, recorder: Recorder, model: str) -> None:
        self._recorder = recorder
        self._model = model
        self._admitted_at = time.monotonic()
        self._first_token_at: float | None = None

    def saw_tokens(self) -> None:
        """Only the first call counts, and later ones cost next to nothing."""
        if self._first_token_at is None:
            self._first_token_at = time.monotonic()
            self._observe("time_to_first_token_seconds", self._first_token_at - self._admitted_at)

    def succeeded(self, prompt_tokens: int, generated_tokens: int, choices: int = 1) -> None:
        now = time.monotonic()
        self._observe("request_duration_seconds", now - self._admitted_at)
        self._observe("request_prompt_tokens", prompt_tokens)
        self._observe("request_generated_tokens", generated_tokens)
        gaps = generated_tokens / choices - 1
        if self._first_token_at is not None and gaps > 0:
            self._observe("time_per_token_seconds", (now - self._first_token_at) / gaps)
        self.ended("success")

    def ended(self, outcome: Outcome) -> None:
        self._recorder.ended(self._model, outcome)

    def _observe(self, histogram: str, value: float) -> None:
        self._recorder.observe(histogram, self._model, value)


def engine_snapshot(model: str, stats: Stats) -> Snapshot:
    return {(name, model, ""): getattr(stats, name) for name in ENGINE_COUNTERS}


class Tally:
    """The latest snapshot of every process that has reported, alive or not.

    Prometheus reads any fall in a counter as a restart from zero. So the counts of a replica that
    has gone are kept, and an ingress merges the others' tallies into its own before it answers.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Snapshot] = {}

    def report(self, process: str, snapshot: Snapshot) -> None:
        """Reports may overtake each other; since counts only grow, the larger is the later."""
        known = self._latest.setdefault(process, {})
        known.update({key: max(amount, known.get(key, 0)) for key, amount in snapshot.items()})

    def merge(self, other: "Tally") -> None:
        for process, snapshot in other._latest.items():
            self.report(process, snapshot)

    def total(self) -> Snapshot:
        total: Counter[tuple[str, str, str]] = Counter()
        for snapshot in self._latest.values():
            total.update(snapshot)
        return dict(total)
