"""How long a heavy request pauses another client's stream, around an executor that only counts."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from typing import Any

from synthetic import HOST, quiet_ray, serving

from serve_app.app import cluster
from serve_app.config import ModelConfig

STEP_S = 0.01
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MIB = 2**20


def heavy_requests() -> dict[str, tuple[str, dict[str, Any]]]:
    sentence = "The quick brown fox jumps over the lazy dog. "
    huge_text = sentence * (8 * MIB // len(sentence))
    ranges = {f"p{i}": {"type": "integer", "minimum": i, "maximum": 7919 * i} for i in range(1500)}
    message = {"role": "user", "content": sentence * 15}
    return {
        "A short prompt": (COMPLETIONS, {"prompt": sentence}),
        "A schema of 1,500 properties": (
            COMPLETIONS,
            {"prompt": sentence, "guided_json": {"properties": ranges}},
        ),
        "One text, far too long": (COMPLETIONS, {"prompt": huge_text}),
        "The same, with TGI's truncate": (
            "/generate",
            {"inputs": huge_text, "parameters": {"truncate": 100, "max_new_tokens": 1}},
        ),
        "10,000 messages": (CHAT, {"messages": [message] * 10_000}),
        "2,048 texts": (COMPLETIONS, {"prompt": [f"{i} {sentence * 20}" for i in range(2048)]}),
        "2 million token ids": (COMPLETIONS, {"prompt": [12345] * 1_990_000}),
        "2 million numbers in arrays": (COMPLETIONS, {"prompt": [[0.5] * 10] * 199_000}),
    }


def post(port: int, path: str, body: bytes) -> HTTPResponse:
    connection = HTTPConnection(HOST, port)
    connection.request("POST", path, body, {"Connection": "close"})
    return connection.getresponse()


def status_of(port: int, path: str, body: bytes) -> int:
    with closing(post(port, path, body)) as response:
        response.read()
        return response.status


def measure(port: int, path: str, body: bytes) -> tuple[int, float, float]:
    """The request's status and seconds, and the longest gap between the stream's tokens."""
    endless = json.dumps({"prompt": "one", "max_tokens": 8000, "stream": True}).encode()
    with closing(post(port, COMPLETIONS, endless)) as stream, ThreadPoolExecutor(1) as thread:
        stream.readline()
        times = [time.monotonic()]
        heavy = thread.submit(status_of, port, path, body)
        while len(times) < 10 or not heavy.done():
            if not stream.readline():
                raise SystemExit("The stream ended before the heavy request")
            times.append(time.monotonic())
    gaps = (after - before for before, after in pairwise(times))
    return heavy.result(), times[-1] - times[0], max(gaps)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cluster.set_environment(private=True)
    from ray import serve

    model = ModelConfig(gpus_per_rank=0, drain_timeout_s=0)
    with quiet_ray(workers=3):
        serve.start(proxy_location="Disabled")
        with serving(model, replicas=1, ingresses=1, step_s=STEP_S) as port:
            for name, (path, fields) in heavy_requests().items():
                body = json.dumps(fields | {"max_tokens": 1} if "v1" in path else fields).encode()
                status, seconds, gap_s = measure(port, path, body)
                print(
                    f"{name:32}{len(body) / MIB:5.1f} MiB  {status} after {seconds:4.1f} s, "
                    f"longest gap {gap_s * 1e3:4.0f} ms"
                )


if __name__ == "__main__":
    main()
