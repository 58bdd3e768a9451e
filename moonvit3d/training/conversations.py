"""The training file for answers. Unlike `data.py`, this module needs transformers."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from moonvit3d._utils.files import listed_path
from moonvit3d.media import Clip
from moonvit3d.training.data import media_files, media_names, read_json_lines, require_text, verify_media
from moonvit3d.vlm.conversations import MEDIA_COLUMNS, Attachment, attachments, read_row
from moonvit3d.vlm.prompts import Message


@dataclass(frozen=True)
class Conversation:
    """One line of the training file for answers. Its media are absolute paths, or clips of them."""

    line: int
    messages: list[Message]
    template: dict[str, Any]  # options of the chat template

    @property
    def files(self) -> list[Path]:
        return [path for each in attachments(self.messages) for path in media_files(each.media)]

    def describe(self) -> list[Any]:
        """Its texts, options and media's base names. Checkpoints hold a digest of this."""

        def describe_part(part: str | Attachment) -> Any:
            if isinstance(part, str):
                return part
            return [path.name for path in media_files(part.media)] + list(part.sampling.to_dict().items())

        turns = [[message.role, list(map(describe_part, message.parts))] for message in self.messages]
        options: list[Any] = [self.template] * any(self.template.values())
        options += [turn for turn, each in enumerate(self.messages) if each.role == "assistant" and not each.is_trained]
        match turns:  # one question and its answer keep the form that earlier checkpoints hashed
            case [["user", [*media, str(question)]], ["assistant", [str(answer)]]]:
                if all(isinstance(each, list) for each in media):
                    return [question, answer, [name for each in media for name in each], *options]
        return turns + options


def read_conversations_file(path: Path) -> list[Conversation]:
    """Checks every JSON line, which is a row as `Trainer`'s collator takes it, and opens every media file."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ValueError(f"{path}: a table of labels or captions needs --objective retrieval.")

    @cache
    def locate_file(name: str) -> Path:
        return verify_media(listed_path(name, path.absolute().parent))

    def locate(media: Any) -> Any:
        """Makes every path absolute, also in a list of inputs or of frames."""
        if isinstance(media, list):
            return list(map(locate, media))
        if isinstance(media, Clip):
            return Clip(locate(media.frames), media.fps)
        media = media.get("path") if isinstance(media, dict) and not media.get("bytes") else media
        if not isinstance(media, str | Path):
            raise ValueError("needs each image and video as a path.")
        return locate_file(str(media))

    def parse(number: int, values: dict[str, Any]) -> Conversation:
        if not values.keys() & {"messages", "prompt"}:
            if "text" in values and "question" not in values:
                raise ValueError('has "text" and no "question". For such pairs, add --objective retrieval.')
            parts = [{"type": "video", "path": name} for name in media_names(values, MEDIA_COLUMNS)]
            parts.append({"type": "text", "text": require_text(values, "question")})
            answer = require_text(values, "answer")
            values = {key: each for key, each in values.items() if key not in ("question", "answer", "media")}
            values["messages"] = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
        messages, template = read_row(values | {key: locate(values[key]) for key in MEDIA_COLUMNS if values.get(key)})
        for each in attachments(messages):
            each.media = locate(each.media)
        return Conversation(number, messages, template)

    samples = read_json_lines(path, '{"question": ..., "answer": ..., "media": ...}', parse)
    if not any(sample.files for sample in samples):
        raise ValueError(f'{path}: no line has "media", so there is nothing to train the encoder on.')
    return samples
