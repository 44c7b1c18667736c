"""The ASGI application: every protocol's routes behind one chain of middleware."""

from collections.abc import Sequence
from itertools import chain

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from serve_app.api.admin import AdminRoutes
from serve_app.api.anthropic.routes import AnthropicRoutes
from serve_app.api.cohere.routes import CohereRoutes
from serve_app.api.gateway import Gateway
from serve_app.api.keys import Authenticate, Keyring
from serve_app.api.middleware import CancelOnDisconnect, Envelope, Observer
from serve_app.api.openai.batches import BatchRoutes
from serve_app.api.openai.embeddings import EmbeddingRoutes
from serve_app.api.openai.responses.routes import ResponsesRoutes
from serve_app.api.openai.responses.store import ResponseStore
from serve_app.api.openai.routes import OpenAIRoutes
from serve_app.api.operations import OperationsRoutes
from serve_app.api.playground.routes import PlaygroundRoutes, SendBrowsersToPlayground
from serve_app.api.reference.routes import ReferenceRoutes
from serve_app.api.refusals import counting_refusals
from serve_app.api.router import BareApplication, BareRoute
from serve_app.api.service import Service
from serve_app.api.tei.routes import TeiRoutes
from serve_app.api.tgi.routes import TgiRoutes
from serve_app.api.vllm.routes import VllmRoutes
from serve_app.api.workers import Workers
from serve_app.batches.store import BatchStore
from serve_app.config import AppConfig


def create_app(
    service: Service,
    config: AppConfig,
    *,
    front_echoes_request_id: bool = False,
    observer: Observer | None = None,
    responses: ResponseStore | None = None,
    batches: BatchStore | None = None,
    admin: AdminRoutes | None = None,
) -> Starlette:
    """The route prefix is the scope's `root_path`.

    Ray Serve's fronts copy `x-request-id` from a request to its response; if one of them stands
    before this application, `front_echoes_request_id` keeps the header from being sent twice.
    """
    gateway = Gateway(service, Workers())
    vllm = VllmRoutes(gateway)
    playground = PlaygroundRoutes(gateway)
    groups = {
        "OpenAI": [
            *OpenAIRoutes(gateway).endpoints(),
            *ResponsesRoutes(gateway, responses or ResponseStore()).endpoints(),
            *EmbeddingRoutes(gateway).endpoints(),
            *(BatchRoutes(batches).endpoints() if batches else ()),
        ],
        "Anthropic": AnthropicRoutes(gateway).endpoints(),
        "Cohere": CohereRoutes(gateway).endpoints(),
        "TEI": TeiRoutes(gateway).endpoints(),
        "vLLM": vllm.endpoints(),
        "TGI": [vllm.beside(endpoint) for endpoint in TgiRoutes(gateway).endpoints()],
        "Operations": [
            *OperationsRoutes(service).endpoints(),
            *playground.endpoints(),
            *(admin.endpoints() if admin else ()),
        ],
    }
    unlisted = ReferenceRoutes(groups, config).endpoints() + playground.private_endpoints()
    endpoints = list(chain(*groups.values(), unlisted))
    routes = [
        BareRoute(path, counting_refusals(endpoint, service), methods=[endpoint.method])
        for endpoint in endpoints
        for path in endpoint.paths
    ]
    streamed = {(each.method, each.path) for each in endpoints if each.streams_body}
    middleware = [
        *([_cors(config.cors_origins)] if config.cors_origins else []),
        Middleware(Envelope, front_echoes_request_id, observer),
        Middleware(SendBrowsersToPlayground),
        Middleware(Authenticate, Keyring(config)),
        Middleware(CancelOnDisconnect, streamed),
    ]
    return BareApplication(routes, middleware)


def _cors(origins: Sequence[str]) -> Middleware:
    """It stands outermost, since a preflight has no key and a page must be able to read errors."""
    return Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),  # the clients' libraries send many of their own
        expose_headers=("x-request-id", "retry-after", "x-weights-version"),
    )
