"""The core of an ingress, under both HTTP and the handle: each model's frontend and pool."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import add

from serve_app.api.callers import Caller
from serve_app.api.errors import RateLimitError
from serve_app.api.metrics import ENGINE_COUNTERS, Recorder
from serve_app.api.service import Target
from serve_app.api.status import ModelStatus, ReplicaStatus, Status, TierStatus
from serve_app.api.tally import Snapshot, Tally
from serve_app.config import ANY_NAME, AppConfig
from serve_app.deployments.ingress.admission import PooledAdmission
from serve_app.deployments.ingress.link import Link
from serve_app.deployments.ingress.pool import Pool
from serve_app.deployments.ingress.teams import AskTeamLoads, Teams
from serve_app.deployments.wire import channel
from serve_app.deployments.wire.messages import (
    Draining,
    Hello,
    IngressAddress,
    StatsReport,
    StepFrame,
    ToIngress,
)
from serve_app.executor.errors import InvalidRequestError, ModelNotFoundError, UnavailableError
from serve_app.text.frontend import Frontend
from serve_app.text.generation import Generation
from serve_app.text.tasks import Task, require_task

_PROBE_TIMEOUT_S = 2.0  # for which `/status` waits on a slow replica
_SPARE_TALLIES = 16  # beyond a redeploy's two sets of ingresses, for those that died lately
_NO_COUNTS = (0,) * len(ENGINE_COUNTERS)


class IngressService:
    """The `api.service.Service` of a deployed application."""

    def __init__(
        self,
        config: AppConfig,
        frontends: Sequence[Frontend],
        *,
        name: str,
        diagnose: Callable[[str], Awaitable[ModelStatus]],
        share: Callable[[Tally], Awaitable[None]],
        ask_peers: AskTeamLoads | None = None,
    ) -> None:
        """`diagnose` says why a model has no replica; `share` levels a tally with its peers'."""
        self.frontends = frontends
        self.recorder = Recorder(
            [model.name for model in config.models], [team.name for team in config.teams]
        )
        self.teams = Teams(config, self.recorder, ask_peers)
        callers = [team.weight for team in config.teams] + [1.0] * bool(config.api_key)
        total_weight = sum(callers) if len(callers) > 1 else 0
        self.pools: Mapping[str, Pool] = {
            model.name: Pool(
                model,
                self.recorder,
                math.ceil(model.max_queued / config.ingress_replicas),
                total_weight,
            )
            for model in config.models
        }
        self.fault: str | None = None  # why it can serve no more
        self._name = name
        self._diagnose = diagnose
        self._share = share
        self._tally = Tally(2 * config.ingress_replicas + _SPARE_TALLIES)
        # What replicas have reported since the last scrape. A `Recorder` is too slow for each step.
        self._engine_counts = dict.fromkeys(self.pools, _NO_COUNTS)

    async def start(self, host: str) -> IngressAddress:
        """Returns what a replica needs to connect."""
        self._server, address = await channel.listen(host, partial(_ReplicaPeer, self))
        self.heartbeat = asyncio.create_task(self._beat())
        return address

    def stop(self) -> None:
        self.heartbeat.cancel()
        self._server.close()
        for pool in self.pools.values():
            for link in pool.links:
                link.channel.close()

    def give_up(self, fault: str) -> None:
        """End every request with an error, and refuse all that follow."""
        self.fault = fault
        for pool in self.pools.values():
            pool.fail_all(self._unavailable())

    async def find(
        self, name: str | None, task: Task | None = "generate", *, caller: Caller
    ) -> Target:
        if self.fault:
            raise UnavailableError(self._unavailable())
        if name is not None and not isinstance(name, str):
            raise InvalidRequestError(f"model must be a string, not {type(name).__name__}", "model")
        tasks = {f.name: f.tasks for f in self.frontends if self.may_use(caller, f.name)}
        if name is None:
            first = next(iter(tasks), self.frontends[0].name)
            name = next((model for model in tasks if task in tasks[model]), first)
        frontend, adapter = self._model_named(name), None
        if frontend is None and (frontend := await asyncio.to_thread(self._owner_of_adapter, name)):
            adapter = name
        frontend = frontend or self._model_named(ANY_NAME)
        if frontend is None or not self.may_use(caller, frontend.name, adapter):
            raise ModelNotFoundError(
                f"No model or adapter is named {name[:200]!r}. Models: {', '.join(tasks)}. "
                "A server can be given more names with --model-alias."
            )
        caller.usage.model, caller.usage.adapter = frontend.name, adapter
        if task:
            require_task(task, frontend.name, tasks | {frontend.name: frontend.tasks})
        return Target(
            frontend, await self.pools[frontend.name].capabilities(caller), caller, adapter
        )

    def may_use(self, caller: Caller, model: str, adapter: str | None = None) -> bool:
        return self.teams.may_use(caller, model, adapter)

    async def admit(self, target: Target, generations: Sequence[Generation]) -> PooledAdmission:
        model, caller = target.frontend.name, target.caller
        if not self.may_use(caller, model, target.adapter):  # TGI names its adapter after `find`
            raise ModelNotFoundError(f"No model or adapter is named {target.adapter!r:.200}.")
        caller.usage.model, caller.usage.adapter = model, target.adapter
        try:
            await self.teams.check_limits(caller)
        except RateLimitError:
            self.recorder.ended(model, caller, "overloaded")
            raise
        if self.fault:
            raise UnavailableError(self._unavailable())
        self.teams.stamp(caller, generations)
        admission = self.pools[model].admit(caller, generations)
        self.teams.track(caller, admission)
        return admission

    async def status(self) -> Status:
        if self.fault:
            return Status([ModelStatus(name, "failed", self.fault) for name in self.pools], [])
        models = [
            ModelStatus(name, "ready") if pool.ready else await self._diagnose(name)
            for name, pool in self.pools.items()
        ]
        await self._refresh()
        return Status(models, [_replica_status(link) for link in self._links()])

    async def healthy(self) -> bool:
        if self.fault:
            return False
        return all(pool.ready or not pool.config.replica_range.min for pool in self.pools.values())

    async def metrics(self) -> Snapshot:
        await self._refresh()
        await self._share(self.tally())
        return self._tally.total()

    def tally(self) -> Tally:
        """The application's counts as far as this ingress knows them, with its own latest."""
        for model, counts in self._engine_counts.items():
            self.recorder.engine_worked(model, counts)
            self._engine_counts[model] = _NO_COUNTS
        self._tally.report(self._name, self.recorder.snapshot())
        return self._tally

    def count_work(self, model: str, counts: tuple[int, ...]) -> None:
        self._engine_counts[model] = tuple(map(add, self._engine_counts[model], counts))

    def _unavailable(self) -> str:
        return f"The server is stopping: {self.fault}"

    def _links(self) -> list[Link]:
        return [link for pool in self.pools.values() for link in pool.links]

    def _model_named(self, name: str) -> Frontend | None:
        named = (f for f in self.frontends if name == f.name or name in f.config.model_aliases)
        return next(named, None)

    def _owner_of_adapter(self, name: str) -> Frontend | None:
        for frontend in self.frontends:
            with suppress(ModelNotFoundError):
                frontend.adapters.resolve(name)
                return frontend
        return None

    async def _refresh(self) -> None:
        """A replica that is slow to answer keeps its last report."""
        answers = [answer.wait() for pool in self.pools.values() for answer in pool.probe()]
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*answers), _PROBE_TIMEOUT_S)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(channel.HEARTBEAT_S)
            self.teams.settle()
            for pool in self.pools.values():
                pool.probe()


