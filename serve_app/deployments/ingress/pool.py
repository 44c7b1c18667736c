"""One model's replicas as an ingress sees them, and the dispatch of requests to them."""

import asyncio
import logging
from collections.abc import Iterable, Sequence

from serve_app.api.callers import Caller
from serve_app.api.metrics import Recorder
from serve_app.config import ModelConfig
from serve_app.deployments.ingress import blame, routing
from serve_app.deployments.ingress.admission import PooledAdmission, Ticket
from serve_app.deployments.ingress.affinity import HostPoolViews, footprint_of
from serve_app.deployments.ingress.capabilities import CommonCapabilities
from serve_app.deployments.ingress.link import Link
from serve_app.deployments.ingress.wait_queue import TeamQueue, WaitQueue
from serve_app.deployments.wire.messages import CacheFootprint, Demand
from serve_app.executor.capabilities import Capabilities
from serve_app.executor.errors import NoReplicaError, OverloadedError, UnavailableError
from serve_app.executor.request import Request
from serve_app.text.generation import Generation

logger = logging.getLogger(__name__)

_LOOK_AHEAD = 64  # long prompts that a short one may pass; each costs time at every step
_MAX_PASSES = 256  # after which a long prompt is passed no more, so that it cannot starve


class Pool:
    """Moves tickets from the queue to replicas, and back when a replica is lost."""

    def __init__(
        self, config: ModelConfig, recorder: Recorder, max_queued: int, total_weight: float = 0
    ) -> None:
        """`total_weight` is that of all the teams that may use the model, if there are several."""
        self.config = config
        self.links: list[Link] = []
        self.host_pools = HostPoolViews()
        self.needs_replica = asyncio.Event()  # set while requests wait and no replica is ready
        self._recorder = recorder
        self._max_queued = max_queued
        self._total_weight = total_weight
        self._queue = WaitQueue()
        self._draining: list[Link] = []  # of `links`, so that `dispatch` need not walk them all
        self._capabilities = CommonCapabilities()

    @property
    def ready(self) -> list[Link]:
        return [link for link in self.links if link.draining_since is None]

    @property
    def backlog(self) -> Demand:
        """What waits in this ingress."""
        return self._queue.demand

    async def capabilities(self, caller: Caller) -> Capabilities:
        """What the model can do. Its very first requests wait here for a replica to say."""
        if self._capabilities.known is not None:
            return self._capabilities.known
        self._check_queue(caller, len(self._capabilities.waiters) - self.config.max_batch_size)
        first_replica = self._capabilities.wait()
        self.dispatch()
        try:
            return await first_replica
        finally:
            self.dispatch()

    def admit(self, caller: Caller, generations: Sequence[Generation]) -> PooledAdmission:
        """Accept a call whole, or raise `OverloadedError`. Background calls always may wait."""
        if not caller.background:
            self._check_room(caller, generations[0].request, len(generations))
        meters = [self._recorder.admitted(self.config.name, caller) for _ in generations]
        admission = PooledAdmission(self, caller, generations, meters)
        caller.usage.generations = generations
        caller.usage.note("admitted")
        self._queue.add(list(admission.unfinished.values()))
        self.dispatch()
        return admission

    def enqueue(self, admission: PooledAdmission) -> None:
        self._resume(list(admission.unfinished.values()))

    def withdraw(self, admission: PooledAdmission) -> None:
        self._queue.drop(admission)
        for link in self.links:
            for ticket in filter(link.holds, admission.unfinished.values()):
                link.cancel(ticket)
        asyncio.get_running_loop().call_soon(self.dispatch)  # it may be `dispatch` that called

    def count_waiting(self, admission: PooledAdmission) -> int:
        return self._queue.count(admission)

    def add(self, link: Link) -> None:
        self.links.append(link)
        self._capabilities.update([each.capabilities for each in self.ready])

    def drain(self, link: Link) -> None:
        """Its replica is stopping: hang up on it once no ticket needs it."""
        link.on_draining()
        self._draining = [each for each in self.links if each.draining_since is not None]

    def remove(self, link: Link) -> None:
        """Fail over: resume a lost replica's tickets on the others, or on its replacement."""
        self.links.remove(link)
        self._draining = [each for each in self._draining if each is not link]
        self._capabilities.update([each.capabilities for each in self.ready])
        link.on_close()
        if tickets := link.tickets:
            replica = link.hello.replica
            logger.warning("Replica %s has gone, with %d requests", replica, len(tickets))
        for ticket in tickets:
            if link.died_running(ticket) and link.trial.convicts(ticket):
                cause = f"{ticket.losses} replicas died while running it"
                ticket.admission.fail(UnavailableError(f"The request was given up: {cause}"))
            else:
                self._recorder.failed_over(self.config.name, ticket.admission.caller)
        self._resume(tickets)

    def fail_waiting(self, reason: str) -> None:
        self._capabilities.fail_waiters(NoReplicaError(reason))
        for ticket in list(self._queue.heads()):
            ticket.admission.fail(NoReplicaError(reason))

    def fail_all(self, reason: str) -> None:
        self.fail_waiting(reason)
        for ticket in [ticket for link in self.links for ticket in link.tickets]:
            ticket.admission.fail(UnavailableError(reason))

    def probe(self) -> list[asyncio.Event]:
        """Have every replica report, and tell each of its share of the queue."""
        links = self.ready or self.links
        shares = {link: self.backlog.share(index, len(links)) for index, link in enumerate(links)}
        return [link.probe(shares.get(link, Demand())) for link in self.links]

    def dispatch(self) -> None:
        """Send waiting tickets to replicas with room. Called whenever either may have changed."""
        while self._queue and self._place_next():
            pass
        for link in self._draining:
            if not self._is_needed(link):
                link.channel.close()
        if (self._queue or self._capabilities.waiters) and not self.ready:
            self.needs_replica.set()
        else:
            self.needs_replica.clear()

    def _is_needed(self, draining: Link) -> bool:
        """Whether it runs a ticket of ours, or is the last hope of one that waits for room."""
        if draining.is_busy:
            return True
        return not self.ready and any(map(draining.accepts, self._queue.heads()))

    def _place_next(self) -> bool:
        """Send one ticket, of the team that has the least on the replicas for its weight."""
        queues = self._queue.next_in_turn()
        if len(queues) > 1:
            queues.sort(key=self._weighted_load)
        return any(self._place_one_of(queue) for queue in queues)

    def _weighted_load(self, queue: TeamQueue) -> float:
        share = queue.share
        return sum(link.holdings.of_team[share.lane] for link in self.links) / share.weight

    def _place_one_of(self, queue: TeamQueue) -> bool:
        """A ticket that cannot go is passed by, unless those behind it could not go either."""
        heads: Iterable[Ticket] = queue.heads()
        if self.links and not self.ready:  # draining replicas take only the older calls
            heads = [min(heads, key=lambda head: head.admission.admitted_at)]
        passed: list[Ticket] = []
        for ticket in heads:
            if self._place(ticket):
                for each in passed:
                    each.passes += 1
                return True
            if blame.is_suspect(ticket) or self._has_much(ticket):  # which says nothing of others
                continue
            passed.append(ticket)
            if len(passed) == _LOOK_AHEAD or not self._may_pass(ticket):
                return False
        return False

    def _has_much(self, ticket: Ticket) -> bool:
        """Whether its call holds so much of a replica that smaller calls may go where it cannot."""
        call, holdings = ticket.request.share.call, (link.holdings for link in self.links)
        return any(each.of_call[call] >= each.modest_width for each in holdings)

    def _may_pass(self, ticket: Ticket) -> bool:
        """Whether it may lack only room in the KV cache, which a shorter prompt could find."""
        if ticket.request.share.background or ticket.passes >= _MAX_PASSES:
            return False
        return any(link.free_sequences > 0 for link in self.links)

    def _place(self, ticket: Ticket) -> bool:
        """Send a ticket, or fail it if no replica ever could run it. False if it must wait."""
        links = [link for link in self.links if link.accepts(ticket)]
        if not links and self.ready:
            message = f"The replica was lost, and the others {self._why_unfit(ticket)}"
            ticket.admission.fail(UnavailableError(message))
            return True
        links = [link for link in links if link.draining_since is None] or links
        links = [link for link in links if not link.channel.is_silent] or links
        if blame.is_suspect(ticket):
            links = [link for link in links if link.trial.suspect is None]
        footprint = self._footprint(ticket)
        link = routing.choose(links, ticket.request, footprint, self._team_part(ticket.request))
        if link is None:
            return False
        self._queue.take(ticket)
        link.submit(ticket, footprint)
        ticket.admission.caller.usage.note("dispatched")
        return True

    def _why_unfit(self, ticket: Ticket) -> str:
        alike = [link for link in self.ready if link.has_weights_of(ticket)]
        if not alike:
            return "have different weights"
        is_too_big = any(link.has_features_for(ticket) for link in alike)
        return "are too small for it" if is_too_big else "lack a feature that it needs"

    def _team_part(self, request: Request) -> float:
        return request.share.weight / self._total_weight if self._total_weight else 0

    def _footprint(self, ticket: Ticket) -> CacheFootprint:
        """Hashing a prompt is worth its time only if there may be a choice of replicas."""
        if ticket.footprint is None:
            has_choice = self.config.replica_range.max > 1 or len(self.links) > 1
            ticket.footprint = footprint_of(ticket.request) if has_choice else CacheFootprint()
        return ticket.footprint

    def _resume(self, tickets: list[Ticket]) -> None:
        """Tickets that have begun go to the front, since someone is watching them."""
        for ticket in tickets:
            if ticket.admission.unfinished:
                try:
                    ticket.resume()
                except UnavailableError as error:
                    ticket.admission.fail(error)
        self._queue.add([each for each in tickets if each.admission.unfinished], in_front=True)
        self.dispatch()

    def _check_room(self, caller: Caller, request: Request, size: int) -> None:
        """A call of `size` requests is refused if it would have to wait, and too many do."""
        ready, batch = self.ready, self.config.max_batch_size
        waiting = self._queue.length_for(request.share, size)
        if not ready:  # a batch of them will run as soon as there is a replica
            self._check_queue(caller, waiting - batch)
        elif waiting or not any(
            link.has_room and request.width <= link.free_sequences for link in ready
        ):
            for link in ready:  # what waits in the engines' own queues
                excess = link.sequences_beside(request) - link.capabilities.max_batch_size
                ours = min(link.own.requests, link.holdings.unstarted_of_team[request.share.lane])
                waiting += min(max(excess, 0), ours)
            self._check_queue(caller, waiting)

    def _check_queue(self, caller: Caller, waiting: int) -> None:
        if waiting >= self._max_queued:
            self._recorder.ended(self.config.name, caller, "overloaded")
            raise OverloadedError(
                f"The queue of {self.config.name} is full (max_queued is "
                f"{self.config.max_queued}); try again shortly"
            )
