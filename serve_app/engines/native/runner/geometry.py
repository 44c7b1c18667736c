"""The sizes that an engine is built around, and the shapes that its steps are padded to."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from serve_app.config import ModelConfig
from serve_app.engines.native.scheduler.drafts import DraftPolicy
from serve_app.engines.native.scheduler.plan import Rows

# Beyond this many tokens a step keeps a GPU busy for longer than the host takes to launch it.
MAX_GRAPH_TOKENS = 2048
# Up to this many rows a decode step takes hardly longer than with one, so drafts are nearly free.
# The GPU's figure was measured on an H100.
GPU_DRAFT_ROWS, CPU_DRAFT_ROWS = 32, 16


class Shape(NamedTuple):
    """All that a forward pass depends on besides the contents of its tensors."""

    tokens: int
    rows: int
    outputs: int
    has_chunks: bool
    has_shared_prefixes: bool
    has_lora: bool


@dataclass(frozen=True)
class Geometry:
    block_tokens: int
    max_rows: int  # sequences of a step, and their drafts
    max_step_tokens: int
    drafts: DraftPolicy | None
    # A GPU pads steps to a few shapes, one CUDA graph each, and works while the host plans.
    # A CPU is the host: there, padding is waste and planning ahead only delays tokens.
    accelerated: bool
    overrun: int = 0  # tokens past its budget that a step may take, to finish an image

    @classmethod
    def choose(cls, config: ModelConfig, accelerated: bool) -> "Geometry":
        drafts = None
        if config.speculation:
            by_lookup = config.speculation == "ngram"
            rows = GPU_DRAFT_ROWS if accelerated else CPU_DRAFT_ROWS
            drafts = DraftPolicy(config.speculative_tokens, rows, by_lookup)
        return cls(
            # A GPU's block is one tile of attention's keys; smaller ones give finer cache hits.
            block_tokens=64 if accelerated else 16,
            max_rows=max(config.max_batch_size, drafts.max_rows if drafts else 0),
            # Enough to keep the device busy, and little enough that streams do not stall for long.
            max_step_tokens=config.max_step_tokens or (8192 if accelerated else 512),
            drafts=drafts,
            accelerated=accelerated,
        )

    @property
    def max_tokens(self) -> int:
        """Of one step. Decode rows never wait for room in the budget, and so may exceed it."""
        return max(self.max_step_tokens + self.overrun, self.max_rows)

    @property
    def num_scratch_lines(self) -> int:
        """Of recurrent state: enough for the state after each of a step's drafts."""
        return self.drafts.max_rows if self.drafts else 0

    @cached_property
    def row_buckets(self) -> list[int]:
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 16), *range(256, self.max_rows, 64)]
        return [size for size in sizes if size < self.max_rows] + [self.max_rows]

    @cached_property
    def token_buckets(self) -> list[int]:
        most = min(self.max_tokens, MAX_GRAPH_TOKENS)
        sizes = [16, 32, *range(64, 1024, 64), *range(1024, most, 128)]
        return [size for size in sizes if size < most] + [most]

    def padded_outputs(self, count: int) -> int:
        return _round_up(count, self.row_buckets) if self.accelerated else count

    def shape_of(self, rows: Rows, num_outputs: int) -> Shape:
        tokens, has_chunks = rows.num_tokens, bool(rows.chunk_sizes)
        shares = bool(rows.shared_prefixes)
        if not self.accelerated:
            return Shape(tokens, len(rows.slots), num_outputs, has_chunks, False, rows.has_lora)
        if not has_chunks:
            return self.decode_shape(_round_up(tokens, self.row_buckets), shares, rows.has_lora)
        # A new beam search has more outputs than tokens if its prompt is short.
        tokens = _round_up(max(tokens, len(rows.output_tokens)), self.token_buckets)
        shape = self.mixed_shape(tokens, rows.has_lora)
        if num_outputs <= shape.outputs:
            return shape
        # The last layer runs on the outputs alone, so they too must be a count that was rehearsed.
        return shape._replace(outputs=_round_up(num_outputs, self.token_buckets))

    def decode_shape(self, rows: int, has_shared_prefixes: bool, has_lora: bool) -> Shape:
        return Shape(rows, rows, rows, False, has_shared_prefixes, has_lora)

    def mixed_shape(self, tokens: int, has_lora: bool) -> Shape:
        rows = min(tokens, self.max_rows)
        return Shape(tokens, rows, rows, True, True, has_lora)

    def graph_shapes(self, has_lora: bool) -> list[Shape]:
        """Largest first, so that each graph fits in the memory of those before it."""
        mixed = [self.mixed_shape(tokens, has_lora) for tokens in self.token_buckets]
        decode = [
            self.decode_shape(rows, shares, has_lora)
            for rows in self.row_buckets
            for shares in ((False, True) if rows > 1 else (False,))
        ]
        return sorted(mixed + decode, reverse=True)

    def eager_shapes(self, has_lora: bool) -> list[Shape]:
        """One for each choice of kernels among the steps that are too large for a graph."""
        sizes = [2**n for n in range(self.max_tokens.bit_length()) if 2**n > MAX_GRAPH_TOKENS]
        return [self.mixed_shape(tokens, has_lora) for tokens in {self.max_tokens, *sizes}]

    def rehearsal_shapes(self, has_lora: bool) -> list[Shape]:
        """Steps that between them launch every kernel. All their tokens are outputs, as when a
        prompt is scored: the last layer runs on those alone, and may be unlike any other."""
        shapes = [*self.eager_shapes(has_lora), *self.graph_shapes(has_lora)]
        return [shape._replace(outputs=shape.tokens) for shape in shapes]


def _round_up(count: int, buckets: list[int]) -> int:
    return buckets[bisect_left(buckets, count)] if count <= buckets[-1] else count
