"""Authorization, limits on bodies and on the queue, and cancellation if the client leaves."""

import asyncio
import hashlib
import hmac
import os
import re
import sys
import time
from typing import Any

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from moonvit3d.serve.responses import ApiError, Metrics, event
from moonvit3d.serve.settings import MEGABYTE, ServerSettings

WORK_ROUTES = ("/v1/embeddings", "/v1/chat/completions")
HEADER_SECONDS = 10.0
STALL_SECONDS = 60.0  # a client that neither sends nor reads for this long loses its place in the queue
MIN_UPLOAD_RATE = 50_000  # bytes a second, on average, that a body must keep up after those first seconds
_OPEN_ROUTES = ("/health", "/docs", "/openapi.json")  # probes and browsers send no key; nothing here is secret
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_CLIENT_LEFT = 499


class Gate:
    """ASGI middleware. It also turns every failure into OpenAI's error form."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app, self._api_key, self._metrics = app, settings.api_key, metrics
        self._max_bytes, self._max_requests = settings.limit_body_mb * MEGABYTE, settings.limit_requests
        self._active = self._arriving_bytes = 0
        metrics.active.set_function(lambda: self._active)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        reply, began = _Reply(send), time.perf_counter()
        is_work = scope["method"] == "POST" and scope["path"] in WORK_ROUTES
        try:
            self._authorize(scope)
            await (self._work if is_work else self._app)(scope, receive, reply)
        except Exception as error:
            await reply.fail(ApiError.of(error), scope, receive)

        if is_work:
            self._metrics.requests.labels(scope["path"], reply.status if reply.is_whole else _CLIENT_LEFT).inc()
            if reply.is_whole and reply.status == 200:
                self._metrics.seconds.labels(scope["path"]).observe(time.perf_counter() - began)

    def _authorize(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._api_key is None:
            # A web page can reach loopback: directly, with its own Origin, or by DNS rebinding, with its own Host.
            host = headers.get("host", "")
            if not _LOCAL_HOST.fullmatch(host) or headers.get("origin", f"http://{host}") != f"http://{host}":
                raise ApiError(403, "Without an API key, this server refuses a foreign Host or Origin header.")
        elif scope["path"] not in _OPEN_ROUTES:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given, wanted = (hashlib.sha256(each.encode()).digest() for each in (key, self._api_key))  # equal lengths
            if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
                raise ApiError(401, "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request counts as active only once its whole body has arrived, so that slow senders keep nobody out."""
        headers = Headers(scope=scope)
        self._check_size(int(headers.get("content-length", 0)))
        if "json" not in headers.get("content-type", "").lower():
            raise ApiError(415, "The body must be JSON, with the header 'Content-Type: application/json'.")
        self._check_room()
        if (body := await self._read(receive)) is None:
            return
        self._check_room()
        self._active += 1
        try:
            await self._run_until_client_leaves(scope, body, receive, send)
        finally:
            self._active -= 1

    def _check_room(self) -> None:
        """Bodies that are still arriving count in proportion to their size, so the limit bounds their memory too."""
        if self._active + self._arriving_bytes // self._max_bytes >= self._max_requests:
            raise ApiError(429, f"{self._max_requests} requests are running or waiting, which is the limit. Try again.")

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise ApiError(413, f"The body is over the limit of {self._max_bytes:,} bytes. Send less, or a file: URL.")

    async def _read(self, receive: Receive) -> list[Message] | None:
        """The body's messages, or None if the client left."""
        body: list[Message] = []
        size, began = 0, time.monotonic()
        try:
            while not body or body[-1].get("more_body"):
                allowance = STALL_SECONDS + min(0, began + size / MIN_UPLOAD_RATE - time.monotonic())
                with anyio.move_on_after(allowance) as waiting:
                    body.append(await receive())
                if waiting.cancelled_caught:
                    raise ApiError(408, f"The body came too slowly. Send at least {MIN_UPLOAD_RATE:,} bytes a second.")
                if body[-1]["type"] == "http.disconnect":
                    return None
                arrived = len(body[-1].get("body", b""))
                size, self._arriving_bytes = size + arrived, self._arriving_bytes + arrived
                self._check_size(size)
                if body[-1].get("more_body"):
                    self._check_room()
            return body
        finally:
            self._arriving_bytes -= size

    async def _run_until_client_leaves(self, scope: Scope, body: list[Message], receive: Receive, send: Send) -> None:
        body.reverse()

        async def replay() -> Message:
            if not body:
                await anyio.sleep_forever()
            return body.pop()

        async def watch() -> None:
            await receive()  # after the body, only a disconnect can come
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await self._app(scope, replay, send)
            tasks.cancel_scope.cancel()


class Connection(H11Protocol):
    """uvicorn's HTTP protocol, plus a deadline for each request's headers. uvicorn itself would wait for ever."""

    header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_request(HEADER_SECONDS)
        descriptors = 1024
        if sys.platform != "win32":
            descriptors = os.sysconf("SC_OPEN_MAX")  # -1 means no limit
        if 0 < descriptors // 2 < len(self.connections):  # leave half of them for files and decoders
            idle = [each for each in self.connections if isinstance(each, Connection) and each.is_idle()]
            oldest = min(idle, key=lambda each: each.header_timer.when() if each.header_timer else 0, default=self)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self._await_request(self.timeout_keep_alive + HEADER_SECONDS)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.header_timer:
            self.header_timer.cancel()
        super().connection_lost(exc)

    def is_idle(self) -> bool:
        return not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete)

    def _await_request(self, seconds: float) -> None:
        if self.header_timer:
            self.header_timer.cancel()
        self.header_timer = self.loop.call_later(seconds, lambda: self.transport.abort() if self.is_idle() else None)


class _Reply:
    """An ASGI `send` that knows how far the response has come."""

    def __init__(self, send: Send) -> None:
        self._send, self._is_stream = send, False
        self.status: int | None = None
        self.is_whole = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._is_stream = "event-stream" in Headers(raw=message["headers"]).get("content-type", "")
        with anyio.move_on_after(STALL_SECONDS) as waiting:
            await self._send(message)
        if waiting.cancelled_caught:
            raise ApiError(_CLIENT_LEFT, "The client stopped reading.")
        self.is_whole = message["type"] == "http.response.body" and not message.get("more_body")

    async def fail(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        """Once a stream has begun, the error is its last event. Any other response that has begun is cut off."""
        if self.status is None:
            await error.response()(scope, receive, self)
        elif self._is_stream and error.status != _CLIENT_LEFT:
            self.status = error.status
            await self({"type": "http.response.body", "body": b"\n\n" + event(error.body())})
