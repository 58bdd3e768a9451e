"""Reads a row of a data set as a conversation. `Trainer`'s collator and `moonvit3d train` share it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from moonvit3d.vlm.conversations import (
    VIDEO_OPTIONS,
    Attachment,
    attachments,
    check_unused_keys,
    list_images,
    list_videos,
    read_conversations,
    read_video_options,
)
from moonvit3d.vlm.prompts import Message

MEDIA_COLUMNS = ("image", "images", "video", "videos")
_COLUMNS: dict[str, Callable[[Any], list[Any]]] = {"image": list_images, "video": list_videos}
_APPLIED = ("messages", "prompt", "tools", "chat_template_kwargs", *VIDEO_OPTIONS)


class Row(NamedTuple):
    messages: list[Message]
    template: dict[str, Any]  # options of the chat template


def read_row(row: Any) -> Row:
    """A list of messages, or a mapping in one of TRL's forms. Media that would not be used are a ValueError."""
    row = row if isinstance(row, Mapping) else {"messages": row}
    row = {key: value for key, value in row.items() if value is not None}  # Arrow fills in what other rows have
    if "messages" in row:
        (messages,) = read_conversations([row["messages"]], allow_bare=True)
    elif row.keys() >= {"prompt", "completion"}:
        prompt, completion = (
            read_conversations(
                [[{"role": role, "content": turns}] if isinstance(turns, str) else turns], allow_bare=True
            )[0]
            for role, turns in (("user", row["prompt"]), ("assistant", row.pop("completion")))
        )
        messages = [replace(message, is_trained=False) for message in prompt] + completion
    else:
        has = (
            f"It has {', '.join(map(str, row))}." if row else "Trainer removes them unless remove_unused_columns=False."
        )
        raise ValueError(f'A row needs "messages", or "prompt" and "completion". {has}')

    for kind, list_media in _COLUMNS.items():
        media = [each for column in (kind, f"{kind}s") for each in list_media(row.pop(column, None))]
        messages = _place(messages, kind, media)
    for each in attachments(messages):
        each.sampling = each.sampling.over(read_video_options(row))
        each.apply_rate()
    check_unused_keys(row, _APPLIED, "row", only_warn=bool(attachments(messages)))

    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    return Row(messages, {"tools": tools or None, **row.get("chat_template_kwargs", {})})


def _place(messages: list[Message], kind: str, media: list[Any]) -> list[Message]:
    """Puts a column's media at the parts that have none, or else at `<image>` in the text, or else first."""

    def empty_parts() -> list[Attachment]:
        return [each for each in attachments(messages) if each.kind == kind and each.media is None]

    def split(part: Any) -> list[Any]:
        pieces = re.split(f"(<{kind}>)", part) if isinstance(part, str) else [part]
        return [Attachment(None, kind) if piece == f"<{kind}>" else piece for piece in pieces if piece]

    if media and not empty_parts():
        messages = [
            replace(each, parts=[piece for part in each.parts for piece in split(part)])
            if each.role == "user"
            else each
            for each in messages
        ]
    first = next((each for each in messages if each.role == "user"), None)
    if first and not any(each.kind == kind for each in attachments(messages)):
        opened = replace(first, parts=[*(Attachment(None, kind) for _ in media), *first.parts])
        messages = [opened if each is first else each for each in messages]

    places = empty_parts()
    numbers = [turn if place.index is None else place.index for turn, place in enumerate(places)]
    if set(numbers) != set(range(len(media))):
        raise ValueError(f'The row has {len(media)} in its column "{kind}s", and {len(places)} places for them.')
    for place, number in zip(places, numbers, strict=True):
        place.media = media[number]
    return messages
