"""The real application around executors that compute nothing, for measuring all but the engine."""

import asyncio
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from serve_app.app import cluster
from serve_app.bench.ports import free_port
from serve_app.config import AppConfig, ModelConfig
from serve_app.deployments.replica.host import EngineHost
from serve_app.deployments.wire.messages import Hello, IngressAddress
from serve_app.engines.native.scheduler.cache.blocks import BlockPool
from serve_app.engines.native.scheduler.cache.keys import KeyChain
from serve_app.executor.capabilities import ALL_FEATURES, Capabilities
from serve_app.executor.contract import Stats
from serve_app.executor.events import Event, Finished, Prefilled, Tokens
from serve_app.executor.request import Request

HOST = "127.0.0.1"
VOCAB_SIZE = 49152  # SmolLM2's, whose tokenizer and chat template the ingress uses
BLOCK_TOKENS = 16


def answer(length: int) -> range:
    """The tokens of any answer: common words."""
    return range(1000, 1000 + length)


class PrefixCache:
    """The native engine's block pool, with no KV in its blocks."""

    def __init__(self, tokens: int) -> None:
        self.pool = BlockPool(tokens // BLOCK_TOKENS)

    def take(self, request: Request) -> tuple[int, list[int]]:
        """The prompt tokens that were cached, and the blocks to release when the request ends."""
        tokens = [*request.prompt, *answer(request.max_tokens)]
        keys = KeyChain(request, BLOCK_TOKENS).first((len(tokens) - 1) // BLOCK_TOKENS, tokens)
        found = map(self.pool.find, keys[: (len(request.prompt) - 1) // BLOCK_TOKENS])
        reused = self.pool.retain(list(itertools.takewhile(bool, found)))
        blocks = reused + self.pool.allocate(len(keys) - len(reused))
        for block, key in zip(blocks, keys, strict=True):
            self.pool.publish(block, key)
        return len(reused) * BLOCK_TOKENS, blocks


class SyntheticExecutor:
    """Every `step_s`, one token for each request."""

    def __init__(self, config: ModelConfig, step_s: float) -> None:
        self._cache = PrefixCache(config.kv_cache_tokens or 2**20)
        self.capabilities = Capabilities(
            engine="native",
            features=ALL_FEATURES,
            vocab_size=VOCAB_SIZE,
            max_seq_len=8192,
            max_batch_size=config.max_batch_size,
            max_beam_width=1,
            kv_block_tokens=BLOCK_TOKENS,
            kv_blocks=self._cache.pool.size,
        )
        self._step_s = step_s
        self._next_step = time.monotonic()
        self._ids = itertools.count()
        self._running: dict[int, tuple[Iterator[int], int, list[int]]] = {}
        self._events: list[Event] = []
        self._lock = threading.Lock()

    def submit(self, request: Request) -> int:
        request_id, tokens = next(self._ids), answer(request.max_tokens)
        with self._lock:
            cached_tokens, blocks = self._cache.take(request)
            self._running[request_id] = iter(tokens), tokens[-1], blocks
            self._events.append(Prefilled(request_id, cached_tokens))
        return request_id

    def pull(self, timeout_s: float | None = None) -> list[Event]:
        now = time.monotonic()
        self._next_step = max(self._next_step + self._step_s, now)
        time.sleep(self._next_step - now)
        with self._lock:
            for request_id, (tokens, last, _) in list(self._running.items()):
                if (token := next(tokens)) != last:
                    self._events.append(Tokens(request_id, 0, [token]))
                else:
                    self._events.append(Tokens(request_id, 0, [token], "length"))
                    self._end(Finished(request_id))
            events, self._events = self._events, []
        return events

    def cancel(self, request_id: int) -> None:
        with self._lock:
            if request_id in self._running:
                self._end(Finished(request_id, cancelled=True))

    def stats(self) -> Stats:
        pool = self._cache.pool
        used = pool.size - pool.available
        return Stats(running=len(self._running), kv_blocks_used=used, kv_blocks_total=pool.size)

    def health(self) -> None:
        """It cannot fail."""

    def shutdown(self) -> None:
        """It has no process."""

    def _end(self, event: Finished) -> None:
        self._cache.pool.release(self._running.pop(event.request_id)[2])
        self._events.append(event)


@contextmanager
def serving(
    model: ModelConfig, *, replicas: int, ingresses: int, step_s: float, proxy_port: int = 0
) -> Iterator[int]:
    """Yields the port: the ingresses' own, unless Serve's front listens on `proxy_port`.

    The replicas share a process, but each has its own channel to every ingress.
    """
    from ray import serve

    from serve_app.app import graph
    from serve_app.deployments.serve.weights_record import WeightsRecord

    class Replicas:
        async def __init__(
            self, config: ModelConfig, record: WeightsRecord, threads: str | None
        ) -> None:
            self._hosts = []
            for number in range(replicas):
                executor = SyntheticExecutor(config, step_s)
                hello = Hello(
                    str(number), config.name, "", executor.capabilities, HOST, os.getpid()
                )
                self._hosts.append(EngineHost(executor, hello))

        async def connect(self, address: IngressAddress, fingerprint: str) -> bool:
            await asyncio.gather(*(host.connect(address) for host in self._hosts))
            return True

    config = AppConfig(models=[model], ingress_replicas=ingresses, port=proxy_port or free_port())
    with patch.object(graph, "Replica", Replicas):
        application = graph.bind(config, listens=not proxy_port)
    handle = serve.run(application, name="beamline", route_prefix="/" if proxy_port else None)
    while not all(handle.broadcast("_is_healthy").results()):
        time.sleep(0.1)
    yield config.port
    serve.delete("beamline")


@contextmanager
def quiet_ray(workers: int) -> Iterator[None]:
    """A private Ray that prints no line for each request."""
    import ray

    logging.getLogger("ray.serve").disabled = True
    quiet_init = partial(ray.init, log_to_driver=False)
    with patch.object(ray, "init", quiet_init), cluster.private_ray(workers):
        yield
