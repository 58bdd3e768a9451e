"""Reads chat messages, in transformers' format or OpenAI's, and the media in them."""

import hashlib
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
VIDEO_OPTIONS = {name: name for name in ("fps", "num_frames", "start_seconds", "end_seconds")}
VIDEO_OPTIONS |= {"nframes": "num_frames", "video_start": "start_seconds", "video_end": "end_seconds"}
_MEDIA_PARTS = ("image", "video", "image_url", "video_url")
_MEDIA_KEY = re.compile(
    r"image|img|photo|picture|video|frame|clip|media|audio|pixel|patch|fps|sampling|segment|timestamp"
    r"|(?<![a-z])(?:path|file|url|start|end)|^(?:max_tokens|skip_unchanged|split_at_\w+|system|completion)$",
    re.I,
)
_EXAMPLE = (
    "{'role': 'user', 'content': [{'type': 'video', 'path': 'a.mp4'}, {'type': 'text', 'text': 'What happens?'}]}"
)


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
    """A data: or file: URL, or a cell of `datasets`, in which bytes come before the path."""
    if isinstance(media, Mapping) and media.keys() <= {"bytes", "path"}:
        media = media.get("bytes") or media.get("path")
    if isinstance(media, str) and is_data_url(media):
        return read_data_url(media, "An image or video")
    if isinstance(media, str) and media.startswith("file:///"):
        return unquote(media.removeprefix("file://"), errors="surrogateescape")
    return media


def list_images(images: Any) -> list[Any]:
    """Of one image, a batch of them, or lists of these."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) > 3:
        return [image for each in images for image in list_images(each)]
    return [] if images is None else [_read_source(images)]


def list_videos(videos: Any, metadata: Any = None) -> list[Any]:
    """As `list_images`, where a list of frames is one video. transformers' `metadata` gives their rates."""
    if metadata is not None:
        rates = list(map(_rate, list_images(metadata)))
        pairs = zip(list_videos(videos), rates, strict=True)
        return [Clip(getattr(each, "frames", each), fps) if _holds_frames(each) else each for each, fps in pairs]
    if isinstance(videos, list | tuple) and videos and all(map(_is_still, videos)):
        return [Clip(list_images(videos))]
    if isinstance(videos, list | tuple) or getattr(videos, "ndim", 0) > 4 or hasattr(videos, "iloc"):
        return [video for each in videos for video in list_videos(each)]
    return [] if videos is None else [_read_source(videos)]


def _rate(metadata: Any) -> Any:
    """Of the frames that were kept."""
    if (indices := metadata.get("frames_indices")) is None or len(indices) < 2:
        return metadata["fps"]
    step = float(indices[-1]) / (len(indices) - 1)
    if not step or any(abs(float(index) - place * step) > 1 for place, index in enumerate(indices)):
        raise ValueError("frames_indices must be evenly spaced from 0. Pass the file, with video_start and video_end.")
    return metadata["fps"] / step


def _holds_frames(video: Any) -> bool:
    return isinstance(video, Clip) or hasattr(video, "ndim")


def _is_still(media: Any) -> bool:
    media = _read_source(media)
    if isinstance(media, str | PathLike | bytes):
        with open_media(media, quiet=True) as source:
            return source.is_image
    return isinstance(media, Image.Image) or getattr(media, "ndim", 0) == 3


def read_video_options(values: Mapping[str, Any]) -> Sampling:
    return Sampling(**{option: values[key] for key, option in VIDEO_OPTIONS.items() if values.get(key) is not None})


def check_unused_keys(values: Mapping[str, Any], applied: Collection[str], owner: str, only_warn: bool = False) -> None:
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
            if not only_warn:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)


def _read_part(part: Any, allow_bare: bool) -> str | Attachment:
    given = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
    kind = given.pop("type", None)
    if kind == "text" and isinstance(given.get("text"), str):
        check_unused_keys(given, ["text"], "text part")
        return str(given["text"])
    if kind not in _MEDIA_PARTS:
        raise ValueError(f"{part!r:.80} is no text, image or video part. A message looks like {_EXAMPLE}.")

    if isinstance(given.get(kind), Mapping) and "url" in given[kind]:  # OpenAI's form
        given |= {key: value for key, value in given.pop(kind).items() if value is not None}
    key = next((key for key in (kind, "path", "url") if key in given), None)
    media, sampling = _read_source(given.pop(key, None)), read_video_options(given)
    if media is None and not allow_bare:
        raise ValueError(f"{part!r:.80} has no media. A message looks like {_EXAMPLE}.")
    if isinstance(media, list | tuple) and kind.startswith("video"):
        media = Clip(list_images(media))
    if given.pop("detail", "auto") != "auto":
        warnings.warn("A part's detail is not applied. Set the size with Sampling(max_patches=...).", stacklevel=2)
    applied = ("index", *(() if isinstance(media, Embedding) else VIDEO_OPTIONS))
    if unknown := [key for key, value in given.items() if key not in applied and not (key == "text" and value == "")]:
        raise ValueError(
            f'A part of type {kind} has "{unknown[0]}", which is not applied. Remove it, or use a Sampling.'
        )
    return Attachment(media, kind.removesuffix("_url"), sampling, given.get("index")).apply_rate()


def _read_message(message: Any, allow_bare: bool) -> Message:
    others = {key: value for key, value in message.items() if value is not None} if isinstance(message, Mapping) else {}
    role, content = others.pop("role", None), others.pop("content", [] if "tool_calls" in others else None)
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise ValueError(f"{message!r:.80} is no message. One looks like {_EXAMPLE}.")
    check_unused_keys(others, ("tool_calls", "name", "reasoning", "reasoning_content"), "message")
    if (weight := others.pop("weight", 1)) not in (0, 1):
        raise ValueError(f"A message's weight must be 1, or 0 to leave it out of the loss, not {weight!r}.")
    parts = [content] if isinstance(content, str) else [_read_part(part, allow_bare) for part in content]
    return Message(role, parts, others, is_trained=bool(weight))


def read_conversations(conversations: Any, allow_bare: bool = False) -> list[list[Message]]:
    """One conversation, which is a list of messages, or a list of them. With `allow_bare`, parts may lack media."""
    if not isinstance(conversations, list | tuple) or not conversations or not all(conversations):
        raise ValueError(f"A conversation is a list of one or more messages, such as [{_EXAMPLE}].")
    batch = [conversations] if isinstance(conversations[0], Mapping) else conversations
    return [[_read_message(message, allow_bare) for message in conversation] for conversation in batch]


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
    return [replace(m, parts=[values[p] if isinstance(p, Attachment) else p for p in m.parts]) for m in messages]
