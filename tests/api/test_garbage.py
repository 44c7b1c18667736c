"""However a call ends, its data is freed then, and not by the garbage collector.

An ingress runs that so seldom that hundreds of the largest requests could wait for it.
"""

import asyncio
import gc
import json
from contextlib import suppress

import pytest

from serve_app import InvalidRequestError, SamplingParams, UnavailableError
from serve_app.api.application import create_app
from serve_app.config import ModelConfig
from serve_app.deployments.ingress.handle import HandleMethods
from tests.deployments.synthetic import Rig, until

WORD = "unmistakable "
TEXT = WORD * 400  # long enough to be prepared in a thread
MESSAGES = [{"role": "user", "content": TEXT}]
# Today's models' templates have macros, some of which call themselves.
TEMPLATE = (
    "{% set first = messages[0].content %}"
    "{% macro last() %}{{ messages[-1].content }}{% endmacro %}"
    "{% macro count(n) %}{% if n %}{{ count(n - 1) }}{% endif %}{% endmacro %}"
    "{{ count(2) }}{{ last() }}"
)


def holds_text(value):
    """The collector lists neither strings nor the dicts and tuples that have only those."""
    if isinstance(value, str | bytes):
        return (WORD if isinstance(value, str) else WORD.encode()) in value
    return not gc.is_tracked(value) and any(map(holds_text, gc.get_referents(value)))


@pytest.fixture
def garbage():
    """A function: the types of the objects in cycles that hold the text, or a `Generation`."""

    def find():
        gc.collect()
        return {
            type(each).__name__
            for each in gc.garbage
            if type(each).__name__ == "Generation" or any(map(holds_text, gc.get_referents(each)))
        }

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield find
    gc.set_debug(0)
    gc.garbage.clear()


@pytest.fixture
def left_by(tiny_model, garbage):
    """What a call leaves. It ends by itself, or else by `interrupt` once an engine has it."""

    async def main(call, interrupt):
        async with Rig(ModelConfig(model=tiny_model, chat_template=TEMPLATE)) as rig:
            executor = await rig.add_replica()
            calling = asyncio.create_task(call(rig))
            if interrupt:
                await until(lambda: executor.open)
                interrupt(rig)
            else:
                await until(calling.done, executor)
            await calling
            await asyncio.sleep(0.05)  # for cancelled tasks to end
            return garbage()

    return lambda call, interrupt=None: asyncio.run(main(call, interrupt))


def fail(rig):
    rig.pool().fail_all("it was told to")


class Post:
    def __init__(self, fields):
        self.received, self.answer = asyncio.Queue(), b""
        body = json.dumps({"messages": MESSAGES, "max_tokens": 50} | fields).encode()
        self.received.put_nowait({"type": "http.request", "body": body})

    async def __call__(self, rig):
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        await create_app(rig.services[0], rig.config)(scope, self.received.get, self.take)

    async def take(self, message):
        self.answer += message.get("body", b"")


def test_a_cycle_would_be_found(garbage):
    cycle = [{"content": TEXT}]
    cycle.append(cycle)
    del cycle
    assert "list" in garbage()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "interrupt", "said"),
    [
        ({}, None, b'"finish_reason":"length"'),
        ({"max_tokens": "many"}, None, b'"param":"max_tokens"'),
        ({"temperature": -1}, None, b'"param":"temperature"'),
        ({"user": TEXT * 30, "n": []}, None, b'"param":"n"'),  # parsed in a thread
        ({"messages": [{"role": "user", "content": TEXT * 5}]}, None, b"context_length_exceeded"),
        ({"model": "other"}, None, b"model_not_found"),
        ({}, fail, b"it was told to"),
    ],
)
def test_over_http(left_by, stream, fields, interrupt, said):
    post = Post(fields | {"stream": stream})
    assert not left_by(post, interrupt)
    assert said in post.answer


@pytest.mark.parametrize("stream", [False, True])
def test_when_the_client_leaves(left_by, stream):
    post = Post({"stream": stream})
    assert not left_by(post, lambda rig: post.received.put_nowait({"type": "http.disconnect"}))


@pytest.mark.parametrize(
    ("settings", "on_error", "interrupt"),
    [
        ({}, "raise", None),
        ({}, "raise", fail),
        ({"response_format": {"type": "unknown"}}, "raise", None),
        ({"response_format": {"type": "unknown"}}, "record", None),
    ],
)
def test_through_the_handle(left_by, settings, on_error, interrupt):
    async def call(rig):
        handle = HandleMethods()
        handle._service, params = rig.services[0], SamplingParams(max_tokens=50, **settings)
        with suppress(InvalidRequestError, UnavailableError):
            output = await handle.chat([MESSAGES, MESSAGES], params, on_error=on_error)
            answered.append(output)

    answered = []
    assert not left_by(call, interrupt)
    assert bool(answered) == (on_error == "record" or not (settings or interrupt))
