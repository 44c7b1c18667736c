"""The engine deployment: a replica owns its GPUs and one executor."""

import asyncio
import logging
import math
import os
from functools import cache, partial

import ray
from ray import serve

from serve_app import engines
from serve_app.collector import settle_collector
from serve_app.config import ModelConfig, StartupError
from serve_app.deployments.replica.host import EngineHost
from serve_app.deployments.serve.compat import count_local_cores, guard_serve_port
from serve_app.deployments.serve.host_cache import find_host_pool
from serve_app.deployments.serve.logs import log_to_stderr
from serve_app.deployments.serve.ranks import PlacedRanks
from serve_app.deployments.serve.weights_follower import WeightsFollower, changed_files, config_for
from serve_app.deployments.serve.weights_record import WeightsRecord
from serve_app.deployments.wire.messages import Hello, IngressAddress, tokenizer_fingerprint
from serve_app.executor.control import VersionedWeights
from serve_app.text.tokenizer import load_vocabulary

logger = logging.getLogger(__name__)


class Replica:
    """The Serve deployment that starts an engine and hosts it for the ingresses."""

    async def __init__(  # type: ignore[misc]
        self, config: ModelConfig, record: WeightsRecord, threads: str | None
    ) -> None:
        """`threads` is the user's own OMP_NUM_THREADS, which Ray's default would hide."""
        log_to_stderr()
        await guard_serve_port()
        self._config = config
        self._id = serve.get_replica_context().replica_id.unique_id
        _set_threads(config, threads)
        is_placed = config.tensor_parallel_size > 1 and engines.choose_engine(config) == "native"
        self._ranks = await PlacedRanks.find() if is_placed else None
        vocabulary = cache(partial(load_vocabulary, config))
        weights = await record.read()
        is_on_one_node = not self._ranks or len(set(self._ranks.hosts)) == 1
        host_pool = await find_host_pool(config) if is_on_one_node else None
        executor = await asyncio.to_thread(
            engines.start_executor,
            config_for(config, record, weights),
            vocabulary,
            launcher=self._ranks,
            host_pool=host_pool,
            progress=lambda stage: logger.info("%s: %s", config.name, stage),
        )
        if executor.stats().weights_version != weights.version:
            await asyncio.to_thread(executor.shutdown)
            raise StartupError(changed_files(weights))
        self._weights = WeightsFollower(executor, config, record)
        self._following = asyncio.create_task(self._weights.run())
        self._has_served = False
        self._fingerprint = tokenizer_fingerprint(config.name, vocabulary())
        node = ray.util.get_node_ip_address()
        hello = Hello(
            self._id, config.name, weights.version, executor.capabilities, node, os.getpid()
        )
        self._host = EngineHost(executor, hello)
        self._watching = asyncio.create_task(self._exit_with_engine())
        settle_collector()

    async def connect(self, address: IngressAddress, fingerprint: str) -> bool:
        """Dial an ingress. False if its tokenizer differs, as it may during a redeploy."""
        if fingerprint == self._fingerprint:
            if not self._has_served:  # an update may have passed it by while it started
                await self._weights.try_to_catch_up()
                self._has_served = True
            await self._host.connect(address)
        return fingerprint == self._fingerprint

    async def check_weights(self, weights: VersionedWeights) -> None:
        await self._weights.check(weights)

    async def catch_up(self) -> None:
        await self._weights.catch_up()

    async def __del__(self) -> None:
        """Drain. Requests go around Serve, so it finds none to wait for and calls this at once."""
        if hasattr(self, "_host"):
            await self._host.drain(self._config.drain_timeout_s)
            await self._host.close()

    async def _exit_with_engine(self) -> None:
        """Serve replaces a dead actor at once, but a sick one only after three health checks."""
        cause = await self._host.death
        logger.error("Replica %s of %s has lost its engine: %s", self._id, self._config.name, cause)
        await self._host.close()
        os._exit(1)


class AutoscaledReplica(Replica):
    """A replica that reports its demand to Serve's autoscaler.

    It is a class of its own, since Ray 2.55 fails on this method in a deployment of a fixed size.
    """

    async def record_autoscaling_stats(self) -> dict[str, float]:
        sequences, kv_usage = self._host.demand()
        return {"sequences": sequences, "kv_usage": kv_usage}


def _set_threads(config: ModelConfig, threads: str | None) -> None:
    """Ray gives a worker one thread. An engine left to itself takes every core, which is right
    unless other CPU replicas may come to share the node."""
    if threads is None and config.replica_range.max > 1 and not config.gpus_per_rank:
        nodes = sum(node["Alive"] for node in ray.nodes())
        ranks_here = math.ceil(config.replica_range.max / nodes) * config.tensor_parallel_size
        threads = str(max(count_local_cores() // ranks_here, 1))
    if threads is None:
        os.environ.pop("OMP_NUM_THREADS", None)
    else:
        os.environ["OMP_NUM_THREADS"] = threads
