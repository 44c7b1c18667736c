"""Drive a beam search from the device's results: fork its beams, and send what has settled."""

from itertools import compress

from serve_app.engines.native.scheduler.beams import BeamTracker, Pick
from serve_app.engines.native.scheduler.readout import FINISH_REASONS, Readout
from serve_app.engines.native.scheduler.registry import RequestRegistry
from serve_app.engines.native.scheduler.scheduler import Scheduler
from serve_app.engines.native.scheduler.sequences import SequenceGroup
from serve_app.engines.native.state.results import Outcome
from serve_app.executor.events import Failed


class BeamDriver:
    def __init__(self, scheduler: Scheduler, requests: RequestRegistry) -> None:
        self._scheduler = scheduler
        self._requests = requests

    def record(
        self, group: SequenceGroup, search: BeamTracker, first: int, readout: Readout
    ) -> None:
        """`first` is the output of the group's first beam."""
        request, count = group.request, group.request.spec.returns.top_log_probs
        own = slice(first, first + len(group.sequences))
        outcomes, all_tokens, log_probs = readout.columns
        parents, scores, ranks, endings = [column[own] for column in readout.beam_columns]
        is_over = outcomes[0][first] == Outcome.SEARCH_OVER

        def pick(parent: int, token: int, log_prob: float) -> Pick:
            alternatives = readout.alternatives(0, first + parent, count) if count else None
            return Pick(token, log_prob, alternatives, readout.logits.get(first + parent))

        for member in compress(range(own.start, own.stop), endings):
            entry = readout.records[0, member]
            parent, outcome = int(entry["pooled_parent"]), int(entry["pooled_outcome"])
            last = pick(parent, int(entry["pooled_token"]), float(entry["pooled_log_prob"]))
            search.offer(parent, last, float(entry["pooled_score"]), FINISH_REASONS[outcome])

        if is_over:
            events = search.conclude(request.id)
        else:
            tokens = all_tokens[0][own]
            picks = list(map(pick, parents, tokens, log_probs[0][own]))
            search.advance(parents, picks, scores, ranks)
            self._scheduler.fork(group, parents, tokens)
            events = search.settle(request.id)

        if search.strayed:
            self._restart_held(group)
        elif is_over and len(events) < len(request.spec.choices):
            message = f"bans left only {len(events)} possible answers"
            self._requests.end(Failed(request.id, "request", message))
        else:
            for event in events:
                self._requests.emit(event)
            if is_over:
                self._requests.finish(group)

    def _restart_held(self, group: SequenceGroup) -> None:
        """Search again, from the tokens that were sent before a failover."""
        request = group.request
        self._scheduler.remove(group)
        search = BeamTracker(request.spec, held=True)
        request.groups = [SequenceGroup(request, request.spec.choices[0], search)]
        self._scheduler.enqueue(request.groups[0], resumes=True)
