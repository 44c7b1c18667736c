"""From the scheduler's rows to the model's batch, through one buffer at a fixed address."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serve_app.engines.native.kernels.sampling.gather import gather_tokens
from serve_app.engines.native.runner.geometry import Geometry, Shape
from serve_app.engines.native.scheduler.plan import Rows
from serve_app.engines.native.state.batch import Batch
from serve_app.engines.native.state.slots import Slots
from serve_app.engines.native.state.tables import pinned

Array = TypeVar("Array", Tensor, NDArray[np.int32])


class _Sections(Generic[Array]):
    """The buffer's layout for one shape: the same on the host and on the device."""

    def __init__(self, buffer: Array, shape: Shape, max_rows: int) -> None:
        self.size = 0

        def take(*dimensions: int) -> Array:
            count = math.prod(dimensions)
            section = buffer[self.size : self.size + count].reshape(dimensions)
            self.size += -(-count // 4) * 4  # Triton specialises on 16-byte alignment
            return section

        self.output_slots: Array = take(max_rows)  # these three first, so that no shape moves them
        self.state_sources: Array = take(max_rows)
        self.state_targets: Array = take(max_rows)
        self.output_tokens: Array = take(shape.outputs)
        self.num_decode_rows: Array = take(1)
        self.slots: Array = take(shape.rows)
        self.query_starts: Array = take(shape.rows + 1)
        self.shared_prefixes: Array = take(shape.rows, 3)
        self.row_spec: Array = take(shape.rows, 2)
        self.token_spec: Array = take(shape.tokens, 2)


class _Loaded(NamedTuple):
    rows: Rows
    output_tokens: Sequence[int]
    shape: Shape


class Inputs:
    def __init__(self, slots: Slots, geometry: Geometry, has_state: bool) -> None:
        self._geometry = geometry
        self._has_state = has_state
        self._slots = slots
        self._max_rows = geometry.max_rows
        max_tokens = -(-geometry.max_tokens // 16) * 16
        self._capacity = 3 * max_tokens + 11 * geometry.max_rows + 48
        self._buffer = slots.tokens.new_zeros(self._capacity)
        self._gathered = slots.tokens.new_zeros(4 + len(slots.all_block_tables), max_tokens)
        self._loaded: _Loaded | None = None
        fixed = _Sections(self._buffer, geometry.decode_shape(1, False, False), geometry.max_rows)
        self.output_slots, self.state_targets = fixed.output_slots, fixed.state_targets
        self.token_ids, self.positions = self._gathered[:2]

    def load(self, rows: Rows, output_tokens: Sequence[int], shape: Shape) -> None:
        """Rows are relative to the sequences' ends, so steady decoding uploads nothing."""
        loaded = _Loaded(rows, output_tokens, shape)
        if loaded != self._loaded:
            self._loaded = loaded
            packed = pinned(self._pack(*loaded), self._buffer.device)
            self._buffer[: len(packed)].copy_(packed, non_blocking=True)

    def gather(self, shape: Shape) -> Batch:
        sections = _Sections(self._buffer, shape, self._max_rows)
        gather_tokens(sections.token_spec, sections.row_spec, self._slots, self._gathered)
        token_ids, positions, kv_addresses, lora_indices = self._gathered[:4, : shape.tokens]
        other_addresses = self._gathered[5:, : shape.tokens]
        return Batch(
            token_ids=token_ids,
            positions=positions,
            kv_addresses=kv_addresses,
            lora_indices=lora_indices if shape.has_lora else None,
            slots=sections.slots,
            query_starts=sections.query_starts,
            kv_lengths=self._gathered[4, : shape.rows],
            block_tables=self._slots.block_tables,
            num_decode_rows=sections.num_decode_rows,
            has_chunks=shape.has_chunks,
            shared_prefixes=sections.shared_prefixes if shape.has_shared_prefixes else None,
            output_tokens=sections.output_tokens,
            other_tables=tuple(zip(self._slots.all_block_tables[1:], other_addresses, strict=True)),
            state_sources=sections.state_sources[: shape.rows] if self._has_state else None,
            state_targets=sections.state_targets[: shape.rows] if self._has_state else None,
        )

    def token_slots(self, shape: Shape) -> Tensor:
        return _Sections(self._buffer, shape, self._max_rows).token_spec[:, 0]

    def _pack(self, rows: Rows, output_tokens: Sequence[int], shape: Shape) -> NDArray[np.int32]:
        buffer = np.zeros(self._capacity, np.int32)
        to = _Sections(buffer, shape, self._max_rows)
        num_rows, num_tokens = len(rows.slots), rows.num_tokens
        sizes = np.ones(num_rows, np.int32)
        sizes[rows.num_decode_rows :] = rows.chunk_sizes
        slots, behind = np.array(rows.slots, np.int32), np.array(rows.behind, np.int32)
        starts = sizes.cumsum() - sizes

        to.output_slots[:] = to.slots[:] = to.token_spec[:, 0] = self._slots.padding
        to.output_slots[: len(rows.output_slots)] = rows.output_slots
        to.output_tokens[: len(output_tokens)] = output_tokens
        to.num_decode_rows[0] = rows.num_decode_rows
        to.slots[:num_rows] = slots
        to.query_starts[:num_rows] = starts
        to.query_starts[num_rows:] = num_tokens
        for run in rows.shared_prefixes:
            members = slice(run.first_row, run.first_row + run.num_rows)
            to.shared_prefixes[members] = run.first_row, run.num_rows, run.num_tokens
        to.row_spec[:, 0] = to.slots
        to.row_spec[:num_rows, 1] = behind - sizes + 1
        to.token_spec[:num_tokens, 0] = slots.repeat(sizes)
        to.token_spec[:num_tokens, 1] = (behind + starts).repeat(sizes) - np.arange(num_tokens)
        if self._has_state:
            self._pack_state_lines(rows, to.state_sources, to.state_targets)
        return buffer[: to.size]

    def _pack_state_lines(
        self, rows: Rows, sources: NDArray[np.int32], targets: NDArray[np.int32]
    ) -> None:
        """A row updates its slot's line in place. Each draft has a scratch line, the same in the
        model's pass and in a draft model's, so that a wrong one leaves the slot's untouched."""
        geometry, count = self._geometry, len(rows.slots)
        sources[:count] = targets[:count] = np.add(rows.slots, 1 + geometry.num_scratch_lines)
        if not (rows.drafted and geometry.drafts):
            return
        for row, (slot, behind) in enumerate(zip(rows.slots, rows.behind, strict=True)):
            if behind <= 0:
                targets[row] = 1 + rows.drafted.index(slot) * geometry.drafts.num_drafts - behind
            if behind < 0:
                sources[row] = targets[row] - 1
