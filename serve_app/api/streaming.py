"""A call's answer as server-sent events, which each protocol words through a `StreamWriter`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.api.error_responses import error_body, retire_error
from serve_app.api.gateway import Call, Gateway
from serve_app.api.responses import event
from serve_app.api.service import Admission, Chunks

KEEP_ALIVE_S = 15.0  # well under the 60 s after which common proxies close a silent connection


class StreamWriter(ABC):
    """Turns one call's chunks into a protocol's events."""

    def begin(self) -> bytes:
        """What is sent as soon as the call is admitted."""
        return b""

    @abstractmethod
    def write(self, chunks: Chunks) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    def keep_alive(self) -> bytes:
        """What is sent when there has been nothing else for a while."""
        return b":\n\n"

    def fail(self, error: Exception, path: str) -> bytes:
        """What is sent in place of `end`."""
        return event(error_body(error, path))


class EventStream(Response):
    """A response of server-sent events (SSE).

    It sends its headers only once the call is admitted, so that a refusal still has a status.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        gateway: Gateway,
        call: Call,
        writer: StreamWriter,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._gateway = gateway
        self._call = call
        self._writer = writer
        self._was_silent = True
        self.init_headers(
            {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **(headers or {})}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        with closing(await self._gateway.service.admit(call.target, call.generations)) as admission:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            keep_alive = asyncio.create_task(self._keep_alive(send))
            try:
                await self._relay(admission, send)
                last = self._writer.end()
            except Exception as error:
                retire_error(error, scope["state"]["request_id"])
                last = self._writer.fail(error, scope["state"]["path"])
            finally:
                keep_alive.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _relay(self, admission: Admission, send: Send) -> None:
        """The server's hottest loop: one write for all of the chunks that were waiting."""
        write, echo_size = self._writer.write, self._call.echo_size
        if body := self._writer.begin():
            await send({"type": "http.response.body", "body": body, "more_body": True})
        async for chunks in admission:
            if echo_size:  # a chunk may then bring a whole prompt's log-probabilities with it
                body = await self._gateway.workers.run(echo_size, partial(write, chunks))
            else:
                body = write(chunks)
            if body:
                self._was_silent = False
                await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        """Proxies and clients close a silent stream, as one is in a queue or a failover."""
        while True:
            self._was_silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._was_silent:
                body = self._writer.keep_alive()
                await send({"type": "http.response.body", "body": body, "more_body": True})
