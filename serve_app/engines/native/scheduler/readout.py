"""A step's results, once they have reached the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serve_app.engines.native.state.results import Outcome
from serve_app.executor.events import Alternatives, FinishReason

FINISH_REASONS: dict[int, FinishReason] = {
    Outcome.END_ID: "end_id",
    Outcome.STOP_WORD: "stop_words",
    Outcome.LENGTH: "length",
}


class SpanScores(NamedTuple):
    log_probs: list[float]
    alternatives: list[Alternatives]
    logits: bytes


@dataclass
class Readout:
    """What the device says of one step."""

    records: NDArray[np.void]  # [1 + drafts, outputs] of RESULT: a draft at depth d is in line d
    logits: dict[int, bytes]  # by output
    spans: list[SpanScores]
    pooled: Sequence[bytes] = ()
    _tops: dict[int, list[Any]] = field(default_factory=dict, init=False)  # by their count

    @cached_property
    def columns(self) -> tuple[list[list[int]], list[list[int]], list[list[float]]]:
        """Outcomes, tokens and log-probabilities as lists, which index far quicker than NumPy."""
        records = self.records
        return records["outcome"].tolist(), records["token"].tolist(), records["log_prob"].tolist()

    @cached_property
    def beam_columns(self) -> list[list[Any]]:
        """The same for beams' parents, scores and ranks, and how any hypothesis ended."""
        names = ("parent", "score", "rank", "pooled_outcome")
        return [self.records[name][0].tolist() for name in names]

    def alternatives(self, depth: int, output: int, count: int) -> Alternatives:
        if count not in self._tops:  # Converting all outputs at once is much the quicker.
            tables = self.records["top_ids"], self.records["top_log_probs"]
            self._tops[count] = [table[..., :count].tolist() for table in tables]
        ids, log_probs = self._tops[count]
        return list(zip(ids[depth][output], log_probs[depth][output], strict=True))
