"""What every request passes through: its id, its log line and trace, and the client's leaving."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.callers import CallUsage
from serve_app.api.error_responses import error_response, retire_error
from serve_app.api.file_uploads import FileUploads
from serve_app.api.uploads import Uploads
from serve_app.text.generation import weights_versions

logger = logging.getLogger(__name__)

_POLLED_PATHS = frozenset({"/health", "/live", "/metrics", "/status"})
_HARMLESS_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_CLIENT_LEFT = 499  # nginx's status for it

# Told of each request that has ended: its scope, its status, and when it began, in nanoseconds.
Observer = Callable[[Scope, int, int], None]


class Envelope:
    """Names a request, logs it, and answers any error in the shape of the path's protocol.

    Handlers find `request_id` and `path`, which has no route prefix, in `request.state`.
    """

    def __init__(
        self, app: ASGIApp, front_echoes_request_id: bool, observer: Observer | None
    ) -> None:
        self._app = app
        self._front_echoes_request_id = front_echoes_request_id
        self._observer = observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_at, started_ns = time.monotonic(), time.time_ns()
        offered_id = Headers(scope=scope).get("x-request-id", "")
        request_id = offered_id if _HARMLESS_ID.fullmatch(offered_id) else uuid.uuid4().hex
        prefix = scope.get("root_path", "")
        path = scope["path"].removeprefix(prefix).rstrip("/") or "/"
        state = {
            **scope.get("state", {}),
            "request_id": request_id,
            "path": path,
            "usage": CallUsage(),
        }
        scope = {**scope, "path": prefix + path, "state": state}
        status = _CLIENT_LEFT

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if versions := weights_versions(state["usage"].generations):
                    version_header = (b"x-weights-version", versions.encode())
                    message["headers"] = [*message["headers"], version_header]
                if not (self._front_echoes_request_id and request_id == offered_id):
                    id_header = (b"x-request-id", request_id.encode())
                    message["headers"] = [*message["headers"], id_header]
            return send(message)  # awaiting it here would cost each write a coroutine

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            retire_error(error, request_id)
            if status == _CLIENT_LEFT:
                await error_response(error, path)(scope, receive, send_with_id)
        finally:
            _log(scope, status, time.monotonic() - started_at)
            if self._observer:
                self._observer(scope, status, started_ns)


def _log(scope: Scope, status: int, took_s: float) -> None:
    state = scope["state"]
    usage, caller = state["usage"], state.get("caller")
    line = "%s %s %.200a %d %.0f ms"
    values = [state["request_id"], scope["method"], state["path"], status, 1000 * took_s]
    if caller and caller.team is not None:
        line += " team=%r"
        values.append(caller.team)
    if usage.generations:
        line += " model=%r prompt_tokens=%d cached_tokens=%d generated_tokens=%d"
        values.append(usage.adapter or usage.model)
        values += usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens
    if versions := weights_versions(usage.generations):
        line += " weights=%s"  # a stream's headers go out before this is known
        values.append(versions)
    # A batch would fill the log with its rows, which its output file already accounts for.
    is_routine = state["path"] in _POLLED_PATHS or (caller and caller.background)
    logger.log(logging.DEBUG if is_routine else logging.INFO, line, *values)


class CancelOnDisconnect:
    """Reads the body into `request.state.body`, then runs the handler while the client stays.

    Starlette watches for a disconnect only during a stream, and on a busy loop it can miss it.
    The handlers of `streamed`, which are pairs of a method and a path, read their own bodies.
    """

    def __init__(self, app: ASGIApp, streamed: Collection[tuple[str, str]]) -> None:
        self._app = app
        self._streamed = streamed
        self._uploads = Uploads()
        self._files = FileUploads()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (scope["method"], scope["state"]["path"]) in self._streamed:
            with self._files.bounded(receive) as receive_within_bounds:
                return await self._app(scope, receive_within_bounds, send)
        body = await self._uploads.read(scope, receive)
        if body is None:
            return None
        scope["state"]["body"] = body
        handler = asyncio.ensure_future(self._app(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # nothing else can follow the body
        try:
            await asyncio.wait((handler, disconnect), return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handler.cancel()
        if not handler.done():
            await asyncio.wait([handler])  # so that its end is counted before it is logged
        return None if handler.cancelled() else handler.result()
