"""What `beamline serve` prints once it is ready: where it listens, and a request to try."""

import ipaddress
import json
import shlex
from typing import Any

import typer

from serve_app import hub
from serve_app.config import API_KEY_VARIABLE, AppConfig
from serve_app.text.pooling.pipeline import read_pipeline
from serve_app.text.tasks import Task, tasks_of

# A route and a body for each task. The first that some model has is shown.
EXAMPLES: dict[Task, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "a greeting", "documents": ["Hello!", "Goodbye."]}),
}
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and an address that reaches each


def announce(config: AppConfig) -> None:
    if not config.needs_key and not _is_loopback(config.host):
        warning = f"listening on {config.host} with no API key: anyone who can reach it may use it."
        typer.secho(f"Warning: {warning}", fg="yellow", err=True)
    host = WILDCARDS.get(config.host, config.host)
    host = f"[{host}]" if ":" in host else host
    url = f"http://{host}:{config.port}{config.route_prefix.rstrip('/')}"
    others = ", and at this machine's other addresses" if config.host in WILDCARDS else ""
    route, body = _example(config)
    key = f' -H "Authorization: Bearer {_key(config)}"' if config.needs_key else ""
    typer.secho(f"\nBeamline is ready at {url}{others}", bold=True)
    typer.echo(
        f"Open {url}/playground, or try:\n\n"
        f"  curl {url}{route} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )


def _example(config: AppConfig) -> tuple[str, dict[str, Any]]:
    served = {
        model.name: tasks_of(read_pipeline(hub.model_folder(model, weights=False)))
        for model in config.models
    }
    task, name = next((task, name) for task in EXAMPLES for name in served if task in served[name])
    route, body = EXAMPLES[task]
    return route, {"model": name, **body}


def _key(config: AppConfig) -> str:
    """What stands for a key in a shell command. Never the key itself."""
    if config.api_key:
        return f"${API_KEY_VARIABLE}"
    variables = (team.api_key_env for team in config.teams if team.api_key_env)
    return next((f"${name}" for name in variables if name.isidentifier()), "YOUR_TEAMS_KEY")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