class _ReplicaPeer:
    """A replica that has dialled in. Its first message says which pool it joins."""

    def __init__(self, service: IngressService, opened: channel.Connection) -> None:
        self._service = service
        self._channel = opened
        self._link: Link | None = None

    def on_message(self, message: ToIngress) -> None:
        if isinstance(message, Hello):
            self._pool = self._service.pools[message.model]
            max_adapters = self._pool.config.max_adapters
            self._link = Link(self._channel, message, max_adapters, self._pool.host_pools)
            self._pool.add(self._link)
        assert self._link is not None
        if isinstance(message, StepFrame):
            self._link.on_step(message)
            self._service.count_work(self._link.hello.model, message.counts)
        elif isinstance(message, StatsReport):
            self._link.on_report(message)
        elif isinstance(message, Draining):
            self._pool.drain(self._link)
        self._pool.dispatch()

    def on_close(self) -> None:
        if self._link is not None:
            self._pool.remove(self._link)


def _replica_status(link: Link) -> ReplicaStatus:
    hello, stats, sizes = link.hello, link.report.stats, link.capabilities
    tiers = [TierStatus("device", hello.replica, sizes.kv_bytes, stats.kv_filled_bytes)]
    if sizes.host_cache_bytes:
        pool = sizes.host_pool or hello.replica
        tiers.append(TierStatus("host", pool, sizes.host_cache_bytes, stats.host_filled_bytes))
    return ReplicaStatus(
        id=hello.replica,
        model=hello.model,
        node=hello.node,
        pid=hello.pid,
        rank_pids=list(stats.rank_pids),
        running=stats.running,
        queued=stats.queued + link.report.backlog.requests,
        served=link.report.served,
        kv_blocks_used=stats.kv_blocks_used,
        kv_blocks_total=stats.kv_blocks_total,
        kv_cache=tiers,
        weights_version=link.weights_version,
    )
