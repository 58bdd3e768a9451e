"""What every request passes through: who may ask, how much may wait, and the end of work for a client that left."""

import hashlib
import hmac
import re
import time

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moonvit3d.serve.responses import ApiError, Metrics, event
from moonvit3d.serve.settings import Settings

WORK_ROUTES = ("/v1/embeddings", "/v1/chat/completions")
STALL_SECONDS = 60.0  # a client that neither sends nor reads for this long loses its place in the queue
_OPEN_ROUTES = ("/health", "/docs", "/openapi.json")  # probes and browsers send no key, and these tell nothing
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_CLIENT_LEFT = 499


class Gate:
    """ASGI middleware. It also turns every failure into OpenAI's error form."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._api_key, self._limits, self._metrics = app, settings.api_key, settings.limits, metrics
        self._active = 0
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
        """A request takes its place before its body is read, so the queue bounds the memory of bodies too."""
        headers = Headers(scope=scope)
        self._check_size(int(headers.get("content-length", 0)))
        if "json" not in headers.get("content-type", "").lower():
            raise ApiError(415, "The body must be JSON, with the header 'Content-Type: application/json'.")
        if self._active >= self._limits.requests:
            raise ApiError(429, f"{self._active} requests are running or waiting, which is the limit. Try again.")

        self._active += 1
        try:
            if (body := await self._read(receive)) is not None:
                await self._run_until_client_leaves(scope, body, receive, send)
        finally:
            self._active -= 1

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.body_bytes):
            raise ApiError(413, f"The body is over the limit of {limit:,} bytes. Send less, or a file: URL.")

    async def _read(self, receive: Receive) -> list[Message] | None:
        """The body's messages, or None if the client left."""
        body: list[Message] = []
        size = 0
        while not body or body[-1].get("more_body"):
            with anyio.move_on_after(STALL_SECONDS) as waiting:
                body.append(await receive())
            if waiting.cancelled_caught:
                raise ApiError(408, f"No more of the body came for {STALL_SECONDS:g} s.")
            if body[-1]["type"] == "http.disconnect":
                return None
            self._check_size(size := size + len(body[-1].get("body", b"")))
        return body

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
        """Once a stream has begun, the error is its last event. Any other begun response is left broken off."""
        if self.status is None:
            await error.response()(scope, receive, self)
        elif self._is_stream and error.status != _CLIENT_LEFT:
            self.status = error.status
            await self({"type": "http.response.body", "body": b"\n\n" + event(error.body())})
