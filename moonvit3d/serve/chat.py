"""POST /v1/chat/completions, answered by a VLM in this process or by a vLLM server that is sent the visual tokens."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import anyio
import httpx
from anyio import from_thread, to_thread
from starlette.responses import Response
from starlette.types import Send
from torch import Tensor

from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Job
from moonvit3d.serve.inputs import OpenInputs, open_inputs
from moonvit3d.serve.responses import ApiError, Metrics, Streamed, event, json_response
from moonvit3d.serve.schemas import ChatRequest, GenerationOptions
from moonvit3d.serve.settings import MEGABYTE, ServerSettings
from moonvit3d.serve.worker import Worker
from moonvit3d.vlm import VideoLM
from moonvit3d.vlm.conversations import read_conversation, read_loosely
from moonvit3d.vlm.engine import BYTES_PER_TOKEN, ChatFormat
from moonvit3d.vlm.fitting import USUAL_ANSWER_TOKENS, Planner
from moonvit3d.vlm.generation import Decoding
from moonvit3d.vlm.media_encoding import Shown
from moonvit3d.vlm.prompts import Message
from moonvit3d.vlm.selection import FrameChooser

_ANSWERS_AT_ONCE = 4  # each on its own thread, so that a long one does not hold up a short one
_DEFAULT_ANSWER_TOKENS = 1024
# Fields that only an engine applies, each with the value that means "off".
_ENGINE_ONLY = {
    "n": 1,
    "top_k": -1,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    **dict.fromkeys(("tools", "functions", "logprobs", "logit_bias", "min_p", "frequency_penalty", "presence_penalty")),
}
_PASSED_HEADERS = (b"content-type", b"cache-control", b"retry-after", b"x-request-id")
_CONNECT_SECONDS = 10  # an answer itself may take any time


class ChatMedia:
    """Encodes the media of a chat request as `VideoLM.ask` would, but on shared batches and through a cache."""

    def __init__(self, model: Encoder | VideoLM, worker: Worker, settings: ServerSettings, metrics: Metrics) -> None:
        self.format = ChatFormat(model)
        self._encoder, self._worker, self._settings, self._metrics = self.format.encoder, worker, settings, metrics
        self._cache = EmbeddingCache(settings.cache_mb * MEGABYTE)
        metrics.cache_bytes.set_function(lambda: self._cache.bytes)
        self._chooser = FrameChooser(settings.search_model, device=self._encoder.model.device)
        if self._encoder.config.single_frames:
            self._chooser.load()  # now, so that no request waits for a download

    async def encode(
        self, request: ChatRequest, read: Callable[[Any], list[Message]], context_length: int | None
    ) -> tuple[list[Message], Shown, dict[str, Any]]:
        """Gives the conversation as `read` parses it, its encoded media, and the reply's `warnings` and `looked_at`."""
        urls = request.media_urls()
        planner = replace(self.format.planner, context_length=context_length, chooser=self._chooser)
        async with open_inputs(urls, self._settings, self._encoder, digests=True) as inputs:
            turns = read(request.messages_with(inputs.sources))
            work = await inputs.run(self._plan, request, turns, inputs, planner)
            self._metrics.cache_hits.inc(work.cache_hits)
            shown = work.finish(await self._worker.embed(work.jobs))

        messages = [*shown.fit.notes, *(message for source in inputs.sources for message in source.warnings)]
        looked_at = {list(urls)[place]: times for place, times in shown.fit.looked_at.items()}
        notes = {"warnings": messages, "looked_at": looked_at}
        return turns, shown, {name: value for name, value in notes.items() if value}

    def _plan(self, request: ChatRequest, turns: list[Message], inputs: OpenInputs, planner: Planner) -> Shown:
        sampling = request.sampling_over(self._settings.sampling).over(planner.sampling)
        # Count frames first, and without a token budget: the planner may decode them all, to see which move or match.
        inputs.check_frames(replace(sampling, max_tokens=None))
        planner = planner if inputs.sources else replace(planner, count_tokens=lambda _: 0)  # there is nothing to fit
        fit = planner.fit([turns], sampling, request.answer_tokens or USUAL_ANSWER_TOKENS)
        inputs.check_tokens([Job(each.media, view.sampling, view.samples) for each, view in fit.views.items()])
        return Shown(fit, self._encoder.model, self._cache)


