"""Constrained decoding: llguidance follows each sequence on the host, and masks its next token."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from serve_app.engines.native.sampling.grammar_compiler import GrammarCompiler
from serve_app.executor.errors import InvalidRequestError
from serve_app.executor.request import Grammar, Request
from serve_app.executor.vocabulary import Vocabulary
from serve_app.text.grammar import llguidance_source

MASK_THREADS = 8  # a batch's masks must be ready by the time its forward pass ends


@dataclass
class _Cursor:
    """Where one sequence is in its grammar."""

    grammar: Grammar
    matcher: LLMatcher
    end_bits: NDArray[np.int32]  # the request's end tokens, as a mask
    tokens_owed: int  # before it may end of its own accord


class Grammars:
    """Compiles grammars and makes each slot's token mask. Used from the step loop's thread."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._mask_words = -(-vocab_size // 32)
        self._compiler = GrammarCompiler(self._compile)
        self._timers = ThreadPoolExecutor(MASK_THREADS, "timed-mask")
        self._cursors: dict[int, _Cursor] = {}
        self._tokenizer: LLTokenizer | None = None

    @cached_property
    def _workers(self) -> LLExecutor:
        return LLExecutor(MASK_THREADS)

    def index_vocabulary(self) -> None:
        """Build llguidance's token trie, once. It holds the GIL for tenths of a second."""
        if self._tokenizer is None and self._vocabulary.end_ids:
            self._tokenizer = _Tokens(self._vocabulary, self._vocab_size).tokenizer

    def prepare(self, request: Request) -> Future[LLMatcher]:
        """Compile in the background. The future may raise InvalidRequestError."""
        self.index_vocabulary()
        assert request.grammar is not None
        return self._compiler.compile(request.grammar)

    def abandon(self, compiling: Future[LLMatcher]) -> None:
        """Take back a `prepare`."""
        self._compiler.abandon(compiling)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        if self._tokenizer is None:
            message = "response_format needs a model with an end token, and this one has none"
            raise InvalidRequestError(message, "response_format")
        matcher = LLMatcher(self._tokenizer, llguidance_source(grammar), log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            message = f"response_format cannot be enforced: {_cause(matcher)}"
            raise InvalidRequestError(message, "response_format")
        return matcher

    def admit(
        self, slot: int, request: Request, compiled: LLMatcher, generated: Sequence[int]
    ) -> None:
        """Start following a sequence, after any output that it already has."""
        assert request.grammar is not None
        matcher = compiled.deep_copy()
        matcher.consume_tokens(list(generated))
        stops = request.stops
        least = stops.min_tokens if stops.end_ids else request.max_tokens
        end_bits = np.zeros(self._mask_words, np.uint32)
        for token in stops.end_ids or self._vocabulary.end_ids:
            end_bits[token // 32] |= np.uint32(1 << token % 32)
        owed = least - len(generated)
        self._cursors[slot] = _Cursor(request.grammar, matcher, end_bits.view(np.int32), owed)

    def advance(self, slot: int, token: int) -> None:
        """Follow a token after which the sequence is still running."""
        cursor = self._cursors[slot]
        cursor.matcher.consume_token(token)
        cursor.tokens_owed -= 1

    def release(self, slot: int) -> None:
        self._cursors.pop(slot, None)

    def error(self, slot: int) -> str | None:
        """Why the slot's grammar allows no token, if it has given up."""
        cursor = self._cursors.get(slot)
        return _cause(cursor.matcher) if cursor and cursor.matcher.is_error() else None

    def masks(
        self, slots: Sequence[int], seconds: dict[int, float] | None = None
    ) -> NDArray[np.int32]:
        """A line of bits for each slot. It is empty if the grammar gave up or the slot has none.

        `min_tokens` and `ignore_eos` hold back the end only while the grammar can go on.
        Each slot that is a key of `seconds` gets its mask's processor time there.
        """
        masks = np.zeros((len(slots), self._mask_words), np.int32)
        cursors = [(self._cursors[s], line) for line, s in enumerate(slots) if s in self._cursors]
        seconds = seconds or {}
        timings = {
            slots[line]: self._timers.submit(_fill_timed, cursor.matcher, masks, line)
            for cursor, line in cursors
            if slots[line] in seconds
        }
        if work := [
            (cursor.matcher, line) for cursor, line in cursors if slots[line] not in seconds
        ]:
            fill_next_token_bitmask_par(self._workers, work, masks)
        seconds.update({slot: timing.result() for slot, timing in timings.items()})
        for cursor, line in cursors:
            mask = masks[line]
            if cursor.matcher.is_error():  # llguidance would allow the end: a false success
                mask[:] = 0
                self._compiler.forget(cursor.grammar)
                continue
            word, bit = divmod(self._vocabulary.end_ids[0], 32)
            may_end = int(mask[word]) >> bit & 1
            mask.view(np.uint32)[word] &= ~np.uint32(1 << bit)
            mask &= ~cursor.end_bits
            if may_end and (cursor.tokens_owed <= 0 or not mask.any()):
                mask |= cursor.end_bits
        return masks


def _fill_timed(matcher: LLMatcher, masks: NDArray[np.int32], line: int) -> float:
    """The thread's own time does not grow when the machine is busy."""
    began = time.thread_time()
    fill_next_token_bitmask(matcher, masks, line)
    return time.thread_time() - began


def _cause(matcher: LLMatcher) -> str:
    """A matcher's error, less the dump of the parser, output and grammar that follows it."""
    return matcher.get_error().partition("\n<state>")[0]


class _Tokens:
    """A vocabulary in the shape that llguidance asks for."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        pieces = vocabulary.pieces[:vocab_size] + [b""] * (vocab_size - len(vocabulary.pieces))
        self.special_token_ids = [token for token in vocabulary.special if token < vocab_size]
        for token in self.special_token_ids:
            pieces[token] = vocabulary.special[token].encode()
        self.tokens = pieces
        self.bos_token_id = None
        self.eos_token_id = vocabulary.end_ids[0]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        """How to spell text that a grammar leaves no choice about."""
        return self.tokenizer.greedy_tokenize(text)
