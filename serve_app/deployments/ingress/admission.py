"""An admitted call: a ticket for each of its prompts, and the chunks that wait for its reader."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from serve_app.api.callers import Caller, Outcome
from serve_app.api.metrics import RequestMeter
from serve_app.api.service import Chunks
from serve_app.deployments.wire.messages import CacheFootprint
from serve_app.executor.errors import InvalidRequestError, UnavailableError
from serve_app.executor.events import Event, Prefilled
from serve_app.text.generation import Generation

# For each running generation. Past this the reader has stalled, and its generations are taken
# off their engines until it is back.
MAX_UNREAD_CHUNKS = 1024


class Dispatcher(Protocol):
    """What an admission needs of its model's pool."""

    def withdraw(self, admission: "PooledAdmission") -> None:
        """Stop whatever of it runs or waits."""

    def enqueue(self, admission: "PooledAdmission") -> None:
        """Run its unfinished tickets as room frees."""

    def count_waiting(self, admission: "PooledAdmission") -> int:
        """How many of its tickets are in the queue."""


class Ticket:
    """One generation on its way through the replicas.

    It does not know where it is: either the `WaitQueue` or one `Link` holds it.
    """

    def __init__(
        self,
        admission: "PooledAdmission",
        position: int,
        generation: Generation,
        meter: RequestMeter,
    ) -> None:
        self.admission = admission
        self.position = position
        self.generation = generation
        self.meter = meter
        self.request = generation.request  # what is left to run, as of when it last waited
        self.footprint: CacheFootprint | None = None  # worked out when it is first routed
        self.weights_version: str | None = None  # of the weights that began the answer
        self.losses = 0  # replicas that died while running it
        self.passes = 0  # times that a later ticket of its team was sent while it waited

    @property
    def has_begun(self) -> bool:
        """Whether a replica has finished its prefill."""
        return self.weights_version is not None

    def begin_on(self, weights_version: str) -> None:
        """From its prefill on, an answer can be continued only by the same weights.

        The router sees to that, unless an update reaches the replica just ahead of the ticket.
        """
        if self.weights_version not in (None, weights_version):
            raise UnavailableError(
                "The request was interrupted, and the weights have since changed"
            )
        self.weights_version = weights_version

    def resume(self) -> None:
        """Make `request` continue from the tokens received, or raise `UnavailableError`."""
        self.request = self.generation.remaining()


class PooledAdmission:
    """The `api.service.Admission` of a call that a `Pool` runs."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        caller: Caller,
        generations: Sequence[Generation],
        meters: Sequence[RequestMeter],
    ) -> None:
        self._dispatcher = dispatcher
        self.caller = caller
        self.share = generations[0].request.share
        self.admitted_at = time.monotonic()
        pairs = enumerate(zip(generations, meters, strict=True))
        self.unfinished = {position: Ticket(self, position, *pair) for position, pair in pairs}
        self._unread: Chunks = []
        self._error: Exception | None = None
        self._paused = False
        # What the reader waits on. An `asyncio.Event` would add a tenth to the cost of a token.
        self._news: asyncio.Future[None] | None = None

    async def __aiter__(self) -> AsyncIterator[Chunks]:
        new_future = asyncio.get_running_loop().create_future
        while True:
            if self._unread:
                chunks, self._unread = self._unread, []
                yield chunks
            elif self._error:
                raise self._error
            elif not self.unfinished:
                return
            elif self._paused:
                self._paused = False
                self._dispatcher.enqueue(self)
            else:
                self._news = new_future()
                await self._news

    def close(self) -> None:
        self._end("cancelled")
        self._error = None  # once raised, its traceback leads back here: a cycle with the prompts

    def fail(self, error: Exception) -> None:
        if self.unfinished:
            self._error = error
            self._end(_outcome(error))

    def feed(self, ticket: Ticket, event: Event) -> None:
        """Turn an engine's event into chunks for the reader."""
        generation = ticket.generation
        try:
            if type(event) is Prefilled:
                if not ticket.has_begun:  # a prefill that a failover repeats is not charged
                    ticket.meter.prefilled(generation.prompt_tokens, event.cached_tokens)
                ticket.begin_on(event.weights_version)
            chunks = generation.feed(event)
        except Exception as error:  # it fails this call, and not the connection that brought it
            self.fail(error)
            return
        for chunk in chunks:
            self._unread.append((ticket.position, chunk))
            ticket.meter.saw_tokens(len(chunk.token_ids))
            self._wake_reader()
        if generation.done:
            del self.unfinished[ticket.position]
            if generation.error:
                ticket.meter.ended(_outcome(generation.error))
            else:
                sizes = generation.prompt_tokens, generation.completion_tokens
                ticket.meter.succeeded(*sizes, len(generation.candidates))
            self._wake_reader()
        elif len(self._unread) > MAX_UNREAD_CHUNKS and self._should_pause(generation):
            self._paused = True
            self._dispatcher.withdraw(self)

    def _wake_reader(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def _should_pause(self, generation: Generation) -> bool:
        """Whether the reader has stalled, and the generation can be resumed where it stops.

        Beams would have to start again, and some engines cannot resume a grammar.
        """
        running = len(self.unfinished) - self._dispatcher.count_waiting(self)
        if len(self._unread) <= MAX_UNREAD_CHUNKS * running:
            return False
        request, features = generation.request, generation.capabilities.features
        return not request.beams and (not request.grammar or "resume_grammar" in features)

    def _end(self, outcome: Outcome) -> None:
        if self.unfinished:
            self._dispatcher.withdraw(self)
            for ticket in self.unfinished.values():
                ticket.meter.ended(outcome)
            self.unfinished.clear()
            self._wake_reader()


def _outcome(error: Exception) -> Outcome:
    return "invalid" if isinstance(error, InvalidRequestError) else "error"
