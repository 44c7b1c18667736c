"""Prompt log-probabilities: how likely the model finds a prompt's own tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_LOGITS = 2**25  # 128 MiB of float32, however long the prompt is
MAX_CHUNK_ROWS = 512  # more would be no quicker


class PromptScores(NamedTuple):
    log_probs: Tensor  # [N]
    top_ids: Tensor  # [N, top], likeliest first
    top_log_probs: Tensor  # [N, top]
    # Chunks of [N, vocabulary], on their way to the host: a step's may not fit on the device.
    logits: list[Tensor]


def chunk_rows(vocab_size: int) -> int:
    """How many of a prompt's tokens are scored at once."""
    return min(max(1, CHUNK_LOGITS // vocab_size), MAX_CHUNK_ROWS)


def score_prompt(
    hidden: Tensor,
    next_ids: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    vocab_size: int,
    *,
    top: int = 0,
    keep_logits: bool = False,
) -> PromptScores:
    """Score `next_ids` [N], each of which follows its row of `hidden` [N, H]. Does not wait."""
    count, top = len(hidden), min(top, vocab_size)
    scores = PromptScores(
        hidden.new_empty(count, dtype=torch.float32),
        hidden.new_empty(count, top, dtype=torch.int64),
        hidden.new_empty(count, top, dtype=torch.float32),
        [],
    )
    rows = chunk_rows(vocab_size)
    for start in range(0, count, rows):
        chunk = slice(start, start + rows)
        logits = logits_of(hidden[chunk])[:, :vocab_size]
        log_probs = logits.log_softmax(1)
        scores.log_probs[chunk] = log_probs.gather(1, next_ids[chunk, None].long())[:, 0]
        if top:
            scores.top_log_probs[chunk], scores.top_ids[chunk] = log_probs.topk(top)
        if keep_logits:
            scores.logits.append(logits.to("cpu", non_blocking=True))
    return scores
