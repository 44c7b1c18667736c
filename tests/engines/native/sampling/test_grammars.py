import json
import re
from functools import partial
from importlib.metadata import version
from threading import Event

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits
from msgspec.structs import replace

from serve_app.engines.native.sampling import grammar_compiler
from serve_app.engines.native.sampling import grammars as grammars_module
from serve_app.engines.native.sampling.grammars import Grammars
from serve_app.executor.errors import InvalidRequestError
from serve_app.executor.events import Failed
from serve_app.executor.request import Choice, Grammar, Penalties, Request, Sampling, Stops
from serve_app.executor.vocabulary import Vocabulary
from serve_app.text.grammar import llguidance_source
from serve_app.text.grammar_check import SMALL_GRAMMAR_CHARS
from tests import engine as harness
from tests.checkpoints import TINY_END_ID

END, OTHER_END, CALL = 31, 5, 6
PIECES = [b"a", b"b", b"ab", b"<", b"c", b"", b"", *(bytes([65 + i]) for i in range(24)), b""]
VOCABULARY = Vocabulary(
    PIECES, {END: "<end>", OTHER_END: "<eot>", CALL: "<call>"}, (END, OTHER_END)
)
ENDS = Stops(end_ids=VOCABULARY.end_ids)
MANY_STATES = "[ab]*a[ab]{12}"


@pytest.fixture(scope="module")
def grammars():
    return Grammars(VOCABULARY, 40)  # the model has more ids than its tokenizer


def allowed(grammars, slot):
    bits = np.unpackbits(grammars.masks([slot]).view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())


def admit(grammars, slot, grammar, generated=(), stops=ENDS):
    request = Request((0,), 9, stops=stops, grammar=grammar)
    grammars.admit(slot, request, grammars.prepare(request).result(), generated)


def follow(grammars, grammar, generated, stops=ENDS):
    admit(grammars, 0, grammar, generated[:1], stops)
    for token in generated[1:]:
        grammars.advance(0, token)
    return allowed(grammars, 0)


@pytest.mark.parametrize(
    ("pattern", "generated", "stops", "expected"),
    [
        ("[ab<]+", [], ENDS, {0, 1, 2, 3}),  # no special token, although their names begin with <
        ("(a|c)b?", [0], ENDS, {1, END, OTHER_END}),
        ("(a|c)b?", [0, 1], ENDS, {END, OTHER_END}),
        ("[ac]+", [0], Stops(ENDS.end_ids, min_tokens=2), {0, 4}),
        ("[ac]+", [0, 0], Stops((END,), min_tokens=2), {0, 4, END}),
        ("[ac]+", [0, 0], Stops(), {0, 4}),
        ("[ac]", [0], Stops(ENDS.end_ids, min_tokens=5), {END, OTHER_END}),
        ("[ac]", [0], Stops(), {END, OTHER_END}),
    ],
)
def test_masks(grammars, pattern, generated, stops, expected):
    assert follow(grammars, Grammar("regex", pattern), generated, stops) == expected


def test_a_grammar_may_name_a_special_token(grammars):
    grammar = Grammar("lark", f'start: "ab" <[{CALL}]> "c"')
    assert follow(grammars, grammar, [2]) == {CALL}
    assert follow(grammars, grammar, [2, CALL]) == {4}


def test_a_grammar_that_gave_up_allows_nothing_not_even_the_end(grammars):
    assert follow(grammars, Grammar("regex", "a+"), [0, 1]) == set()
    assert grammars.error(0)
    grammars.release(0)
    assert grammars.error(0) is None


def fill_the_lexer(grammars, slot):
    """It needs a state for each run of the last dozen letters."""
    for token in np.random.default_rng(0).integers(2, size=2000).tolist():
        if not allowed(grammars, slot):
            break
        grammars.advance(slot, token)
    assert "too many states" in grammars.error(slot)


@pytest.fixture
def cramped(monkeypatch):
    limits = LLParserLimits(max_lexer_states=200)
    monkeypatch.setattr(grammars_module, "LLMatcher", partial(LLMatcher, limits=limits))
    monkeypatch.setattr(grammar_compiler, "QUICK_COMPILE_S", 60)
    return Grammars(VOCABULARY, 40)


def test_a_request_that_fills_its_lexer_fails_alone(cramped):
    grammar = Grammar("regex", MANY_STATES)
    admit(cramped, 0, grammar)
    admit(cramped, 1, grammar)
    fill_the_lexer(cramped, 0)
    cramped.advance(1, 0)
    assert allowed(cramped, 1) == {0, 1, 2}


