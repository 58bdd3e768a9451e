"""Reads conversations and their media, from transformers' or OpenAI's messages, or from a row of a data set."""

import hashlib
import json
import re
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike, fsdecode
from pathlib import PurePath
from typing import Any, Self, TypeAlias
from urllib.parse import unquote

from PIL import Image

from moonvit3d._utils.text import is_data_url, read_data_url
from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import READABLE_SUFFIXES, Clip, Media, Source, open_media
from moonvit3d.media.files import open_path
from moonvit3d.sampling import Sampling
from moonvit3d.vlm.prompts import Message

PromptMedia: TypeAlias = "Media | Embedding | list[Any] | tuple[Any, ...] | None"

# The keys of a video part or a row that choose frames, with the option of `Sampling` that each sets.
_VIDEO_OPTIONS = {name: name for name in ("fps", "num_frames", "start_seconds", "end_seconds")}
_VIDEO_OPTIONS |= {"nframes": "num_frames", "video_start": "start_seconds", "video_end": "end_seconds"}
MEDIA_COLUMNS = ("image", "images", "video", "videos")
_OTHER_COLUMNS = ("messages", "prompt", "tools", "chat_template_kwargs", *_VIDEO_OPTIONS)
_MEDIA_PARTS = ("image", "video", "image_url", "video_url")
_MEDIA_KEY = re.compile(
    r"image|img|photo|picture|video|frame|clip|media|audio|pixel|patch|fps|sampling|segment|timestamp"
    r"|(?<![a-z])(?:path|file|url|start|end)|^(?:max_tokens|skip_unchanged|split_at_\w+|system|completion)$",
    re.I,
)
_EXAMPLE = "{'role': 'user', 'content': [{'type': 'video', 'path': 'a.mp4'}, {'type': 'text', 'text': 'Describe it.'}]}"


@dataclass(eq=False)
class Attachment:
    """Marks media, since a path and a text are both strings."""

    media: Any  # `Media` or an `Embedding`; None for a part whose media come separately
    kind: str = "video"  # or "image"; only the content says which it really is
    sampling: Sampling = field(default_factory=Sampling)  # the part's own options
    index: int | None = None  # into the row's column

    def apply_rate(self) -> Self:
        """Frames in memory have no rate of their own, so `fps` beside them is their rate."""
        frames = self.media.frames if isinstance(self.media, Clip) and self.media.fps is None else self.media
        if self.sampling.fps and (frames is not self.media or getattr(frames, "ndim", 0) == 4):
            self.media = Clip(frames, self.sampling.fps)
        return self

    @cached_property
    def key(self) -> Hashable:
        """A digest of the content, where that can be had. Otherwise it stands for this attachment alone."""
        if isinstance(self.media, str | PathLike):
            with open_path(fsdecode(self.media)) as file:
                return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload, no-any-return]
        if isinstance(self.media, bytes):
            return hashlib.sha256(self.media).digest()
        return (isinstance(self.media, Source) and self.media.digest) or object()


def _read_source(media: Any) -> Any:
    """Resolves a data: or file: URL, or a cell of `datasets`, whose bytes take precedence over its path."""
    if isinstance(media, Mapping) and media.keys() <= {"bytes", "path"}:
        media = media.get("bytes") or media.get("path")
    if isinstance(media, str) and is_data_url(media):
        return read_data_url(media, "An image or video")
    if isinstance(media, str) and media.startswith("file:///"):
        return unquote(media.removeprefix("file://"), errors="surrogateescape")
    return media


def list_images(images: Any) -> list[Any]:
    """Flattens one image, a batch of them, or lists of these."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) > 3:
        return [image for each in images for image in list_images(each)]
    return [] if images is None else [_read_source(images)]


def list_videos(videos: Any, metadata: Any = None) -> list[Any]:
    """As `list_images`, where a list of frames is one video. transformers' `metadata` gives their rates."""
    if metadata is not None:
        videos = [Clip(each) if hasattr(each, "ndim") else each for each in list_videos(videos)]
        pairs = zip(videos, map(_rate, list_images(metadata)), strict=True)
        return [Clip(each.frames, fps) if isinstance(each, Clip) else each for each, fps in pairs]
    if isinstance(videos, list | tuple) and videos and all(map(_is_still, videos)):
        return [Clip(list_images(videos))]
    if isinstance(videos, list | tuple) or getattr(videos, "ndim", 0) > 4 or hasattr(videos, "iloc"):
        return [video for each in videos for video in list_videos(each)]
    return [] if videos is None else [_read_source(videos)]


