"""Keep each grammar in step with its sequence, through preemption too, and bound its time."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from serve_app.engines.native.sampling.grammars import Grammars
from serve_app.engines.native.scheduler.sequences import EngineRequest, SequenceGroup
from serve_app.engines.native.scheduler.step import Step
from serve_app.executor.limits import MAX_MASK_S

# The processor time that one request's masks may take for each step of the engine. A mask takes
# about 0.1 ms for a schema, and a few for free text in a large vocabulary.
STEP_ALLOWANCE_S = 0.02
_MAX_SLOW_STEPS = 3  # in a row: a large grammar's first masks are slow while its tables fill


class GrammarStates:
    """Every stream waits for a step's masks. So a request whose masks overrun their allowance sits
    out as many steps as they cost, and one whose single masks pass `MAX_MASK_S` fails."""

    def __init__(self, grammars: Grammars, rest: Callable[[EngineRequest, int], None]) -> None:
        self._grammars = grammars
        self._rest = rest
        self._compiled: WeakKeyDictionary[EngineRequest, Future[LLMatcher]] = WeakKeyDictionary()
        # Timing a mask costs more than most masks do, so only those of a slow step's requests are
        # timed, until they prove quick. Each is here with its count of slow steps in a row.
        self._timed: WeakKeyDictionary[EngineRequest, int] = WeakKeyDictionary()

    def prepare(self, request: EngineRequest) -> Future[LLMatcher]:
        self._compiled[request] = self._grammars.prepare(request.spec)
        return self._compiled[request]

    def abandon(self, request: EngineRequest) -> None:
        """The request has ended before it could start."""
        if compiling := self._compiled.pop(request, None):
            self._grammars.abandon(compiling)

    def masks(self, step: Step) -> NDArray[np.int32] | None:
        """Call once the step before it has been followed."""
        for group in step.admitted:
            request, sequence = group.request, group.lead
            if request.spec.grammar:
                compiled = self._compiled[request].result()
                generated = sequence.tokens[len(request.prompt) :]
                self._grammars.admit(sequence.slot, request.spec, compiled, generated)
        if not (slots := step.plan.grammar_slots):
            return None
        owners = [rows.group.request for rows in step.sampled if rows.group.request.spec.grammar]
        seconds = {}
        if self._timed:
            pairs = zip(slots, owners, strict=True)
            seconds = {slot: 0.0 for slot, request in pairs if request in self._timed}
        began = time.monotonic()
        masks = self._grammars.masks(slots, seconds)
        untimed_s = time.monotonic() - began - sum(seconds.values())
        if seconds:
            self._charge(owners, [seconds.get(slot) for slot in slots], masks)
        if untimed_s > STEP_ALLOWANCE_S:
            for slot, request in zip(slots, owners, strict=True):
                if slot not in seconds:
                    self._timed[request] = 0
        return masks

    def follow(self, step: Step) -> None:
        """Call once the step has been recorded."""
        if not step.plan.grammar_slots:
            return
        for group in (rows.group for rows in step.sampled):
            if not group.request.spec.grammar:
                continue
            if group.running:
                self._grammars.advance(group.lead.slot, group.lead.tokens[-1])
            else:
                self._grammars.release(group.lead.slot)

    def why_no_token(self, group: SequenceGroup) -> str | None:
        cause = self._grammars.error(group.lead.slot) if group.request.spec.grammar else None
        if self._timed.get(group.request, 0) >= _MAX_SLOW_STEPS:
            cause = (
                f"finding the tokens that it allows takes over {1000 * MAX_MASK_S:g} ms for each "
                "token, as it does for an ambiguous grammar"
            )
        return cause and f"response_format could not be enforced: {cause}"

    def _charge(
        self, owners: list[EngineRequest], seconds: list[float | None], masks: NDArray[np.int32]
    ) -> None:
        """All three are by the step's lines of masks. An empty mask ends its request."""
        costs: dict[EngineRequest, dict[int, float]] = defaultdict(dict)
        for line, (request, took_s) in enumerate(zip(owners, seconds, strict=True)):
            if took_s is not None:
                costs[request][line] = took_s
        for request, by_line in costs.items():
            is_slow, total_s = max(by_line.values()) > MAX_MASK_S, sum(by_line.values())
            self._timed[request] = self._timed[request] + 1 if is_slow else 0
            if self._timed[request] >= _MAX_SLOW_STEPS:
                masks[list(by_line)] = 0
            elif total_s > STEP_ALLOWANCE_S:
                self._rest(request, int(total_s / STEP_ALLOWANCE_S))
            elif total_s < STEP_ALLOWANCE_S / 2:
                del self._timed[request]
