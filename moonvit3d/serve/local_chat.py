"""POST /v1/chat/completions, answered by a VLM in this process."""

import time
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from anyio import from_thread, to_thread
from starlette.responses import Response
from starlette.types import Send

from moonvit3d.serve.chat_media import ChatMedia
from moonvit3d.serve.responses import Streamed, event, json_response
from moonvit3d.serve.schemas import ChatRequest, GenerationOptions
from moonvit3d.vlm import Completer, Decoding, VideoLM

_ANSWERS_AT_ONCE = 4  # each on its own thread, so that a long one does not hold up a short one
_DEFAULT_ANSWER_TOKENS = 1024
# What only an engine does, and the value of each that asks for nothing.
_ENGINE_ONLY = {
    "n": 1,
    "response_format": {"type": "text"},
    **dict.fromkeys(("tools", "functions", "logprobs", "logit_bias", "frequency_penalty", "presence_penalty")),
}


class LocalChat:
    def __init__(self, vlm: VideoLM, name: str, media: ChatMedia, token_limit: int) -> None:
        self._vlm, self._name, self._media, self._token_limit = vlm, name, media, token_limit
        self._turns = anyio.CapacityLimiter(_ANSWERS_AT_ONCE)

    async def answer(self, request: ChatRequest) -> Response:
        options = GenerationOptions.model_validate(request.model_extra)
        decoding = self._decoding(request, options)
        messages = await self._media.encode(request, self._vlm.context_length)
        completer = await to_thread.run_sync(Completer, self._vlm, messages)
        header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._name}

        if not request.stream:
            text, reason, usage = await self._generate(completer, decoding, None)
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
            return json_response(header | {"object": "chat.completion", "choices": [choice], "usage": usage})

        async def stream(send: Send) -> None:
            async def write(data: bytes, is_last: bool = False) -> None:
                await send({"type": "http.response.body", "body": data, "more_body": not is_last})

            def chunk(delta: dict[str, str], reason: str | None = None, **others: Any) -> bytes:
                choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
                return event(header | {"object": "chat.completion.chunk", "choices": choices} | others)

            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write(chunk({"role": "assistant", "content": ""}))
            _, reason, usage = await self._generate(completer, decoding, lambda text: write(chunk({"content": text})))
            await write(chunk({}, reason))
            if options.stream_options and options.stream_options.include_usage:
                await write(chunk({}, choices=[], usage=usage))
            await write(b"data: [DONE]\n\n", is_last=True)

        return Streamed(stream)

    def _decoding(self, request: ChatRequest, options: GenerationOptions) -> Decoding:
        for name, neutral in _ENGINE_ONLY.items():
            if (value := (request.model_extra or {}).get(name)) and value != neutral:
                raise ValueError(f"{name} needs a server with --engine. Leave it out.")
        if (request.answer_tokens or 0) > self._token_limit:
            raise ValueError(f"max_tokens is over the limit of {self._token_limit:,}. Ask for fewer.")
        if request.messages[-1].role == "assistant":
            raise ValueError("The last message is the assistant's, so there is nothing to answer. Add a user's.")
        return Decoding(
            max_new_tokens=request.answer_tokens or min(_DEFAULT_ANSWER_TOKENS, self._token_limit),
            temperature=options.temperature or 0.0,
            top_p=options.top_p or 1.0,
            seed=options.seed,
            stop=options.stop or (),
        )

    async def _generate(
        self, completer: Completer, decoding: Decoding, write: Callable[[str], Coroutine[Any, Any, None]] | None
    ) -> tuple[str, str, dict[str, int]]:
        """The answer, why it ended, and its usage."""

        def on_text(text: str) -> None:
            from_thread.check_cancelled()  # raises once the client has left
            if text and write:
                from_thread.run(write, text)

        done = await to_thread.run_sync(completer.complete, decoding, on_text, limiter=self._turns)
        usage = {"prompt_tokens": done.prompt_tokens, "completion_tokens": done.completion_tokens}
        return done.text, done.finish_reason, usage | {"total_tokens": sum(usage.values())}
