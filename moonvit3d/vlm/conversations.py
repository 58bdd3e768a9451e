"""Reads transformers' chat format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Media
from moonvit3d.vlm.prompts import Message

Inputs: TypeAlias = "Media | Embedding | list[Any] | tuple[Any, ...] | None"

_EXAMPLE = (
    "{'role': 'user', 'content': [{'type': 'video', 'path': 'a.mp4'}, {'type': 'text', 'text': 'What happens?'}]}"
)


@dataclass(frozen=True, eq=False)
class Attachment:
    """Marks media, since a path and a text are both strings."""

    media: "Media | Embedding"


def _read_part(part: Any) -> str | Attachment:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind in ("image", "video") and (
        key := next((k for k in (kind, "path", "url") if part.get(k) is not None), None)
    ):
        return Attachment(part[key])
    raise ValueError(f"{part!r:.80} is no text, image or video part. A message looks like {_EXAMPLE}.")


def _read_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or "role" not in message or not isinstance(message.get("content"), str | list):
        raise ValueError(f"{message!r:.80} is no message. One looks like {_EXAMPLE}.")
    content = message["content"]
    return Message(message["role"], [content] if isinstance(content, str) else [_read_part(part) for part in content])


def read_conversations(conversations: Any) -> list[list[Message]]:
    """Parse transformers' chat format.

    Args:
        conversations: One conversation, which is a list of messages, or a list of conversations.

    Returns:
        The messages of each conversation.

    Raises:
        ValueError: A conversation, message or part is malformed.
    """
    if not isinstance(conversations, list | tuple) or not conversations or not all(conversations):
        raise ValueError(f"A conversation is a list of one or more messages, such as [{_EXAMPLE}].")
    batch = [conversations] if isinstance(conversations[0], Mapping) else conversations
    return [[_read_message(message) for message in conversation] for conversation in batch]


def attach_all(media: Inputs) -> list[Attachment]:
    """Mark inputs as media.

    Args:
        media: One input, a list of them, or None.

    Returns:
        One attachment for each input.
    """
    return [
        Attachment(each) for each in (media if isinstance(media, list | tuple) else [] if media is None else [media])
    ]


def attachments(messages: Sequence[Message]) -> list[Attachment]:
    """Find the media of a conversation.

    Args:
        messages: The conversation.

    Returns:
        Its attachments, in reading order.
    """
    return [part for message in messages for part in message.parts if isinstance(part, Attachment)]


def substitute(messages: Sequence[Message], values: Mapping[Attachment, Any]) -> list[Message]:
    """Replace the media of a conversation.

    Args:
        messages: The conversation.
        values: What replaces each attachment.

    Returns:
        A copy of the messages.
    """
    return [Message(m.role, [values[p] if isinstance(p, Attachment) else p for p in m.parts]) for m in messages]