def test_a_large_grammar_whose_lexer_is_full_serves_the_next_request(cramped):
    grammar = Grammar("regex", f"{MANY_STATES}|{'c' * SMALL_GRAMMAR_CHARS}")
    admit(cramped, 0, grammar)
    fill_the_lexer(cramped, 0)
    assert follow(cramped, grammar, [0]) == {0, 1, 2}


def test_what_cannot_be_enforced_is_refused(grammars):
    request = Request((0,), 9, grammar=Grammar("lark", "start: <missing>"))
    with pytest.raises(InvalidRequestError, match="missing"):
        grammars.prepare(request).result()
    endless = Grammars(replace(VOCABULARY, end_ids=()), 40)
    with pytest.raises(InvalidRequestError, match="end token"):
        endless.prepare(replace(request, grammar=Grammar("regex", "a"))).result()


def test_a_slow_grammar_holds_up_no_other(grammars, monkeypatch):
    slow, other_is_done = Grammar("regex", "a+"), Event()

    def source_of(grammar):
        assert grammar is not slow or other_is_done.wait(60)
        return llguidance_source(grammar)

    monkeypatch.setattr(grammars_module, "llguidance_source", source_of)
    compiling = grammars.prepare(Request((0,), 9, grammar=slow))
    assert follow(grammars, Grammar("regex", "ac"), [0]) == {4}
    other_is_done.set()
    assert not compiling.result().is_error()


def test_a_warm_engine_does_not_index_its_vocabulary_among_streams(tiny_model, monkeypatch):
    engine = harness.start(tiny_model)
    engine.warm_up()
    monkeypatch.delattr(grammars_module, "LLTokenizer")
    [result] = harness.run(engine, [constrained(Grammar("regex", "ab"), seed=0)])
    assert result.choices[0].finish_reason == "end_id"


def constrained(grammar, seed, max_tokens=300, **settings):
    settings = {"stops": Stops((TINY_END_ID,))} | settings
    return Request(
        (9, 8, 7), max_tokens, sampling=Sampling(1, seed=seed), grammar=grammar, **settings
    )


def text_of(result, tiny):
    return b"".join(tiny.pieces[token] for token in result.ids).decode()


@pytest.mark.skipif(version("llguidance") < "1", reason="it repeats the whitespace pattern")
def test_json_does_not_loop_on_whitespace(engine, tiny):
    blanks = {token: 50.0 for token, piece in enumerate(tiny.pieces) if piece.isspace()}
    grammar = Grammar("json_schema", '{"const": {"a": [1]}, "type": "object"}')
    (result,) = harness.run(
        engine, [constrained(grammar, 0, penalties=Penalties(logit_bias=blanks))]
    )
    assert result.choices[0].finish_reason == "end_id"
    assert json.loads(text_of(result, tiny)) == {"a": [1]}


@pytest.mark.parametrize("stops", [Stops(), Stops((TINY_END_ID,), min_tokens=50)])
def test_a_complete_grammar_ends_under_ignore_eos_and_min_tokens(engine, tiny, stops):
    (result,) = harness.run(engine, [constrained(Grammar("regex", "[0-9]{1,6}"), 0, stops=stops)])
    assert re.fullmatch("[0-9]{6}", text_of(result, tiny))
    assert result.choices[0].finish_reason == "end_id"


def test_a_grammar_survives_preemption_and_failover(engine, cramped_engine, tiny):
    pattern = "([0-9]{3}-[A-Z]{2};){10}"
    requests = [constrained(Grammar("regex", pattern), seed, 80) for seed in range(6)]
    undisturbed = harness.run(engine, requests)
    assert all(re.fullmatch(pattern, text_of(result, tiny)) for result in undisturbed)

    before = cramped_engine.stats().preemptions
    preempted = harness.run(cramped_engine, requests)
    assert cramped_engine.stats().preemptions > before
    assert [result.ids for result in preempted] == [result.ids for result in undisturbed]

    ids = undisturbed[0].ids
    resumed = replace(requests[0], choices=(Choice(0, tuple(ids[:40])),))
    assert harness.run(engine, [resumed])[0].ids == ids[40:]


def test_a_bad_grammar_fails_alone(engine):
    bad = constrained(Grammar("lark", "start: <missing>"), 0)
    failed, served = harness.run(engine, [bad, constrained(None, 0, 5, stops=Stops())])
    assert isinstance(failed.end, Failed)
    assert (failed.end.cause, failed.end.field) == ("invalid", "response_format")
    assert len(served.ids) == 5
