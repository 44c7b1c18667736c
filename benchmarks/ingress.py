"""The tokens that ingress processes carry over HTTP, as streamed chats from synthetic executors.

An ingress that falls behind puts several tokens in one write, which is cheaper. That has not
happened where the client gets about one token per read. CPU time includes Ray's own threads.
"""

import argparse
import asyncio
import json
import os
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import uvloop
from synthetic import HOST, quiet_ray, serving

from serve_app.app import cluster
from serve_app.bench.ports import free_port
from serve_app.config import ModelConfig

OPENING_TIMEOUT_S = 120
WARM_UP_S = 2
ANSWER_TOKENS = (256, 768)
QUESTION = "Tell me a long story about a lighthouse and its keeper. " * 10


class Client(asyncio.Protocol):
    """One chat after another. It parses next to nothing, to leave the cores to the server."""

    def __init__(self, seed: int, counts: Counter[str]) -> None:
        self._random = random.Random(seed)
        self._counts = counts
        self._tail = b""
        self.answered = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._ask(self._random.randint(1, ANSWER_TOKENS[1]))  # so that answers end apart

    def data_received(self, data: bytes) -> None:
        self._counts["tokens"] += data.count(b'"delta"')
        self._counts["reads"] += 1
        self.answered.set()
        self._tail = data if len(data) > 64 else self._tail + data
        if self._tail.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n"):
            self._ask(self._random.randint(*ANSWER_TOKENS))
        elif b'{"error"' in data:
            self._counts["faults"] += 1

    def connection_lost(self, exc: Exception | None) -> None:
        self._counts["faults"] += 1
        self.answered.set()

    def _ask(self, tokens: int) -> None:
        messages = [{"role": "user", "content": f"{self._random.random()} {QUESTION}"}]
        body = json.dumps({"messages": messages, "max_tokens": tokens, "stream": True})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}"
        self.transport.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())


def usage() -> Counter[str]:
    """What the ingresses and HAProxy have used so far."""
    totals: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        if process.name() == "haproxy":
            totals["haproxy_s"] += sum(process.cpu_times()[:2])
        elif "beamline:ingress" in "".join(process.cmdline()[:1]):
            totals["ingress_s"] += sum(process.cpu_times()[:2])
    return totals


async def measure(port: int, streams: int, seconds: float) -> str:
    counts: Counter[str] = Counter()
    connect = asyncio.get_running_loop().create_connection
    opened = time.perf_counter()
    connections = [
        await connect(lambda seed=seed: Client(seed, counts), HOST, port) for seed in range(streams)
    ]
    # Admitting them all takes seconds, which would otherwise count as a low rate.
    answers = asyncio.gather(*(client.answered.wait() for _, client in connections))
    await asyncio.wait_for(answers, OPENING_TIMEOUT_S)
    opening_s = time.perf_counter() - opened
    await asyncio.sleep(WARM_UP_S)
    before, began = usage() + counts, time.perf_counter()
    await asyncio.sleep(seconds)
    used, seconds = usage() + counts - before, time.perf_counter() - began
    if counts["faults"] or not used["tokens"]:
        raise SystemExit(f"{counts['faults']} streams failed, and {used['tokens']} tokens came")
    for transport, _ in connections:
        transport.close()
    tokens = used["tokens"]
    front = f"; HAProxy {used['haproxy_s'] / seconds:.2f} cores" if used["haproxy_s"] else ""
    return (
        f"{tokens / seconds:,.0f} tokens/s on {used['ingress_s'] / seconds:.2f} cores; "
        f"{tokens / used['ingress_s']:,.0f} per CPU-second; "
        f"{tokens / used['reads']:.1f} per read{front}; all began within {opening_s:.1f} s"
    )


def cluster_settings() -> dict[str, str]:
    folder = Path(__file__).resolve().parents[1] / "cluster"
    lines = (folder / "ray.env").read_text().splitlines()
    settings = dict(line.split("=") for line in lines if not line.startswith("#"))
    return settings | {
        "RAY_SERVE_HAPROXY_BINARY_PATH": str(folder / "run-haproxy"),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--ingresses", type=int, nargs="+", default=[1], help="a run for each")
    parser.add_argument("--step-ms", type=float, default=8, help="between a stream's tokens")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--haproxy", action="store_true", help="a cluster's front")
    options = parser.parse_args()

    cluster.set_environment(private=True)
    if options.haproxy:
        os.environ |= cluster_settings()
    from ray import serve

    step_s = options.step_ms / 1000
    model = ModelConfig(max_batch_size=options.streams, gpus_per_rank=0, drain_timeout_s=0)
    proxy_port = free_port() if options.haproxy else 0
    rows = []
    with quiet_ray(workers=2 + options.ingresses[0]):
        if proxy_port:
            serve.start(http_options={"host": HOST, "port": proxy_port})
        else:
            serve.start(proxy_location="Disabled")
        for count in options.ingresses:
            with serving(
                model,
                replicas=options.replicas,
                ingresses=count,
                step_s=step_s,
                proxy_port=proxy_port,
            ) as port:
                figures = uvloop.run(measure(port, options.streams, options.seconds))
                rows.append(f"{count} ingress: {figures}")
    offered = options.streams / step_s
    print(
        f"{options.streams} streams of {options.replicas} replicas, {offered:,.0f} tokens/s offered"
    )
    print("\n".join(rows))


if __name__ == "__main__":
    main()
