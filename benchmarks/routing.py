"""The share of prompt tokens that multi-turn chats find cached, under two routers.

Beamline's ingresses and Ray Serve's default router each deal the same chats to synthetic
replicas, which keep prefixes in the native engine's block pool.
"""

import argparse
import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import aiohttp
from synthetic import HOST, VOCAB_SIZE, PrefixCache, answer, quiet_ray, serving

from serve_app.app import cluster
from serve_app.config import ModelConfig
from serve_app.executor.request import Request

STEP_S = 0.01
USERS = 64  # each has two chats, one after the other
TURNS = 6
SYSTEM_PROMPTS, SYSTEM_TOKENS = 4, 256
QUESTION_TOKENS, ANSWER_TOKENS, PAUSE_S = (32, 224), (32, 96), (0, 0.5)


class Turn(NamedTuple):
    prompt: list[int]
    new_tokens: int
    pause_s: float

    def request(self) -> Request:
        return Request(tuple(self.prompt), self.new_tokens)


Ask = Callable[[Turn], Awaitable[int]]  # returns the tokens that were cached


def make_users() -> list[list[Turn]]:
    generator = random.Random(0)

    def text(tokens: int) -> list[int]:
        return generator.choices(range(VOCAB_SIZE), k=tokens)

    def chat() -> list[Turn]:
        history, turns = generator.choice(systems), []
        for _ in range(TURNS):
            prompt = history + text(generator.randint(*QUESTION_TOKENS))
            new_tokens = generator.randint(*ANSWER_TOKENS)
            turns.append(Turn(prompt, new_tokens, generator.uniform(*PAUSE_S)))
            history = [*prompt, *answer(new_tokens)]
        return turns

    systems = [text(SYSTEM_TOKENS) for _ in range(SYSTEM_PROMPTS)]
    return [chat() + chat() for _ in range(USERS)]


async def hit_rate(ask: Ask) -> float:
    async def converse(turns: list[Turn]) -> int:
        cached_tokens = 0
        for turn in turns:
            await asyncio.sleep(turn.pause_s)
            cached_tokens += await ask(turn)
        return cached_tokens

    users = make_users()
    cached_tokens = sum(await asyncio.gather(*map(converse, users)))
    return cached_tokens / sum(len(turn.prompt) for turns in users for turn in turns)


class PlainReplica:
    """Holds a request for as long as a synthetic executor does."""

    def __init__(self, kv_cache_tokens: int) -> None:
        self._cache = PrefixCache(kv_cache_tokens)
        self._served = 0

    async def generate(self, request: Request) -> int:
        cached_tokens, blocks = self._cache.take(request)
        await asyncio.sleep(request.max_tokens * STEP_S)
        self._cache.pool.release(blocks)
        self._served += 1
        return cached_tokens

    async def served(self) -> int:
        return self._served


def report(router: str, rate: float, served: list[int]) -> str:
    return f"{router:<24}{rate:6.1%} cached; requests by replica: {sorted(served)}"


def through_default_router(options: argparse.Namespace) -> str:
    from ray import serve

    deployment = serve.deployment(
        PlainReplica,
        num_replicas=options.replicas,
        max_ongoing_requests=USERS,
        ray_actor_options={"num_cpus": 0},
    )
    handle = serve.run(deployment.bind(options.kv_cache_tokens), name="plain", route_prefix=None)
    rate = asyncio.run(hit_rate(lambda turn: handle.generate.remote(turn.request())))
    return report("Ray's default router", rate, handle.broadcast("served").results())


async def through_ingresses(port: int) -> str:
    # A connection for each request, so that a chat's turns come through different ingresses.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    url = f"http://{HOST}:{port}"
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:

        async def ask(turn: Turn) -> int:
            body = {"prompt": turn.prompt, "max_tokens": turn.new_tokens}
            async with session.post("/v1/completions", json=body) as reply:
                return (await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

        rate = await hit_rate(ask)
        async with session.get("/status") as reply:
            replicas = (await reply.json())["replicas"]
    return report("Beamline", rate, [replica["served"] for replica in replicas])


def without_routing() -> str:
    """The ceiling: one cache that never evicts."""
    turns = [turn for turns in make_users() for turn in turns]
    cache = PrefixCache(sum(len(turn.prompt) + turn.new_tokens for turn in turns))
    cached_tokens = sum(cache.take(turn.request())[0] for turn in turns)
    rate = cached_tokens / sum(len(turn.prompt) for turn in turns)
    return report("One unbounded cache", rate, [len(turns)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--ingresses", type=int, default=2)
    parser.add_argument("--kv-cache-tokens", type=int, default=32768, help="of each replica")
    options = parser.parse_args()

    cluster.set_environment(private=True)
    from ray import serve

    model = ModelConfig(kv_cache_tokens=options.kv_cache_tokens, gpus_per_rank=0, drain_timeout_s=0)
    with quiet_ray(workers=2 + options.ingresses):
        serve.start(proxy_location="Disabled")
        with serving(
            model, replicas=options.replicas, ingresses=options.ingresses, step_s=STEP_S
        ) as port:
            ours = asyncio.run(through_ingresses(port))
        theirs = through_default_router(options)
    print(ours, theirs, without_routing(), sep="\n")


if __name__ == "__main__":
    main()
