"""POST /v1/chat/completions, answered by a vLLM server that is sent the visual tokens."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
from anyio import to_thread
from starlette.responses import Response
from starlette.types import Send

from moonvit3d.sampling import Sampling
from moonvit3d.serve.chat_media import ChatMedia
from moonvit3d.serve.responses import ApiError, Streamed
from moonvit3d.serve.schemas import ChatRequest

_PASSED_HEADERS = (b"content-type", b"cache-control", b"retry-after", b"x-request-id")
_CONNECT_SECONDS = 10  # an answer itself may take any time
_BYTES_PER_TOKEN = 3


class EngineError(ApiError):
    """The engine's own refusal, which reaches the client as it is."""

    def __init__(self, reply: httpx.Response) -> None:
        super().__init__(reply.status_code, reply.text)
        self._reply = reply

    def response(self) -> Response:
        return Response(self._reply.content, self.status, media_type=self._reply.headers.get("content-type"))


class Engine:
    def __init__(self, url: str, api_key: str | None, media: ChatMedia) -> None:
        self._media = media
        self._client = httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # vLLM hangs up after 5 idle seconds
            trust_env=False,  # a proxy in the environment must not get the prompts
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def models(self) -> list[dict[str, Any]]:
        async with self._request("GET", "/v1/models") as reply:
            await reply.aread()
        if reply.is_error:
            raise EngineError(reply)
        try:
            return [dict(model) for model in reply.json()["data"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ApiError(502, "The engine does not list its models as vLLM does. Check --engine.") from error

    async def answer(self, request: ChatRequest) -> Response:
        context_length = await self._context_length(request) if request.media_urls() else None
        messages = await self._media.encode(request, context_length)
        body = await to_thread.run_sync(self._write_body, request, messages)

        async def relay(send: Send) -> None:
            async with self._request("POST", "/v1/chat/completions", body) as reply:
                headers = [(key.lower(), value) for key, value in reply.headers.raw if key.lower() in _PASSED_HEADERS]
                await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
                async for chunk in reply.aiter_bytes():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        return Streamed(relay)

    async def _context_length(self, request: ChatRequest) -> int | None:
        """Less about what the tools take. Asking each time also finds a dead engine before a video is encoded."""
        lengths = {model.get("id"): model.get("max_model_len") for model in await self.models()}
        length: int | None = lengths.get(request.model) or next(filter(None, lengths.values()), None)
        tools = (request.model_extra or {}).get("tools")
        return length and length - (len(json.dumps(tools)) // _BYTES_PER_TOKEN if tools else 0)

    def _write_body(self, request: ChatRequest, messages: list[dict[str, Any]]) -> bytes:
        others = request.model_dump(exclude_unset=True, exclude={"messages", "sampling"})
        return json.dumps(others | {"messages": self._media.format.convert(messages, Sampling())}).encode()

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: bytes | None = None) -> AsyncIterator[httpx.Response]:
        """Leaving the block early closes the connection, which is how vLLM is told to stop."""
        try:
            async with self._client.stream(method, path, content=body) as reply:
                yield reply
        except httpx.RequestError as error:
            raise ApiError(502, f"The engine cannot be reached, or broke off ({type(error).__name__}).") from error
