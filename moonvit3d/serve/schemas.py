"""The bodies of requests. They are also what the OpenAPI page shows."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator
from pydantic_core import from_json

from moonvit3d.sampling import Sampling

MAX_MEDIA = 64  # each decodes on a thread of its own
MAX_TEXTS = MAX_MESSAGES = 2048  # as OpenAI has it
MAX_PARTS = 256  # of one message
MAX_CHARACTERS = 2**21  # of text that this server tokenizes
MAX_VALUES = 200_000  # in a body. Once parsed, each takes up to 30 times its bytes
_StopText = Annotated[str, Field(min_length=1)]
_LONG_STRING_BYTES = 2**12
_TOKEN_IDS = re.compile(rb'"input"\s{0,99}:[\s\[]{1,99}\d')
_NO_TOKEN_IDS = (
    "input holds token ids, and this server takes texts. "
    "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)
_STRAY_KEYS = (
    "image", "images", "video", "videos", "fps", "num_frames", "nframes", "video_start", "video_end", "start_seconds",
    "end_seconds", "min_pixels", "max_pixels", "mm_processor_kwargs", "media_io_kwargs",
)  # fmt: skip

_options: dict[str, Any] = {field.name: (field.type, field.default) for field in fields(Sampling)}
SamplingOptions = create_model("Sampling", __config__=ConfigDict(extra="forbid", strict=True), **_options)


def parse_body(body: bytes) -> Any:
    """Parses JSON, after a scan has shown that the result will not take far more memory than the body."""
    values = wide_bytes = position = 0
    while position < len(body) and values <= MAX_VALUES:
        start = end = _find(body, b'"', position)
        values += 1 + sum(body.count(mark, position, start) for mark in (b",", b"[", b"{"))
        while values <= MAX_VALUES and (end := _find(body, b'"', end + 1)) < len(body):
            before = body[max(start, end - 1000) : end]
            if (len(before) - len(before.rstrip(b"\\"))) % 2 == 0:
                break
            values += 1  # an escaped quote
        if end - start > _LONG_STRING_BYTES and not _is_plain_ascii(body, start, end):
            wide_bytes += end - start  # Python may keep 4 bytes for each character
        position = end + 1
    if values > MAX_VALUES:
        too_many = f"The body holds more than {MAX_VALUES:,} values, so parsing it is refused"
        raise ValueError(_NO_TOKEN_IDS if _TOKEN_IDS.search(body, 0, 2**16) else too_many)
    if wide_bytes > 6 * MAX_CHARACTERS:
        raise ValueError(f"The text is over the limit of {MAX_CHARACTERS:,} characters, or a data: URL is not base64")
    try:
        return from_json(body, cache_strings="keys")
    except ValueError as error:
        hint = ", or its text is not valid Unicode" if re.search("escape|surrogate|unicode", str(error)) else ""
        raise ValueError(f"The body is not valid JSON{hint} (parsing it gave: {error})") from None


def _find(body: bytes, mark: bytes, start: int) -> int:
    return place if (place := body.find(mark, start)) >= 0 else len(body)


def _is_plain_ascii(body: bytes, start: int, end: int) -> bool:
    """Some JSON writers escape the + and = of base64, which stay ASCII."""
    pieces = (body[first : min(end, first + 2**20)] for first in range(start, end, 2**20))
    escapes = body.find(b"\\", start, end) >= 0
    has_wide_escape = escapes and body.count(b"\\u", start, end) > body.count(b"\\u00", start, end)
    return not has_wide_escape and all(map(bytes.isascii, pieces))


class _NoStrayMedia(BaseModel):
    """Refuses the keys with which other servers take media or choose frames. Dropping one would change the answer."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (stray := [key for key in _STRAY_KEYS if values.get(key)]):
            raise ValueError(f"{stray[0]} is not applied. Send media as parts, and choose frames with sampling")
        return values


class Url(_NoStrayMedia):
    url: str = Field(description="A data: URL, or a file: URL under the server's media root.")