class LocalChat:
    def __init__(self, vlm: VideoLM, name: str, media: ChatMedia, token_limit: int) -> None:
        self._vlm, self._name, self._media, self._token_limit = vlm, name, media, token_limit
        self._turns = anyio.CapacityLimiter(_ANSWERS_AT_ONCE)

    async def answer(self, request: ChatRequest) -> Response:
        options = GenerationOptions.model_validate(request.model_extra)
        decoding = self._decoding(request, options)
        turns, shown, notes = await self._media.encode(request, read_conversation, self._vlm.context_length)
        inputs = await to_thread.run_sync(self._tokenize, turns, shown)  # may refuse, so before a stream begins
        header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._name}

        if not request.stream:
            text, reason, usage = await self._generate(inputs, decoding, None)
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
            return json_response(header | {"object": "chat.completion", "choices": [choice], "usage": usage} | notes)

        async def stream(send: Send) -> None:
            async def write(delta: dict[str, str], reason: str | None = None, **others: Any) -> None:
                choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
                chunk = header | {"object": "chat.completion.chunk", "choices": choices} | others
                await send({"type": "http.response.body", "body": event(chunk), "more_body": True})

            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write({"role": "assistant", "content": ""}, **notes)
            _, reason, usage = await self._generate(inputs, decoding, lambda text: write({"content": text}))
            await write({}, reason)
            if options.stream_options and options.stream_options.include_usage:
                await write({}, choices=[], usage=usage)
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

        return Streamed(stream)

    def _tokenize(self, turns: list[Message], shown: Shown) -> dict[str, Tensor]:
        self._vlm.planner.check_length([turns], shown.placeholders, 1)
        return self._vlm.inputs_for(turns, shown)

    def _decoding(self, request: ChatRequest, options: GenerationOptions) -> Decoding:
        for name, neutral in _ENGINE_ONLY.items():
            if (value := (request.model_extra or {}).get(name)) and value != neutral:
                raise ValueError(f"{name} needs a server with --engine. Leave it out.")
        if (request.answer_tokens or 0) > self._token_limit:
            raise ValueError(f"max_tokens is over the limit of {self._token_limit:,}. Ask for fewer.")
        return Decoding(
            max_new_tokens=request.answer_tokens or min(_DEFAULT_ANSWER_TOKENS, self._token_limit),
            temperature=options.temperature or 0.0,
            top_p=1.0 if options.top_p is None else options.top_p,
            seed=options.seed,
            stop=options.stop or (),
        )

    async def _generate(
        self, inputs: dict[str, Tensor], decoding: Decoding, write: Callable[[str], Coroutine[Any, Any, None]] | None
    ) -> tuple[str, str, dict[str, int]]:
        """The answer, why it ended, and its usage."""

        def on_text(text: str) -> None:
            from_thread.check_cancelled()  # raises once the client has left
            if text and write:
                from_thread.run(write, text)

        done = await to_thread.run_sync(self._vlm.answerer.complete, inputs, decoding, on_text, limiter=self._turns)
        usage = {"prompt_tokens": done.prompt_tokens, "completion_tokens": done.completion_tokens}
        return done.text, done.finish_reason, usage | {"total_tokens": sum(usage.values())}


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
            relayed = Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))
            raise ApiError(reply.status_code, reply.text, relayed)
        try:
            return [dict(model) for model in reply.json()["data"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ApiError(502, "The engine does not list its models as vLLM does. Check --engine.") from error

    async def answer(self, request: ChatRequest) -> Response:
        context_length = await self._context_length(request) if request.media_urls() else None
        turns, shown, notes = await self._media.encode(request, read_loosely, context_length)
        body = await to_thread.run_sync(self._write_body, request, turns, shown)

        async def relay(send: Send) -> None:
            async with self._request("POST", "/v1/chat/completions", body) as reply:
                headers = [(key.lower(), value) for key, value in reply.headers.raw if key.lower() in _PASSED_HEADERS]
                await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
                async for chunk in _with_notes(reply.aiter_bytes(), notes if reply.is_success else {}):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})

        return Streamed(relay)

    async def _context_length(self, request: ChatRequest) -> int | None:
        """Minus an estimate for the tools. Asking each time also finds a dead engine before a video is encoded."""
        lengths = {model.get("id"): model.get("max_model_len") for model in await self.models()}
        length: int | None = lengths.get(request.model) or next(filter(None, lengths.values()), None)
        tools = (request.model_extra or {}).get("tools")
        return length and length - (len(json.dumps(tools)) // BYTES_PER_TOKEN if tools else 0)

    def _write_body(self, request: ChatRequest, turns: list[Message], shown: Shown) -> bytes:
        chat_format = self._media.format
        others = request.model_dump(exclude_unset=True, exclude={"messages", "sampling"})
        others |= {"tools": chat_format.neutralise(others["tools"])} if "tools" in others else {}
        messages = chat_format.write(request.messages_with([None] * len(shown.tokens)), turns, shown)
        return json.dumps(others | {"messages": messages}).encode()

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: bytes | None = None) -> AsyncIterator[httpx.Response]:
        """Leaving the block early closes the connection, which is how vLLM is told to stop."""
        try:
            async with self._client.stream(method, path, content=body) as reply:
                yield reply
        except httpx.RequestError as error:
            raise ApiError(502, f"The engine cannot be reached, or broke off ({type(error).__name__}).") from error


async def _with_notes(chunks: AsyncIterator[bytes], notes: dict[str, Any]) -> AsyncIterator[bytes]:
    """Adds fields to the first JSON object, which is the whole reply or the first event of a stream."""
    async for chunk in chunks:
        if notes and b"{" in chunk:
            chunk, notes = chunk.replace(b"{", json.dumps(notes).encode()[:-1] + b",", 1), {}
        yield chunk
