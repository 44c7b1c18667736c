"""Starlette's routing, without the layers through which it would pass every write of a stream.

Each of those layers is there to answer an exception, which `Envelope` does for all of them.
"""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from serve_app.api.error_responses import error_response
from serve_app.api.errors import NoRouteError, WrongMethodError


class BareApplication(Starlette):
    """An application with only its own middleware, and so with no handlers of exceptions.

    It is not just a `Router`, since Ray Serve reads an application's routes to label its metrics.
    """

    def __init__(self, routes: Sequence[Route], middleware: Sequence[Middleware]) -> None:
        super().__init__(routes=routes, middleware=middleware)
        self.router.redirect_slashes = False  # `Envelope` has dropped them
        self.router.default = _refuse_path

    def build_middleware_stack(self) -> ASGIApp:
        app: ASGIApp = self.router
        for middleware, args, kwargs in reversed(self.user_middleware):
            app = middleware(app, *args, **kwargs)
        return app


class BareRoute(Route):
    """A route whose handler's response writes straight to the middleware."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self.methods
        if scope["method"] in self.methods:
            response = await self.endpoint(Request(scope, receive))
        else:
            path = scope["state"]["path"]
            refusal = WrongMethodError(f"{path!r:.200} does not take {scope['method']}.")
            response = error_response(refusal, path)
            response.headers["Allow"] = ", ".join(sorted(self.methods))
        await response(scope, receive, send)


async def _refuse_path(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":  # Serve's proxy passes them on
        return await WebSocketClose()(scope, receive, send)
    raise NoRouteError(f"There is no route {scope['state']['path']!r:.200}: see /docs.")
