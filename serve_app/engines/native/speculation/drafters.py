"""Drafters: each guesses a sequence's next few tokens, and writes them just past its end.

The step then runs the model on the guesses too, and chooses tokens one position after another
for as long as each equals its guess. Noise depends only on the seed and the position, so the
same logits give the same token as in plain decoding, sampled or not. In 16 bits, the extra rows
may change how the logits round, as any other batch may, and so decide a near-tie the other way.
"""

import numpy as np

from serve_app.engines.native.kernels.sampling.ngram import draft_by_lookup
from serve_app.engines.native.runner.forward import Forward
from serve_app.engines.native.runner.geometry import Shape
from serve_app.engines.native.scheduler.plan import Drafting, Rows
from serve_app.engines.native.state.batch import Batch
from serve_app.engines.native.state.cache_spec import RecurrentCache
from serve_app.engines.native.state.slots import Slots
from serve_app.engines.native.state.tables import upload


class LookupDrafter:
    """N-gram (prompt lookup) drafts, for text that repeats: quotes, edits and lists."""

    def __init__(self, slots: Slots, num_drafts: int, vocab_size: int) -> None:
        self._slots = slots
        self._num_drafts = num_drafts
        self._vocab_size = vocab_size
        self._last_slots: tuple[int, ...] = ()
        self._rows = slots.tokens.new_empty(0)  # those slots, on the device

    def draft(self, drafting: Drafting) -> None:
        if (slots := tuple(drafting.slots)) != self._last_slots:  # steady drafting uploads nothing
            self._last_slots = slots
            self._rows = upload(np.array(slots, np.int32), self._rows.device)
        draft_by_lookup(self._rows, self._slots, self._num_drafts, self._vocab_size)

    def rehearse(self) -> None:
        self.draft(Drafting([self._slots.padding]))


class DraftForward(Forward):
    """A draft model's forward pass. Its layers follow the target's in the cache's layout."""

    def _gather(self, shape: Shape) -> Batch:
        batch = super()._gather(shape)
        # It knows no virtual tokens, and its vocabulary may be padded less than the target's.
        batch.token_ids.clamp_(max=self.model.spec.vocab_size - 1)
        return batch


class ModelDrafter:
    """Drafts by a smaller model with the same tokenizer. `DraftPlanner` says what it reads."""

    def __init__(self, forward: Forward, slots: Slots, num_drafts: int, vocab_size: int) -> None:
        self._forward = forward
        self._slots = slots
        self._num_drafts = num_drafts
        self._vocab_size = min(vocab_size, forward.model.spec.vocab_size)
        self._has_state = any(isinstance(c, RecurrentCache) for c in forward.model.spec.caches)

    def draft(self, drafting: Drafting) -> None:
        slots, width = drafting.slots, drafting.first_pass
        if drafting.catch_up.slots:
            self._forward.run(drafting.catch_up)
        if not slots:
            return
        rows = Rows(
            slots=[slot for slot in slots for _ in range(width)],
            behind=list(range(width, 0, -1)) * len(slots),
            output_tokens=list(range(width - 1, width * len(slots), width)),
            output_slots=slots,
        )
        outputs = list(range(len(slots)))
        for depth in range(self._num_drafts):
            self._forward.run(rows)
            self._write_guesses(len(slots), depth)
            behind = [-depth] * len(slots)
            rows = Rows(slots, behind, output_tokens=outputs, output_slots=slots, drafted=slots)
        if self._has_state:  # every draft, the last too, needs the state after it in case it holds
            self._forward.run(rows)

    def rehearse(self) -> None:
        """The LM head is in no graph. It takes one kernel for a lone row and another for a few."""
        for count in (1, 2):
            self._forward.model.logits(self._forward.hidden[:count])

    def _write_guesses(self, count: int, depth: int) -> None:
        forward, slots = self._forward, self._slots
        guesses = forward.model.logits(forward.hidden[:count])[:, : self._vocab_size].argmax(1)
        lines = forward.inputs.output_slots[:count]
        slots.tokens[lines, slots.lengths[lines] + depth] = guesses.int()
