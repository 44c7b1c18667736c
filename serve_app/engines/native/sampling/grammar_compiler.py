"""Compiling grammars beside the step loop: a costly one once for all the requests that use it."""

import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from serve_app.executor.request import Grammar
from serve_app.text.grammar_check import SMALL_GRAMMAR_CHARS

COMPILE_THREADS = 4  # so that one slow grammar does not hold up the others
MAX_KEPT = 32  # agents send the same few schemas at every turn
QUICK_COMPILE_S = 0.02  # Most small grammars take 2 ms, but a few patterns take hundreds.


class GrammarCompiler:
    """Threads that compile grammars, and a cache of the costly ones. For the step loop's thread.

    llguidance's copies of a matcher, even by `deep_copy`, share a lexer that grows as it is used.
    They make their masks one at a time, under its lock, and all fail once it passes a limit. So a
    grammar that is small and quick to compile is compiled for each request.
    """

    def __init__(self, compile_grammar: Callable[[Grammar], LLMatcher]) -> None:
        self._compile = compile_grammar
        # Small grammars have threads of their own, so that no number of large ones can delay them.
        self._for_small = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._for_large = ThreadPoolExecutor(COMPILE_THREADS, "large-grammar")
        self._cache: OrderedDict[Grammar, Future[LLMatcher]] = OrderedDict()  # latest last
        self._askers: WeakKeyDictionary[Future[LLMatcher], int] = WeakKeyDictionary()

    def compile(self, grammar: Grammar) -> Future[LLMatcher]:
        """The matcher may be shared: copy it before use."""
        cache = self._cache
        if len(grammar.source) <= SMALL_GRAMMAR_CHARS and grammar not in cache:
            compiling = self._for_small.submit(self._compile_small, grammar)
        else:
            if grammar not in cache or cache[grammar].cancelled():
                cache[grammar] = self._for_large.submit(self._compile, grammar)
            cache.move_to_end(grammar)
            compiling = cache[grammar]
        for old in list(cache)[:-MAX_KEPT]:
            if cache[old].done():
                del cache[old]
        self._askers[compiling] = self._askers.get(compiling, 0) + 1
        return compiling

    def abandon(self, compiling: Future[LLMatcher]) -> None:
        """One who asked for it has gone. With the last it is cancelled, if it has not begun."""
        self._askers[compiling] -= 1
        if not self._askers[compiling]:
            compiling.cancel()

    def forget(self, grammar: Grammar) -> None:
        """Give the next request for this grammar a new lexer."""
        self._cache.pop(grammar, None)

    def _compile_small(self, grammar: Grammar) -> LLMatcher:
        """On a compile thread. A grammar that proves slow joins the cache, and so is not compiled
        again for the requests that are queued behind this one."""
        if cached := self._cache.get(grammar):
            return cached.result()
        began = time.thread_time()
        matcher = self._compile(grammar)
        if time.thread_time() - began > QUICK_COMPILE_S:
            compiled: Future[LLMatcher] = Future()
            compiled.set_result(matcher)
            self._cache[grammar] = compiled
        return matcher
