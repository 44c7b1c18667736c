"""An error as a response: its status, and the words of the protocol whose path was asked."""

import logging
import re
import traceback

from msgspec import Struct
from starlette.responses import Response

from serve_app.api.anthropic.errors import ANTHROPIC_ERRORS
from serve_app.api.errors import (
    BodyTooLargeError,
    NoRouteError,
    NotStoredError,
    RateLimitError,
    RequestTimeoutError,
    UnauthorizedError,
    WrongMethodError,
)
from serve_app.api.fault import ErrorStyle, HttpFault
from serve_app.api.openai.errors import OPENAI_ERRORS
from serve_app.api.responses import JsonResponse
from serve_app.api.tgi.errors import TGI_ERRORS
from serve_app.batches.store import NoSuchObjectError
from serve_app.executor.errors import (
    BeamlineError,
    ContextOverflowError,
    InvalidRequestError,
    ModelNotFoundError,
    NoReplicaError,
    OverloadedError,
    UnavailableError,
)

logger = logging.getLogger(__name__)


# The status and the code of each kind. A subclass comes before its base.
_KINDS: dict[type[Exception], tuple[int, str | None]] = {
    ContextOverflowError: (400, "context_length_exceeded"),
    NotStoredError: (400, "previous_response_not_found"),
    InvalidRequestError: (400, None),
    UnauthorizedError: (401, "invalid_api_key"),
    ModelNotFoundError: (404, "model_not_found"),
    NoSuchObjectError: (404, "not_found"),
    NoRouteError: (404, "unknown_url"),
    WrongMethodError: (405, "method_not_allowed"),
    RequestTimeoutError: (408, "request_timeout"),
    BodyTooLargeError: (413, "request_too_large"),
    RateLimitError: (429, "rate_limit_exceeded"),
    OverloadedError: (429, "overloaded"),
    UnavailableError: (503, "unavailable"),
    Exception: (500, None),
}
# Each protocol's paths, within the application and maybe under a model's prefix.
_STYLES = {
    re.compile(r"(/models/.+)?/v1/messages(/.*)?", re.DOTALL): ANTHROPIC_ERRORS,
    re.compile(
        r"/(v1|v2|admin)/.*|/models/.+/v1/(.*completions|responses.*)|(/models/.+)?/detokenize",
        re.DOTALL,
    ): OPENAI_ERRORS,
}
_NO_REPLICA_RETRY_S = 5  # about as long as a replica takes to start
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def fault_of(error: Exception) -> HttpFault:
    status, code = next(kind for type_, kind in _KINDS.items() if isinstance(error, type_))
    is_public = isinstance(error, BeamlineError)
    message = str(error) if is_public else "The server failed; its log has this request's id."
    return HttpFault(status, code, message, error)


def error_style(path: str) -> ErrorStyle:
    """`path` is without the route prefix."""
    return next((style for paths, style in _STYLES.items() if paths.fullmatch(path)), TGI_ERRORS)


def error_body(error: Exception, path: str) -> Struct:
    """The error as the protocol of `path` spells it."""
    return error_style(path).spell(fault_of(error))[1]


def error_response(error: Exception, path: str) -> Response:
    status, body = error_style(path).spell(fault_of(error))
    headers = _HEADERS.get(status)
    if isinstance(error, RateLimitError):
        headers = {"Retry-After": str(error.retry_after_s)}
    elif isinstance(error, NoReplicaError):
        headers = {"Retry-After": str(_NO_REPLICA_RETRY_S)}
    return JsonResponse(body, status, headers)


def retire_error(error: Exception, request_id: str) -> None:
    """Be done with the traceback of an error that ends a request.

    An unexpected error's is logged, without the message, which could quote a prompt. Then it is
    dropped: its frames hold the request's body, and also the error, through a task or a future.
    Such a cycle would keep the body until the garbage collector next runs, which is seldom.
    """
    if not isinstance(error, BeamlineError):
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s failed with %s:\n%s", request_id, type(error).__name__, frames)
    link: BaseException | None = error
    while link is not None:
        link.__traceback__, link = None, link.__context__
