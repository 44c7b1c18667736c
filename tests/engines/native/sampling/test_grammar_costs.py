"""One client's grammars cost the others little, counted in compilations and in steps."""

from collections import Counter
from threading import Event

import pytest

from serve_app.engines.native.sampling import grammar_compiler, grammar_states, grammars
from serve_app.engines.native.sampling.grammar_compiler import COMPILE_THREADS
from serve_app.executor.events import Failed, Finished, Tokens
from serve_app.executor.request import Choice, Grammar, Request, Sampling
from serve_app.text.grammar import llguidance_source
from tests import engine as harness

SMALL = Grammar("regex", "[a-z]+")
AMBIGUOUS = Grammar("lark", "start: s\ns: s s | /[a-z ]/")


@pytest.fixture
def engine(tiny_model):
    return harness.start(tiny_model)


def large(number):
    return Grammar("regex", "|".join(f"w{number}x{index}" for index in range(500)))


def events_until_end(engine, request_id):
    events = []
    while not any(type(e) in (Finished, Failed) and e.request_id == request_id for e in events):
        events += engine.step()
    return events


def test_a_large_grammar_is_compiled_once_and_not_for_those_who_have_left(engine, monkeypatch):
    compiled, may_finish = Counter(), Event()

    def source_of(grammar):
        compiled[grammar] += 1
        assert grammar == SMALL or may_finish.wait(60)
        return llguidance_source(grammar)

    monkeypatch.setattr(grammars, "llguidance_source", source_of)
    for request_id in range(128):  # sixteen for each of eight grammars
        engine.add(request_id, Request((7,), 1, grammar=large(request_id // 16)))
    engine.add(500, Request((7,), 2, grammar=SMALL))
    assert events_until_end(engine, 500)[-1] == Finished(500)

    for request_id in range(127):
        engine.cancel(request_id)
    engine.step()
    may_finish.set()
    assert events_until_end(engine, 127)[-1] == Finished(127)
    for request_id, grammar in [(501, large(7)), (502, large(6))]:  # kept, and once cancelled
        engine.add(request_id, Request((7,), 2, grammar=grammar))
        assert events_until_end(engine, request_id)[-1] == Finished(request_id)
    begun = [large(number) for number in range(COMPILE_THREADS)]
    assert compiled == dict.fromkeys([*begun, large(6), large(7), SMALL], 1)


@pytest.mark.parametrize(("quick_s", "counts"), [(60, [40]), (-1, range(1, COMPILE_THREADS + 1))])
def test_a_small_grammar_is_compiled_for_each_request_unless_that_is_slow(
    engine, monkeypatch, quick_s, counts
):
    compiled = []

    def source_of(grammar):
        compiled.append(grammar)
        return llguidance_source(grammar)

    monkeypatch.setattr(grammars, "llguidance_source", source_of)
    monkeypatch.setattr(grammar_compiler, "QUICK_COMPILE_S", quick_s)
    results = harness.run(engine, [Request((7,), 2, grammar=SMALL)] * 40)
    assert all(len(result.ids) == 2 for result in results)
    assert len(compiled) in counts


def test_slow_masks_cost_their_own_request_its_steps_and_then_its_life(engine, monkeypatch):
    monkeypatch.setattr(grammar_states, "STEP_ALLOWANCE_S", 0.005)
    monkeypatch.setattr(grammar_states, "MAX_MASK_S", 0.01)
    choices, sampling = tuple(map(Choice, range(4))), Sampling(temperature=1)
    engine.add(1, Request((7,), 400, choices, sampling, grammar=AMBIGUOUS))
    engine.add(2, Request((7,), 1000))
    *events, last = [each for each in events_until_end(engine, 1) if type(each) is not Finished]
    failure = next(each for each in [*events, last] if type(each) is Failed)
    assert "takes over 10 ms for each token" in failure.message
    turns = [each.request_id for each in events if type(each) is Tokens and each.index == 0]
    *_, next_to_last, final = [index for index, owner in enumerate(turns) if owner == 1]
    assert final - next_to_last > 2  # the other stream had those steps to itself
