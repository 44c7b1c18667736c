"""The ingress deployment's life: its start, its health and its drain."""

import asyncio
import logging
import os
from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.api.admin import AdminRoutes
from serve_app.api.application import create_app
from serve_app.api.keys import with_environment_keys
from serve_app.api.openai.responses.store import Found, ResponseStore, StoreQuery
from serve_app.api.tally import Tally
from serve_app.batches.store import BatchStore
from serve_app.collector import settle_collector
from serve_app.config import AppConfig
from serve_app.deployments.ingress.batches import new_batch_worker
from serve_app.deployments.ingress.handle import HandleMethods
from serve_app.deployments.ingress.listener import Listener
from serve_app.deployments.ingress.service import IngressService
from serve_app.deployments.ingress.teams import TeamLoad
from serve_app.deployments.serve import compat, lifeline
from serve_app.deployments.serve.discovery import Discovery
from serve_app.deployments.serve.logs import log_to_stderr
from serve_app.deployments.serve.peers import IngressPeers
from serve_app.deployments.serve.weights_record import WeightsRecord
from serve_app.deployments.serve.weights_update import WeightsUpdater
from serve_app.deployments.wire.messages import tokenizer_fingerprint
from serve_app.executor.errors import ModelNotFoundError
from serve_app.text.frontend import Frontend

if TYPE_CHECKING:
    from serve_app.api.tracing import Tracing

logger = logging.getLogger(__name__)

_LAST_WORDS_S = 3.0  # for streams that outlast the engines' drain to be told so


def drain_timeout_s(config: AppConfig) -> float:
    return max(model.drain_timeout_s for model in config.models) + _LAST_WORDS_S


def _start_tracing(config: AppConfig) -> "Tracing | None":
    if config.otlp_traces_endpoint is None:
        return None
    from serve_app.api.tracing import Tracing  # its imports would slow every other start

    return Tracing(config.otlp_traces_endpoint)


class Ingress(HandleMethods):
    """The Serve deployment that clients reach, over HTTP or through the application's handle."""

    async def __init__(  # type: ignore[misc]
        self,
        config: AppConfig,
        engines: Mapping[str, DeploymentHandle],
        records: Mapping[str, WeightsRecord],
        listens: bool,
    ) -> None:
        """If it `listens`, it opens the configured port itself; if not, Serve is its front."""
        log_to_stderr()
        await compat.guard_serve_port()
        self._config = config = with_environment_keys(config)
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._peers = IngressPeers(serve.get_deployment_handle(context.deployment), self._name)
        self._service = IngressService(
            config,
            [Frontend(model) for model in config.models],
            name=self._name,
            diagnose=lambda name: discoveries[name].diagnose(),
            share=self._peers.share,
            ask_peers=self._peers.team_loads,
        )
        address = await self._service.start(ray.util.get_node_ip_address())
        discoveries = {
            each.name: Discovery(
                engines[each.name],
                self._service.pools[each.name],
                address,
                tokenizer_fingerprint(each.name, each.vocabulary),
            )
            for each in self._service.frontends
        }
        self._discovering = [asyncio.create_task(each.run()) for each in discoveries.values()]
        self._updaters = {
            name: WeightsUpdater(engines[name], pool, records[name])
            for name, pool in self._service.pools.items()
        }
        await asyncio.gather(*(each.forget_other_deployments() for each in self._updaters.values()))
        self._tracing = _start_tracing(config)
        observer = self._tracing.record if self._tracing else None
        has_peers = config.ingress_replicas > 1
        self._responses = ResponseStore(self._peers.ask_stores if has_peers else None)
        store = BatchStore(config.data_dir) if config.data_dir else None
        app = create_app(
            self._service,
            config,
            observer=observer,
            front_echoes_request_id=not listens,
            responses=self._responses,
            batches=store,
            admin=AdminRoutes(config.admin_key, self.update_weights) if config.admin_key else None,
        )
        self._batches = store and asyncio.create_task(new_batch_worker(store, app, config).run())
        compat.offer_app(app)
        self._listener = Listener(app, config) if listens else None
        self._watching = asyncio.create_task(
            self._watch_ray(is_private=listens and not config.address)
        )
        settle_collector()

    async def update_weights(
        self, path: str | os.PathLike[str], *, model: str | None = None
    ) -> str:
        """Load a checkpoint of the same shape on every replica. Returns its version."""
        for served in self._config.models:
            if model in (None, served.name, *served.model_aliases):
                return await self._updaters[served.name].update(path)
        raise ModelNotFoundError(f"No model is named {model!r:.200}")

    async def check_health(self) -> None:
        """Serve replaces an ingress that has lost any of the tasks that should never end."""
        tasks = [*self._discovering, self._service.heartbeat, self._watching]
        for task in tasks + ([self._listener.serving] if self._listener else []):
            if task.done():
                cause = None if task.cancelled() else task.exception()
                raise RuntimeError(f"{task.get_coro()} has ended") from cause

    async def _watch_ray(self, *, is_private: bool) -> None:
        """Ray kills this process some time after its raylet dies, and streams would just be cut.

        A cluster's GCS may come back, and Serve goes on meanwhile. A private Ray's does not.
        """
        raylet = compat.own_raylet()
        vital = {"raylet": raylet} if raylet else {}
        if is_private and raylet and (starter := raylet.parent()):
            vital |= compat.vital_processes(starter)
        while not (cause := lifeline.find_dead(vital)):
            await asyncio.sleep(lifeline.POLL_S)
        logger.error("Ending every request: %s", cause)
        self._service.give_up(cause)

    async def _is_healthy(self) -> bool:
        return await self._service.healthy()

    async def __del__(self) -> None:
        if not hasattr(self, "_listener"):  # it never started
            return
        if self._batches:  # it does not drain: the next ingress resumes them
            self._batches.cancel()
            await asyncio.wait([self._batches])
        await asyncio.gather(*(each.forget_if_deleted() for each in self._updaters.values()))
        if self._listener:
            await self._listener.drain(drain_timeout_s(self._config) - _LAST_WORDS_S)
            for name, pool in self._service.pools.items():
                pool.fail_all(f"{name} is unavailable: it is being shut down")
            await self._listener.drain(_LAST_WORDS_S)
        await self._peers.exchange(self._service.tally())
        for task in (*self._discovering, self._watching):
            task.cancel()
        self._service.stop()
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    async def _team_loads(self) -> tuple[str, dict[str, TeamLoad]]:
        return self._name, self._service.teams.loads()

    async def _merge_tally(self, theirs: Tally) -> Tally:
        tally = self._service.tally()
        tally.merge(theirs)
        return deepcopy(tally)  # Serve pickles it on another thread

    async def _answer_from_store(self, query: StoreQuery) -> Found:
        return self._responses.answer(query)
