"""What the server sends: JSON, server-sent events, errors in OpenAI's form, and metrics."""

import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from jinja2 import TemplateError
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moonvit3d.errors import NotFiniteError

logger = logging.getLogger(__name__)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class ApiError(Exception):
    """A failure with its HTTP status. A plain ValueError gives 400. `relayed` is an engine's own error response."""

    def __init__(self, status: int, message: str, relayed: Response | None = None) -> None:
        super().__init__(message)
        self.status, self._relayed = status, relayed

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """What to tell the client. A bug is logged, and the client does not see its message."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ApiError):
            return error
        if isinstance(error, NotFiniteError | MemoryError):
            return cls(500, str(error) or "The server ran out of memory.")
        if isinstance(error, OverflowError):
            return cls(400, "A number in the request is too large.")
        if isinstance(error, ValueError | TemplateError):
            return cls(400, str(error))
        logger.error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": None}}

    def response(self) -> Response:
        return self._relayed or json_response(self.body(), self.status, _ERROR_HEADERS.get(self.status))


class Streamed(Response):
    """A response that a coroutine sends. Unlike a generator, a coroutine is cleaned up as soon as its client leaves."""

    def __init__(self, write: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._write(send)


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a text that is not valid Unicode."""
    return Response(json.dumps(value, separators=(",", ":")), status, headers, "application/json")


def event(value: Any) -> bytes:
    return f"data: {json.dumps(value)}\n\n".encode()


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "moonvit3d", "registry": self.registry}
        self.requests = Counter("requests", "Requests that ended. 499: the client left.", ["route", "status"], **ours)
        self.seconds = Histogram("request_seconds", "Time of successful requests.", ["route"], buckets=_SECONDS, **ours)
        self.active = Gauge("active_requests", "Requests running or waiting.", **ours)
        self.groups = Counter("groups", "Groups encoded.", **ours)
        self.batches = Counter("batches", "Batches that the tower ran.", **ours)
        self.cache_hits = Counter("cache_hits", "Chat media found in the cache.", **ours)
        self.cache_bytes = Gauge("cache_bytes", "The size of that cache.", **ours)
