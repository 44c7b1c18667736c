"""What a call leaves behind. An ingress collects garbage so seldom that hundreds of the largest
bodies could wait for it."""

import asyncio
import gc
import json
import weakref

import pytest

from serve_app.api import uploads
from serve_app.api.application import create_app
from serve_app.config import ModelConfig
from serve_app.text.generation import Generation
from tests.api.rehearsal import Rehearsal
from tests.deployments.synthetic import Rig, until

CALL = {"prompt": "word " * 1000, "max_tokens": 50}  # long enough to be prepared in a thread


class Marker:
    """It rides beside the body, which cannot have a weak reference itself."""


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def count_generations():
    return sum(type(each) is Generation for each in gc.get_objects())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("ending", "fields", "status"),
    [
        ("by itself", {}, 200),
        ("by itself", {"max_tokens": "many"}, 400),
        ("by itself", {"temperature": -1}, 400),
        ("by itself", {"prompt": "word " * 20_000}, 400),
        ("by itself", {"user": "u" * 2**17, "n": []}, 400),
        ("by itself", {"model": "other"}, 404),
        ("the client leaves", {}, None),
        ("the server fails", {}, 503),
    ],
)
def test_a_call_leaves_no_cycle(tiny_model, no_collector, stream, ending, fields, status):
    async def main():
        async with Rig(ModelConfig(model=tiny_model)) as rig:
            executor = await rig.add_replica()
            app, before = create_app(rig.services[0], rig.config), count_generations()
            received, sent = asyncio.Queue(), asyncio.Queue()
            body = json.dumps(CALL | fields | {"stream": stream}).encode()
            received.put_nowait({"type": "http.request", "body": body})
            scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
            scope["state"] = {"marker": Marker()}
            marker = weakref.ref(scope["state"]["marker"])
            call = asyncio.create_task(app(scope, received.get, sent.put))
            del scope

            if ending != "by itself":
                await until(lambda: executor.open)
            if ending == "the client leaves":
                received.put_nowait({"type": "http.disconnect"})
            elif ending == "the server fails":
                rig.pool().fail_all("it was told to")
            await until(call.done, *[executor] * (ending == "by itself"))
            await call
            if ending == "by itself" or not (stream or status is None):
                assert sent.get_nowait()["status"] == status
            await asyncio.sleep(0.05)  # for cancelled tasks to end
            assert marker() is None
            assert count_generations() == before

    asyncio.run(main())


@pytest.mark.parametrize(("bytes_between", "most_kept"), [(10**9, 10), (5000, 2)])
def test_what_a_template_keeps_is_bounded_by_volume(
    tiny_model, no_collector, monkeypatch, bytes_between, most_kept
):
    monkeypatch.setattr(uploads, "BYTES_BETWEEN_COLLECTIONS", bytes_between)
    template = "{% macro last() %}{{ messages[-1].content[:5] }}{% endmacro %}{{ last() }}"
    rehearsal, text = Rehearsal(tiny_model, template), "x" * 3000
    kept = []
    for _ in range(10):
        rehearsal.post("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]})
        lists = (each for each in gc.get_objects() if type(each) is list)
        kept.append(sum(each == [{"role": "user", "content": text}] for each in lists))
    assert max(kept) == most_kept * kept[0]
