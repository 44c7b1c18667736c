"""The API key, the route prefix, request ids and the log."""

import asyncio
import re
import uuid

import httpx
import openai
import pytest
from huggingface_hub import InferenceClient

from tests.api.rehearsal import Rehearsal
from tests.api.wire import CHAT, COMPLETIONS, refusal, streamed, whole
from tests.server import wait_for

OPEN = {("get", "/health"), ("get", "/live"), ("get", "/playground")}


def test_the_key_guards_every_route_but_four(guarded, keyed):
    paths = keyed.get("/openapi.json").json()["paths"]
    routes = {(method, path) for path, operations in paths.items() for method in operations}
    assert {route for route in routes if "security" not in paths[route[1]][route[0]]} == OPEN
    open_routes = OPEN | {("get", "/docs")}  # the reference does not list itself
    routes |= {("get", path) for path in ("/docs", "/openapi.json", "/nowhere", "/health/more")}
    with httpx.Client(base_url=guarded.url) as stranger:
        for method, template in routes:
            path = template.format(name="tiny", id="any")
            response = stranger.request(method, path)
            assert response.status_code == (200 if (method, path) in open_routes else 401), path
            assert keyed.request(method, path).status_code != 401


@pytest.mark.parametrize("form", ["{key}", "Basic {key}", "Bearer", "Bearer {key}x", "Bearer é"])
def test_a_wrong_key_is_refused(guarded, keyed, form):
    key = guarded.headers["Authorization"].split()[1]
    response = keyed.get("/status", headers={"Authorization": form.format(key=key).encode()})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_clients_send_the_key_and_follow_the_prefix(guarded, hub_is_online):
    key = guarded.headers["Authorization"].split()[1]
    with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=key) as client:
        assert [model.id for model in client.models.list()] == ["tiny"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
    hub_client = InferenceClient(guarded.url, token=key)
    assert hub_client.text_generation("one,", max_new_tokens=1).startswith("one,")


def test_an_unknown_route_is_an_error_of_its_protocol(keyed):
    assert refusal(keyed, "/v1/moderations", {}, 404)["code"] == "unknown_url"
    response = keyed.get("/generate")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert response.json()["error_type"] == "method_not_allowed"


def test_a_websocket_is_closed(tiny_model):
    sent = asyncio.Queue()
    scope = {"type": "websocket", "path": "/v1/realtime", "headers": []}
    asyncio.run(Rehearsal(tiny_model).app(scope, None, sent.put))
    assert sent.get_nowait()["type"] == "websocket.close"


def test_a_request_has_one_id_in_its_header_and_in_the_log(guarded, keyed):
    def id_of(offered):
        response = keyed.get("/v1/models", headers={"x-request-id": offered})
        (request_id,) = response.headers.get_list("x-request-id")
        return request_id

    made = [id_of(offered) for offered in ("", "two words", "%s", "x" * 129)]
    assert len(set(made)) == 4
    assert all(re.fullmatch("[0-9a-f]{32}", request_id) for request_id in made)
    assert id_of("trace:1.a") == "trace:1.a"
    for request_id in (*made, "trace:1.a"):
        wait_for(lambda line=f"{request_id} GET '/v1/models' 200": line in guarded.output)


def test_the_log_has_no_prompt_no_key_and_no_forged_line(guarded, keyed):
    secret = uuid.uuid4().hex[:12]
    chat = {"messages": [{"role": "user", "content": secret}], "max_tokens": 2}
    whole(keyed, f"{COMPLETIONS}?token={secret}", {"prompt": secret, "max_tokens": 2})
    streamed(keyed, CHAT, chat)
    assert secret in refusal(keyed, CHAT, {"messages": [{"role": secret}]})["message"]
    refusal(keyed, CHAT, chat | {"guided_regex": f"([{secret}"})
    last = keyed.get("/%0D%1Bforged").headers["x-request-id"]

    wait_for(lambda: last in guarded.output)
    assert secret not in guarded.output
    assert guarded.headers["Authorization"].split()[1] not in guarded.output
    assert r"'/\r\x1bforged' 404" in guarded.output
