import json
import shlex

import pytest

from serve_app.cli.banner import announce
from serve_app.config import AppConfig, ModelConfig
from tests.checkpoints import MINILM, MS_MARCO, SMOLLM, real_model


def suggested(capsys, **settings):
    """The words of the banner's `curl` command."""
    announce(AppConfig(**settings))
    return shlex.split(capsys.readouterr().out.partition("curl")[2].replace("\\\n", ""))


@pytest.mark.parametrize(
    ("names", "route"),
    [
        ([MS_MARCO, MINILM, SMOLLM], "/v1/chat/completions"),
        ([MS_MARCO, MINILM], "/v1/embeddings"),
        ([MS_MARCO], "/v1/rerank"),
    ],
)
def test_it_suggests_a_request_that_a_model_can_answer(capsys, names, route):
    models = [ModelConfig(model=real_model(name), served_model_name=name) for name in names]
    url, *_, body = suggested(capsys, models=models)
    assert (url, json.loads(body)["model"]) == (f"http://127.0.0.1:8000{route}", names[-1])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"api_key": "sesame"}, "$BEAMLINE_API_KEY"),
        ({"teams": [{"name": "search", "api_key_env": "SEARCH_KEY"}]}, "$SEARCH_KEY"),
        ({"teams": [{"name": "search", "api_key_sha256": "1" * 64}]}, "YOUR_TEAMS_KEY"),
    ],
)
def test_it_names_a_key_that_the_server_takes(capsys, tiny_model, settings, key):
    words = suggested(capsys, models=[ModelConfig(model=tiny_model)], **settings)
    assert f"Authorization: Bearer {key}" in words


def test_it_says_when_other_machines_can_connect(capsys, tiny_model):
    announce(AppConfig(models=[ModelConfig(model=tiny_model)], host="0.0.0.0"))
    out, err = capsys.readouterr()
    assert "at http://127.0.0.1:8000, and at this machine's other addresses" in out
    assert "anyone who can reach it may use it" in err