def _rate(metadata: Any) -> Any:
    """The rate of the frames that transformers kept of a video."""
    if (indices := metadata.get("frames_indices")) is None or len(indices) < 2:
        return metadata["fps"]
    step = float(indices[-1]) / (len(indices) - 1)
    if not step or any(abs(float(index) - place * step) > 1 for place, index in enumerate(indices)):
        raise ValueError("frames_indices must be evenly spaced from 0. Pass the file, with video_start and video_end.")
    return metadata["fps"] / step


def _is_still(media: Any) -> bool:
    media = _read_source(media)
    if isinstance(media, str | PathLike | bytes):
        with open_media(media, quiet=True) as source:
            return source.is_image
    return isinstance(media, Image.Image) or getattr(media, "ndim", 0) == 3


def _read_video_options(values: Mapping[str, Any]) -> Sampling:
    return Sampling(**{option: values[key] for key, option in _VIDEO_OPTIONS.items() if values.get(key) is not None})


def _check_unused_keys(values: Mapping[str, Any], applied: Collection[str], owner: str, warn: bool = False) -> None:
    """Refuses a key that is not applied, if by its name or its value it could name media or change the frames."""

    def looks_like_media(value: Any) -> bool:
        if isinstance(value, list | tuple | Mapping):
            return any(map(looks_like_media, value.values() if isinstance(value, Mapping) else value[:1]))
        if isinstance(value, str):
            return is_data_url(value) or PurePath(value[-99:]).suffix.lower() in READABLE_SUFFIXES
        return isinstance(value, bytes | PathLike | Image.Image | Clip) or getattr(value, "ndim", 0) > 2

    for key, value in values.items():
        is_empty = value is None or (isinstance(value, list | str) and not value)
        if key not in applied and not is_empty and (_MEDIA_KEY.search(str(key)) or looks_like_media(value)):
            problem = f'A {owner} has "{key}", which is not applied. Remove it, or give it as in {_EXAMPLE}.'
            if not warn:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)


def _read_part(part: Any, allow_bare: bool) -> str | Attachment:
    given = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    kind = given.pop("type", None)
    if kind == "text" and isinstance(given.get("text"), str):
        _check_unused_keys(given, ["text"], "text part")
        return str(given["text"])
    if kind not in _MEDIA_PARTS:
        raise ValueError(f"{part!r:.80} is not a text, image or video part. A message looks like {_EXAMPLE}.")

    if isinstance(given.get(kind), Mapping) and "url" in given[kind]:  # OpenAI's form
        given |= {key: value for key, value in given.pop(kind).items() if value is not None}
    key = next((key for key in (kind, "path", "url") if key in given), None)
    media, sampling = _read_source(given.pop(key, None)), _read_video_options(given)
    if media is None and not allow_bare:
        raise ValueError(f"{part!r:.80} has no media. A message looks like {_EXAMPLE}.")
    if isinstance(media, list | tuple) and kind.startswith("video"):
        media = Clip(list_images(media))
    if given.pop("detail", "auto") != "auto":
        warnings.warn("A part's detail is not applied. Set the size with Sampling(max_patches=...).", stacklevel=2)
    applied = ("index", *(() if isinstance(media, Embedding) else _VIDEO_OPTIONS))
    if unknown := [key for key, value in given.items() if key not in applied and not (key == "text" and value == "")]:
        raise ValueError(f'The {kind} part has "{unknown[0]}", which is not applied. Remove it, or use a Sampling.')
    return Attachment(media, kind.removesuffix("_url"), sampling, given.get("index")).apply_rate()


def _read_message(message: Any, allow_bare: bool) -> Message:
    if isinstance(message, Message):
        return message
    others = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    role, content = others.pop("role", None), others.pop("content", [] if "tool_calls" in others else None)
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise ValueError(f"{message!r:.80} is not a message. One looks like {_EXAMPLE}.")
    _check_unused_keys(others, ("tool_calls", "name", "reasoning", "reasoning_content"), "message")
    if (weight := others.pop("weight", 1)) not in (0, 1):
        raise ValueError(f"A message's weight must be 1, or 0 to leave it out of the loss, not {weight!r}.")
    parts = [content] if isinstance(content, str) else [_read_part(part, allow_bare) for part in content]
    return Message(role, parts, others, is_trained=bool(weight))


