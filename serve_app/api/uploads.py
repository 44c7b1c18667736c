"""Reading requests' bodies, within bounds on each one's size and time, and on all together."""

import asyncio
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from serve_app.api.body import MAX_BODY_BYTES
from serve_app.api.errors import BodyTooLargeError, RequestTimeoutError
from serve_app.executor.errors import BeamlineError, OverloadedError

MAX_BODY_S = 120  # the largest body arrives in this time at about a megabit a second
MAX_UNFINISHED_BYTES = 256 * 2**20  # sixteen of the largest at once


@dataclass(eq=False)
class _Upload:
    body: bytearray = field(default_factory=bytearray)
    refusal: asyncio.Future[BeamlineError] = field(default_factory=asyncio.Future)

    def refuse(self, error: BeamlineError) -> None:
        if not self.refusal.done():
            self.refusal.set_result(error)


class Uploads:
    """The bodies that an ingress has begun to receive."""

    def __init__(self) -> None:
        self._unfinished: set[_Upload] = set()
        self._num_bytes = 0

    async def read(self, scope: Scope, receive: Receive) -> bytes | None:
        """The whole body, or None if the client left first."""
        _check_size(int(Headers(scope=scope).get("content-length", 0)))
        upload = _Upload()
        self._unfinished.add(upload)
        reading = asyncio.ensure_future(self._fill(upload, receive))
        try:
            await asyncio.wait(
                (reading, upload.refusal), timeout=MAX_BODY_S, return_when=asyncio.FIRST_COMPLETED
            )
            if upload.refusal.done():
                raise upload.refusal.result()
            if not reading.done():
                raise RequestTimeoutError(f"The body must arrive within {MAX_BODY_S} s.")
            return bytes(upload.body) if reading.result() else None
        finally:
            reading.cancel()
            self._forget(upload)

    async def _fill(self, upload: _Upload, receive: Receive) -> bool:
        """Returns whether the body is whole."""
        while (message := await receive())["type"] == "http.request" and upload in self._unfinished:
            piece = message.get("body", b"")
            _check_size(len(upload.body) + len(piece))
            upload.body += piece
            self._num_bytes += len(piece)
            if not message.get("more_body"):
                return True
            self._make_room()
        return False

    def _make_room(self) -> None:
        """The largest go first, so that a client that hoards cannot lock out the others."""
        while self._num_bytes > MAX_UNFINISHED_BYTES:
            largest = max(self._unfinished, key=lambda upload: len(upload.body))
            self._forget(largest)
            largest.refuse(
                OverloadedError(
                    f"Unfinished bodies may hold {MAX_UNFINISHED_BYTES} bytes together, "
                    "and this was the largest; try again shortly"
                )
            )

    def _forget(self, upload: _Upload) -> None:
        if upload in self._unfinished:
            self._unfinished.remove(upload)
            self._num_bytes -= len(upload.body)
            upload.body = bytearray()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLargeError(
            f"The body may be at most {MAX_BODY_BYTES} bytes, but has at least {size}."
        )