_UrlOrText = Annotated[Url, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(_NoStrayMedia):
    type: Literal["image_url"]
    media: _UrlOrText = Field(alias="image_url")


class VideoPart(_NoStrayMedia):
    type: Literal["video_url"]
    media: _UrlOrText = Field(alias="video_url")


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ThinkingPart(BaseModel):
    type: Literal["thinking"]
    thinking: str


# Only these parts and their keys are passed on. Others could make an engine fetch a URL or load a tensor.
ContentPart = Annotated[TextPart | ImagePart | VideoPart | RefusalPart | ThinkingPart, Field(discriminator="type")]


class Function(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(_NoStrayMedia):
    """Other keys are dropped. Types are checked, since vLLM would load a tensor from a `reasoning` that is a list."""

    role: str = Field(pattern="^[a-z_]{1,32}$")
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    content: Annotated[list[ContentPart], Field(max_length=MAX_PARTS, fail_fast=True)] | str | None = None


class _Request(_NoStrayMedia):
    model: str | None = Field(None, description="An engine checks it. Otherwise the server's one model answers.")
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    sampling: SamplingOptions | None = Field(None, description="Overrides the server's options.")  # type: ignore[valid-type]

    def media_urls(self) -> dict[str, str]:
        """In reading order. Each key says where the URL stands in the request."""
        return {
            f"messages[{turn}].content[{index}]": part.media.url
            for turn, message in enumerate(self.messages)
            for index, part in enumerate(message.content if isinstance(message.content, list) else [])
            if isinstance(part, ImagePart | VideoPart)
        }

    def texts(self) -> list[str]:
        contents = [message.content for message in self.messages if message.content]
        parts = [part for content in contents for part in ([content] if isinstance(content, str) else content)]
        return [part if isinstance(part, str) else part.text for part in parts if isinstance(part, str | TextPart)]

    def sampling_over(self, default: Sampling) -> Sampling:
        own = self.model_dump(include={"sampling"}, exclude_unset=True).get("sampling") or {}
        replaced: dict[str, Any] = {"fps": None, "num_frames": None} if own.keys() & {"fps", "num_frames"} else {}
        return Sampling(**default.to_dict() | replaced | own)

    @model_validator(mode="after")
    def _check_size(self) -> "_Request":
        if (count := len(self.media_urls())) > MAX_MEDIA:
            raise ValueError(f"{count} images and videos is over the limit of {MAX_MEDIA} in one request")
        others = [each.model_dump_json(exclude={"content"}, exclude_unset=True) for each in self.messages]
        if sum(map(len, self.texts())) > MAX_CHARACTERS or sum(map(len, others)) > MAX_CHARACTERS:
            raise ValueError(f"The text is over the limit of {MAX_CHARACTERS:,} characters")
        return self


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_texts(value: Any) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, int) and first is not value:
        raise ValueError(_NO_TOKEN_IDS)
    return _as_list(value)


class EmbeddingRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "a cat on a sofa"}]})

    input: Annotated[list[str], Field(max_length=MAX_TEXTS, fail_fast=True), BeforeValidator(_as_texts)] = []
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = None
    groups: bool = Field(False, description="Also give each group's vector, with its times.")

    def texts(self) -> list[str]:
        """The messages' text counts as one."""
        joined = "\n".join(super().texts()).strip()
        return self.input or ([joined] if joined else [])


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(_Request):
    """Every other field is passed on to the engine, if there is one."""

    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello."}]}]}
    )

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None

    @property
    def answer_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def messages_with(self, media: Sequence[Any]) -> list[dict[str, Any]]:
        """The messages as plain values, with these objects in place of the URLs."""
        remaining, plain = iter(media), []
        for message in self.messages:
            plain.append(message.model_dump(exclude_unset=True))
            if isinstance(message.content, list):
                plain[-1]["content"] = [
                    {"type": "video", "video": next(remaining)}
                    if isinstance(part, ImagePart | VideoPart)
                    else part.model_dump()
                    for part in message.content
                ]
        return plain


class GenerationOptions(BaseModel):
    """The further fields of a chat request that this server honours when it answers by itself."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[_StopText] | None, BeforeValidator(_as_list)] = Field(None, max_length=16)
    stream_options: StreamOptions | None = None


def describe(errors: Sequence[Any]) -> str:
    """One line for pydantic's errors, without the input, which may be a whole video."""
    deepest = max(errors, key=lambda error: len(error["loc"]))  # of a union's branches, the one that came furthest
    steps = [step for step in deepest["loc"] if step != "body" and "[" not in str(step)]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return f"{place or 'The body':.200}: {deepest['msg'].removeprefix('Value error, '):.400}."