def _require_list(conversation: Any) -> Sequence[Any]:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError(f"A conversation is a list of one or more messages, such as [{_EXAMPLE}].")
    return conversation


def _read_messages(messages: Any, allow_bare: bool = False) -> list[Message]:
    return [_read_message(message, allow_bare) for message in _require_list(messages)]


def read_conversations(conversations: Any, allow_bare: bool = False) -> list[list[Message]]:
    """One conversation, which is a list of messages, or a list of them. With `allow_bare`, parts may lack media."""
    batch = [conversations] if isinstance(_require_list(conversations)[0], Mapping) else conversations
    return [_read_messages(messages, allow_bare) for messages in batch]


def read_conversation(messages: Any) -> list[Message]:
    """One conversation that awaits an answer."""
    if (turns := _read_messages(messages))[-1].role == "assistant":
        raise ValueError("The last message is the assistant's, so there is nothing to answer. Add a user's message.")
    return turns


def read_loosely(messages: Any) -> list[Message]:
    """A conversation that another program will answer. Kinds of part that we do not know are read as empty text."""

    def is_known(part: Any) -> bool:
        return not isinstance(part, Mapping) or part.get("type") in ("text", *_MEDIA_PARTS)

    def simplify(message: Any) -> Any:
        if isinstance(content := message.get("content") or "", list):
            content = [part if is_known(part) else {"type": "text", "text": ""} for part in content]
        return {**message, "content": content}

    return _read_messages([simplify(each) if isinstance(each, Mapping) else each for each in _require_list(messages)])


def read_row(row: Any) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the chat template's options of a conversation, or of a row in one of TRL's forms."""
    row = row if isinstance(row, Mapping) else {"messages": row}
    row = {key: value for key, value in row.items() if value is not None}  # Arrow fills in what other rows have

    def read(turns: Any, role: str) -> list[Message]:
        return [Message(role, [turns])] if isinstance(turns, str) else _read_messages(turns, allow_bare=True)

    if "messages" in row:
        messages = _read_messages(row["messages"], allow_bare=True)
    elif row.keys() >= {"prompt", "completion"}:
        messages = [replace(message, is_trained=False) for message in read(row["prompt"], "user")]
        messages += read(row.pop("completion"), "assistant")
    else:
        has = f"It has {list(row)}." if row else "Trainer removes them unless remove_unused_columns=False."
        raise ValueError(f'A row needs "messages", or "prompt" and "completion". {has}')

    _place(messages, "image", list_images(row.pop("image", None)) + list_images(row.pop("images", None)))
    _place(messages, "video", list_videos(row.pop("video", None)) + list_videos(row.pop("videos", None)))
    for each in attachments(messages):
        each.sampling = each.sampling.over(_read_video_options(row))
        each.apply_rate()
    _check_unused_keys(row, _OTHER_COLUMNS, "row", warn=bool(attachments(messages)))

    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    return messages, {"tools": tools or None, **row.get("chat_template_kwargs", {})}


def _place(messages: list[Message], kind: str, media: list[Any]) -> None:
    """Puts a column's media into the parts that have none, or else at its tags in the user's text, or else first."""

    def empty_parts() -> list[Attachment]:
        return [each for each in attachments(messages) if each.kind == kind and each.media is None]

    def split(part: Any) -> list[Any]:
        pieces = re.split(f"(<{kind}>)", part) if isinstance(part, str) else [part]
        return [Attachment(None, kind) if piece == f"<{kind}>" else piece for piece in pieces if piece]

    users = [each for each in messages if each.role == "user"]
    if media and not empty_parts():
        for user in users:
            user.parts = [piece for part in user.parts for piece in split(part)]
    if users and not any(each.kind == kind for each in attachments(messages)):
        users[0].parts = [*(Attachment(None, kind) for _ in media), *users[0].parts]

    places = empty_parts()
    numbers = [turn if place.index is None else place.index for turn, place in enumerate(places)]
    if set(numbers) != set(range(len(media))):
        raise ValueError(f'The row has {len(media)} in its column "{kind}s", and {len(places)} places for them.')
    for place, number in zip(places, numbers, strict=True):
        place.media = media[number]


def attach_all(media: PromptMedia) -> list[Attachment]:
    if isinstance(media, list | tuple):
        return [Attachment(each) for each in media]
    return [] if media is None else [Attachment(media)]


def attachments(messages: Sequence[Message]) -> list[Attachment]:
    return [part for message in messages for part in message.parts if isinstance(part, Attachment)]
