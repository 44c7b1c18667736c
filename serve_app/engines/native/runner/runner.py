"""Carry out plans on one rank's device. Nothing here waits for the device."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engines.native.adapters.store import AdapterStore
from serve_app.engines.native.kernels.sampling.beams import NO_FORK
from serve_app.engines.native.kernels.sampling.forks import copy_lines
from serve_app.engines.native.kernels.sampling.gather import confirmed_rows
from serve_app.engines.native.models.model import Spec
from serve_app.engines.native.runner.forward import Forward
from serve_app.engines.native.runner.geometry import Geometry
from serve_app.engines.native.runner.graphs import Graphs, Work
from serve_app.engines.native.runner.page_copier import PageCopier
from serve_app.engines.native.runner.readback import PromptResults, Readback
from serve_app.engines.native.runner.state_copies import copy_states
from serve_app.engines.native.sampling.prompt_scores import chunk_rows, score_prompt
from serve_app.engines.native.sampling.sampler import Sampler
from serve_app.engines.native.scheduler.modes import MODES, Mode
from serve_app.engines.native.scheduler.plan import Grant, Plan, SlotAssignment
from serve_app.engines.native.speculation.drafters import LookupDrafter, ModelDrafter
from serve_app.engines.native.state.kv_cache import KVCache
from serve_app.engines.native.state.results import RESULT_WORDS
from serve_app.engines.native.state.slots import Slots
from serve_app.engines.native.state.tables import upload
from serve_app.engines.native.vision.encoder import ImageEncoder


@dataclass
class Runner:
    """The model runner: one rank's model, sampler and drafter.

    A step is two graphs back to back: `compute` runs the layers, and `sample` the LM head,
    sampling and stop checks. So their variants add up instead of multiplying, and a grammar's
    mask can be made while the first runs.
    """

    geometry: Geometry
    slots: Slots
    graphs: Graphs
    forward: Forward
    sampler: Sampler
    adapters: AdapterStore | None
    drafter: LookupDrafter | ModelDrafter | None
    copier: PageCopier | None = None  # with a host tier

    def __post_init__(self) -> None:
        drafts = self.geometry.drafts
        self._max_depth = drafts.num_drafts if drafts else 0
        shape = (1 + self._max_depth, self.geometry.max_rows, RESULT_WORDS)
        self._results = self.slots.tokens.new_zeros(shape)

    @property
    def spec(self) -> Spec:
        return self.forward.model.spec

    @property
    def pooled_width(self) -> int:
        """0 for a model that only generates."""
        return self.forward.model.pool.width if self.forward.model.pool else 0

    @property
    def cache(self) -> KVCache:
        return self.forward.cache

    @property
    def image_encoder(self) -> ImageEncoder | None:
        """On rank 0, of a model that reads images."""
        return self.forward.images.encoder if self.forward.images else None

    def compute(self, plan: Plan) -> PromptResults:
        self._apply_changes(plan)
        if plan.drafting and self.drafter:
            self.drafter.draft(plan.drafting)
        prompts = PromptResults()
        if plan.scored or plan.pooled_tokens:
            prompts = self._compute_keeping(plan)
        elif plan.rows.slots:
            self.forward.run(plan.rows)
        if plan.admissions:  # the layers read none of this, so an idle device need not wait for it
            self.sampler.admit(plan.admissions)
        return prompts

    def sample(self, plan: Plan, masks: NDArray[np.int32] | None) -> dict[int, Tensor]:
        """Returns the logits that the plan asks for."""
        if not plan.rows.output_slots:
            return {}
        if masks is not None:
            self.sampler.set_masks(plan.grammar_slots, masks)
        count = self.geometry.padded_outputs(len(plan.rows.output_slots))
        key = (count, plan.mode, self._depth(plan), plan.rows.has_lora)
        self.graphs.run(key, partial(self._sample, *key))
        if not plan.logit_outputs:
            return {}
        # Computed again, since a graph that kept its logits would keep their memory for good.
        logits = self._output_logits(count, plan.rows.has_lora)
        logits = logits[:, : self.spec.vocab_size]
        return {output: logits[output] for output in plan.logit_outputs}

    def read(self, plan: Plan, logits: dict[int, Tensor], prompts: PromptResults) -> Readback:
        results = self._results[: 1 + self._depth(plan), : len(plan.rows.output_slots)]
        return Readback(results, logits, prompts)

    def sampling_works(self) -> dict[Hashable, Work]:
        drafts = self.geometry.drafts
        keys = [
            (count, mode, depth, has_lora)
            for count in reversed(self.geometry.row_buckets)
            for mode in reversed(MODES)
            for depth in {0, self._max_depth if drafts and 1 < count <= drafts.max_rows else 0}
            for has_lora in {False, self.adapters is not None}
        ]
        return {key: partial(self._sample, *key) for key in keys}

    def rehearse_scoring(self) -> None:
        """Run the LM head on a prompt's chunks, which can have more rows than any batch."""
        most = chunk_rows(self.spec.vocab_size)
        hidden = self.forward.hidden.new_zeros(most, self.spec.hidden_size)
        for count in {*(2**n for n in range(most.bit_length())), most}:
            for has_lora in {False, self.adapters is not None}:
                self._prompt_logits(self.slots.padding, has_lora, hidden[:count])

    def _depth(self, plan: Plan) -> int:
        return self._max_depth if plan.rows.drafted else 0

    def _sample(self, count: int, mode: Mode, max_depth: int, has_lora: bool) -> None:
        forward, inputs = self.forward, self.forward.inputs
        logits = self._output_logits(count, has_lora)
        rows = output_slots = inputs.output_slots[:count]
        for depth in range(1 + max_depth):
            if max_depth:  # then all rows are decode rows, and output i follows token i
                token_ids, positions = inputs.token_ids[:count], inputs.positions[:count]
                rows = confirmed_rows(output_slots, token_ids, positions, self.slots)
            self.sampler.decode(logits, rows, forward.cache, mode, self._results[depth, :count])
        if max_depth and self.cache.layout.line_bytes:
            self._keep_accepted_states(count)

    def _keep_accepted_states(self, count: int) -> None:
        """Give each slot the recurrent state after the row from which its newest token came."""
        inputs, slots = self.forward.inputs, self.forward.inputs.output_slots[:count]
        is_last = self.slots.lengths.index_select(0, slots) == inputs.positions[:count] + 2
        sources = inputs.state_targets[:count].where(is_last, NO_FORK)
        copy_lines(self.cache.lines, sources, slots + self.cache.first_slot_line)

    def _output_logits(self, count: int, has_lora: bool) -> Tensor:
        forward, lora_indices = self.forward, None
        if has_lora:
            lora_indices = self.slots.lora_indices.index_select(
                0, forward.inputs.output_slots[:count]
            )
        return forward.model.logits(forward.hidden[:count], lora_indices)

    def _prompt_logits(self, slot: int, has_lora: bool, hidden: Tensor) -> Tensor:
        lora_indices = self.slots.lora_indices[slot].repeat(len(hidden)) if has_lora else None
        return self.forward.model.logits(hidden, lora_indices)

    def _compute_keeping(self, plan: Plan) -> PromptResults:
        """The forward pass of a step in which some prompt tokens' hidden states are wanted."""
        tokens = [s.first_token + i for s in plan.scored for i in range(len(s.next_ids))]
        hidden = self.forward.run_keeping(plan.rows, [*tokens, *plan.pooled_tokens])
        sizes = [len(span.next_ids) for span in plan.scored]
        *parts, last_tokens = hidden.split([*sizes, len(plan.pooled_tokens)])
        pool = self.forward.model.pool
        spans = [
            score_prompt(
                part,
                upload(np.array(span.next_ids), hidden.device),
                partial(self._prompt_logits, span.slot, plan.rows.has_lora),
                self.spec.vocab_size,
                top=span.top_log_probs,
                keep_logits=span.logits,
            )
            for span, part in zip(plan.scored, parts, strict=True)
        ]
        return PromptResults(spans, pool(last_tokens) if pool and plan.pooled_tokens else None)

    def _apply_changes(self, plan: Plan) -> None:
        if self.adapters:
            for adapter in plan.prefetches:
                self.adapters.prefetch(adapter)
            for adapter, index in plan.installs:
                self.adapters.install(adapter, index)
        for admission in plan.admissions:
            self._stage(admission)
        for grant in plan.cache.grants:
            self._stage_grant(grant)
        self.slots.tables.flush()
        if plan.cache.state_copies:
            copy_states(plan.cache.state_copies, self.cache)
        if self.copier and (plan.cache.loads or plan.cache.stores):
            self.copier.start(plan.cache.loads, plan.cache.stores)
        if plan.admissions and self.forward.images:
            self.forward.images.admit(plan.admissions)

    def _stage_grant(self, grant: Grant) -> None:
        layout = self.cache.layout
        tables = layout.groups[grant.group].tables
        for table, pages in zip(tables, zip(*grant.pages, strict=True), strict=True):
            stride = layout.tables[table].stride
            entries = pages if stride == 1 else np.multiply(pages, stride)
            self.slots.stage_blocks(table, grant.slot, grant.column, entries)

    def _stage(self, admission: SlotAssignment) -> None:
        adapter, stage = admission.request.adapter, self.slots.tables.stage
        lora_index, virtual_ids = admission.adapter_index, []
        if self.adapters and adapter:
            self.adapters.mend(adapter, admission.adapter_index)
            if adapter.kind == "prompt_tuning":
                lora_index = 0
                virtual_ids = list(
                    self.adapters.virtual_token_ids(adapter, admission.adapter_index)
                )
        for slot, tokens in zip(admission.slots, admission.tokens, strict=True):
            ids = array("I", tokens)  # NumPy takes three times as long over a list
            ids[: len(virtual_ids)] = array("I", virtual_ids)
            stage("tokens", slot, ids)
            stage("lengths", slot, len(tokens))
            stage("prompt_lengths", slot, admission.prompt_length)
            stage("finished", slot, 0)
            stage("lora_indices", slot, lora_index)
