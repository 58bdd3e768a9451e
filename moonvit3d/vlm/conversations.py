"""Reads chat messages, in transformers' format or OpenAI's."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fsdecode
from typing import Any, TypeAlias
from urllib.parse import unquote

from moonvit3d._utils.text import is_data_url, read_data_url
from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Media, Source
from moonvit3d.media.files import open_path
from moonvit3d.vlm.prompts import Message

PromptMedia: TypeAlias = "Media | Embedding | list[Any] | tuple[Any, ...] | None"

_MEDIA_PARTS = ("image", "video", "image_url", "video_url")
_EXAMPLE = (
    "{'role': 'user', 'content': [{'type': 'video', 'path': 'a.mp4'}, {'type': 'text', 'text': 'What happens?'}]}"
)


@dataclass(frozen=True, eq=False)
class Attachment:
    """Marks media, since a path and a text are both strings."""

    media: "Media | Embedding"

    @cached_property
    def key(self) -> Hashable:
        """A digest of the content, where that can be had. Otherwise it stands for this attachment alone."""
        if isinstance(self.media, str | PathLike):
            with open_path(fsdecode(self.media)) as file:
                return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload, no-any-return]
        if isinstance(self.media, bytes):
            return hashlib.sha256(self.media).digest()
        return (isinstance(self.media, Source) and self.media.digest) or object()


def _from_url(media: Any) -> Any:
    if isinstance(media, str) and is_data_url(media):
        return read_data_url(media, "An image or video")
    if isinstance(media, str) and media.startswith("file:///"):
        return unquote(media.removeprefix("file://"), errors="surrogateescape")
    return media


def _read_part(part: Any) -> str | Attachment:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind in _MEDIA_PARTS:
        holder = part[kind] if isinstance(part.get(kind), Mapping) else part
        if key := next((k for k in (kind, "path", "url") if holder.get(k) is not None), None):
            return Attachment(_from_url(holder[key]))
    raise ValueError(f"{part!r:.80} is no text, image or video part. A message looks like {_EXAMPLE}.")


def _read_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or "role" not in message or not isinstance(message.get("content"), str | list):
        raise ValueError(f"{message!r:.80} is no message. One looks like {_EXAMPLE}.")
    content = message["content"]
    return Message(message["role"], [content] if isinstance(content, str) else [_read_part(part) for part in content])


def read_conversations(conversations: Any) -> list[list[Message]]:
    """One conversation, which is a list of messages, or a list of them. A malformed one is a ValueError."""
    if not isinstance(conversations, list | tuple) or not conversations or not all(conversations):
        raise ValueError(f"A conversation is a list of one or more messages, such as [{_EXAMPLE}].")
    batch = [conversations] if isinstance(conversations[0], Mapping) else conversations
    return [[_read_message(message) for message in conversation] for conversation in batch]


def read_conversation(messages: Any) -> list[Message]:
    """Parse one conversation that awaits an answer."""
    (turns,) = read_conversations([messages] if isinstance(messages, list | tuple) else messages)
    if turns[-1].role == "assistant":
        raise ValueError("The last message is the assistant's, so there is nothing to answer. Add a user's message.")
    return turns


def read_loosely(messages: Any) -> list[Message]:
    """Parse a conversation that another program will answer, and that may hold tool calls and other kinds of part."""

    def is_known(part: Any) -> bool:
        return not isinstance(part, Mapping) or part.get("type") in ("text", *_MEDIA_PARTS)

    def simplify(message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        content = message.get("content") or ""
        if isinstance(content, list):
            content = [part if is_known(part) else {"type": "text", "text": ""} for part in content]
        return {**message, "content": content}

    return read_conversations([list(map(simplify, messages))] if isinstance(messages, list | tuple) else None)[0]


def attach_all(media: PromptMedia) -> list[Attachment]:
    return [
        Attachment(each) for each in (media if isinstance(media, list | tuple) else [] if media is None else [media])
    ]


def attachments(messages: Sequence[Message]) -> list[Attachment]:
    """In reading order."""
    return [part for message in messages for part in message.parts if isinstance(part, Attachment)]


def substitute(messages: Sequence[Message], values: Mapping[Attachment, Any]) -> list[Message]:
    """Replace the media of a conversation."""
    return [Message(m.role, [values[p] if isinstance(p, Attachment) else p for p in m.parts]) for m in messages]
