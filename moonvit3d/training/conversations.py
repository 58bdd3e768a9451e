"""The training file for answers. It is apart from `data.py`, since only this needs transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from moonvit3d._utils.files import listed_path
from moonvit3d.training.data import media_names, read_json_lines, require_text, verify_media
from moonvit3d.vlm.conversations import Attachment, read_conversations
from moonvit3d.vlm.prompts import Message


@dataclass(frozen=True)
class Conversation:
    """One line of the training file for answers. The parts of its messages are texts and absolute paths."""

    line: int
    messages: list[Message]

    @property
    def media(self) -> list[Path]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Path)]

    def with_media(self, values: Iterator[Any]) -> list[Message]:
        """The messages, with the next value in place of each path."""
        return [Message(m.role, [next(values) if isinstance(p, Path) else p for p in m.parts]) for m in self.messages]

    def describe(self) -> list[Any]:
        """Its texts and its media's base names. Checkpoints hold a digest of this."""
        match self.messages:
            case [Message("user", [*media, str(question)]), Message("assistant", [str(answer)])] if media == self.media:
                return [question, answer, [path.name for path in media]]
        return [[m.role, [[p.name] if isinstance(p, Path) else p for p in m.parts]] for m in self.messages]


def read_conversations_file(path: Path) -> list[Conversation]:
    """Checks every JSON line, with `messages` or with `question`, `answer` and `media`, and opens every media file."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ValueError(f"{path}: a table of labels or captions needs --objective retrieval.")
    locate = cache(lambda name: verify_media(listed_path(name, path.absolute().parent)))

    def locate_part(part: str | Attachment) -> str | Path:
        if isinstance(part, Attachment) and not isinstance(part.media, str):
            raise ValueError("needs each image and video as a path.")
        return part if isinstance(part, str) else locate(str(part.media))

    def parse(number: int, values: dict[str, Any]) -> Conversation:
        if "messages" in values:
            (messages,) = read_conversations([values["messages"]])
            return Conversation(number, [Message(each.role, list(map(locate_part, each.parts))) for each in messages])
        if "text" in values and "question" not in values:
            raise ValueError('has "text" and no "question". For such pairs, add --objective retrieval.')
        question, answer = require_text(values, "question"), require_text(values, "answer")
        asked = Message("user", [*map(locate, media_names(values)), question])
        return Conversation(number, [asked, Message("assistant", [answer])])

    samples = read_json_lines(path, '{"question": ..., "answer": ..., "media": ...}', parse)
    if not any(sample.media for sample in samples):
        raise ValueError(f'{path}: no line has "media", so there is nothing to train the encoder on.')
    return samples
