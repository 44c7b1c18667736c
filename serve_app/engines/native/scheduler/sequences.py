"""The host's view of requests, which trails the device's by the step in flight."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from serve_app.engines.native.scheduler.beams import BeamTracker
from serve_app.engines.native.scheduler.cache.keys import Key, KeyChain
from serve_app.engines.native.scheduler.modes import mode_for
from serve_app.executor.events import Alternatives
from serve_app.executor.request import Choice, Request


class Phase(Enum):
    """Where a sequence group is in its life. Only the scheduler changes it.

    WAITING -> (LOADING ->) PREFILL -> DECODE; back to WAITING when preempted; and to ENDED.
    """

    WAITING = auto()  # it holds nothing on the device
    LOADING = auto()  # it holds slots and blocks, some of which are coming from the host tier
    PREFILL = auto()  # some of its tokens are yet to be planned
    DECODE = auto()
    ENDED = auto()


# The step loop tests these for every row, and a module's names are quicker than an enum's.
WAITING, LOADING, PREFILL, DECODE, ENDED = Phase


@dataclass(slots=True)
class BlockList:
    """A sequence's blocks in one group of layers, by column. It holds those from `first` on."""

    blocks: list[int]
    first: int


@dataclass(slots=True)
class Sequence:
    """One run of tokens, which occupies one slot while it runs."""

    tokens: list[int]  # virtual tokens, prompt, and the output read back so far
    keys: KeyChain
    num_computed: int = 0  # by prefill: tokens whose KV is cached, or planned to be
    # These belong to the KV cache manager.
    slot: int = 0
    held: list[BlockList] = field(default_factory=list)  # in each group of layers
    blocks: list[int] = field(default_factory=list)  # in the first: full attention's, if any
    num_published: int = 0  # blocks
    checkpoints: list[int] = field(default_factory=list)  # that it has yet to make, in order
    made: list[int] = field(default_factory=list)  # checkpoints, or resumed from

    def block_keys(self, count: int) -> list[Key]:
        return self.keys.first(count, self.tokens)

    def hold(self, held: list[BlockList]) -> None:
        self.held, self.blocks = held, held[0].blocks

    def let_go(self) -> None:
        self.held, self.blocks, self.checkpoints, self.made = [], [], [], []
        self.num_computed = 0


class EngineRequest:
    """One request, from its arrival to its terminal event. `spec` is what it asks for."""

    def __init__(self, request_id: int, spec: Request, vocab_size: int, keys: KeyChain) -> None:
        self.id = request_id
        self.spec = spec
        self.mode = mode_for(spec)
        self.has_lora = spec.adapter is not None and spec.adapter.kind == "lora"
        self.num_virtual = spec.adapter.num_virtual_tokens if spec.adapter else 0
        virtual_ids = tuple(range(vocab_size, vocab_size + self.num_virtual))
        self.prompt = virtual_ids + tuple(spec.prompt)  # not a copy, if there are none
        self.max_length = len(self.prompt) + spec.max_tokens
        self.keys = keys  # of no block yet: each of its sequences starts with a copy
        self.cached_tokens: int | None = None  # known from the first admission
        self.host_cached_tokens = 0  # those of them that it had to load
        self.prefill_reported = False
        # Runs of the prompt whose tokens see each other, so that no chunk may end inside one.
        self.unbroken = [
            range(self.num_virtual + start, self.num_virtual + end)
            for image in spec.images
            for start, end in image.spans
            if image.bidirectional
        ]

        # Prompt positions below `num_scored` need not be computed for their logits' sake.
        scored = spec.returns.prompt_log_probs or spec.returns.context_logits
        self.num_scored = 0 if scored else len(self.prompt)
        self.prompt_log_probs: list[float] = []
        self.prompt_alternatives: list[Alternatives] = []
        self.context_logits: list[bytes] = []

        if spec.beams:
            self.groups = [SequenceGroup(self, Choice(0), BeamTracker(spec))]
        else:
            self.groups = [SequenceGroup(self, choice) for choice in spec.choices]

    def run_cut_at(self, position: int) -> range:
        """The unbroken run that a chunk ending at `position` would cut, or an empty one there."""
        inside = (run for run in self.unbroken if run.start < position < run.stop)
        return next(inside, range(position, position))


class SequenceGroup:
    """Sequences that are admitted, stepped and preempted together: one choice, or all beams.

    A request's choices are separate groups. They share its prompt as any two requests would.
    """

    def __init__(
        self, request: EngineRequest, choice: Choice, search: BeamTracker | None = None
    ) -> None:
        self.request = request
        self.choice = choice.index
        self.search = search
        self.sequences = [
            Sequence([*request.prompt, *choice.generated], request.keys.copy())
            for _ in range(request.spec.width if search else 1)
        ]
        self.lead = self.sequences[0]
        self.phase = WAITING
        self.ahead = 0  # the most tokens that the step in flight may have added
        # These two belong to the KV cache manager.
        self.capacity = 0  # in decode: the tokens that each of its sequences has blocks for
        self.branch_at: int | None = None  # where in the lead's prefill forked beams go their ways
        # For speculation.
        self.misses = 0  # steps in a row whose drafts were all wrong
        self.drafter_lag = 0  # at the next step, how many last tokens a draft model has yet to read
        self._pairs: set[tuple[int, int]] = set()  # of neighbours, which start before `_num_paired`
        self._num_paired = 0

    def repeats_itself(self) -> bool:
        """Whether its last two tokens have stood together before."""
        tokens = self.lead.tokens
        self._pairs.update(pairwise(tokens[self._num_paired : -1]))
        self._num_paired = max(len(tokens) - 2, 0)
        return tuple(tokens[-2:]) in self._pairs

    @property
    def running(self) -> bool:
        """Whether it holds slots and blocks."""
        return self.phase is not WAITING and self.phase is not ENDED

    @property
    def forked(self) -> bool:
        """Whether its beams differ, so that after a preemption each needs a prefill of its own."""
        return self.search is not None and self.search.started

    @property
    def prefill_length(self) -> int:
        """Forked beams leave their last tokens for a decode step, which they take together."""
        return len(self.lead.tokens) - self.forked
