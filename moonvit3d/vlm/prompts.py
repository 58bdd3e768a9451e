"""From messages to token ids, with placeholders for the visual tokens, in each VLM's own format."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_package
from moonvit3d._utils.text import require_unicode
from moonvit3d.media.schedule import clock
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.vlm.configuration import MoonViT3DVlmConfig

IGNORED_LABEL = -100
_TEMPLATE_SLACK = 8  # tokens by which a template may open a turn differently once it is history
MEDIA_TAG = re.compile("<image>|<video>")  # where media stand in a prompt's text

# A prompt is cut at these marks, and the chunks are tokenized apart. The second is a Unicode noncharacter, which is
# reserved for such use. It is the same in every process, since TRL passes a prompt on as text.
TOKENS_MARK, _SPLIT_MARK = f"\ue000{uuid.uuid4().hex}\ue001", "\ufdd0"
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token or '' if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# vLLM puts a newline between a message's parts, unless it sees a template loop over them.
_JOIN_PARTS = (
    "{% set joined = namespace(messages=[]) %}{% for message in messages %}{% set text %}"
    "{% if message.content is string %}{{ message.content }}"
    "{% elif message.content %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}"
    "{% endset %}{% set joined.messages = joined.messages + [dict(message, content=text)] %}{% endfor %}"
    "{% set messages = joined.messages %}"
)
# An image, and a group of a video. Saved VLMs name these formats, so they must not change.
_FORMATS = {
    "smolvlm": ("<fake_token_around_image><global-img>{}<fake_token_around_image>",) * 2,
    "kimi": tuple(f"<|media_begin|>{kind}<|media_content|>{{}}<|media_end|>" for kind in ("image", "video")),
    "plain": ("Image:{}\n", " Video:{}\n"),  # ordinary text, so that the language model needs no new token
}
# SmolVLM's template puts no space before an image that opens a message.
_SMOLVLM_SPACING = (": <fake_token_around_image>", ":<fake_token_around_image>")


@dataclass
class Message:
    """One turn of a conversation."""

    role: str
    parts: Sequence[Any]  # text and media; by the time it is tokenized, each of the media is a `MediaPlaceholder`
    others: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as `tool_calls`
    is_trained: bool = True  # if it is the assistant's


def substitute(messages: Sequence[Message], values: Mapping[Any, Any]) -> list[Message]:
    """Replaces the media of a conversation."""
    return [replace(m, parts=[p if isinstance(p, str) else values[p] for p in m.parts]) for m in messages]


def media_text(prompt_format: str, media: MediaPlaceholder, tokens_mark: str) -> str:
    """How a prompt holds one image or video. `tokens_mark` stands for each group's tokens."""
    image, group = (each.format(tokens_mark) for each in _FORMATS[prompt_format])
    if media.is_image:
        return image
    if prompt_format != "smolvlm":
        return "".join(clock(seconds) + group for seconds in media.start_seconds)

    require_package("num2words", "transformers", "SmolVLM's video prompt")
    from num2words import num2words

    count, duration = num2words(len(media.start_seconds)), timedelta(seconds=int(media.end_seconds))
    frames = "".join(f"\nFrame from {int(s) // 60:02d}:{int(s) % 60:02d}:{group}" for s in media.start_seconds)
    return f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"


def common_prefix(sequences: Sequence[Sequence[int]]) -> int:
    shortest = min(map(len, sequences))
    return next((i for i in range(shortest) if any(ids[i] != sequences[0][i] for ids in sequences)), shortest)


class PromptTokenizer:
    """Applies a chat template and a prompt format. Special tokens in a user's text stay text."""

    def __init__(self, tokenizer: Any, config: MoonViT3DVlmConfig) -> None:
        self.tokenizer, self.format_name, self.image_token_id = tokenizer, config.prompt_format, config.image_token_id
        self._stop_ids = config.end_of_turn_ids or []
        self._markup: dict[tuple[int, bool], re.Pattern[str]] = {}

    def markup_start(self, role: str = "user") -> re.Pattern[str]:
        """Finds the first character of each token that must stay text. The assistant may write such as `<think>`."""
        added, is_assistant = self.tokenizer.added_tokens_decoder.values(), role == "assistant"
        if (key := (len(added), is_assistant)) not in self._markup:
            shape = r"<\|.+\|>" if is_assistant else r"[<\[].+[>\]]"
            tokens = {t.content for t in added if t.special or re.fullmatch(shape, t.content)}
            escaped = [re.escape(token) for token in tokens | set(self.tokenizer.all_special_tokens) if len(token) > 1]
            self._markup[key] = re.compile(f"(?={'|'.join(escaped) or '(?!)'}).", re.DOTALL)
        return self._markup[key]

    @property
    def chat_template(self) -> str:
        return str(self.tokenizer.get_chat_template()) if self.tokenizer.chat_template else _PLAIN_TEMPLATE

    def render(self, messages: Sequence[Message], chat_template: str | None = None, **options: Any) -> str:
        """The prompt's text, with a tag for each of the media. The assistant's turn is opened unless it speaks last."""
        markup = {role: self.markup_start(role) for role in {"user", *(each.role for each in messages)}}
        options = _escape({name: value for name, value in options.items() if value is not None}, markup["user"])
        options.setdefault(
            "add_generation_prompt", messages[-1].role != "assistant" and not options.get("continue_final_message")
        )
        template = chat_template or (None if self.tokenizer.chat_template else _PLAIN_TEMPLATE)
        apply = partial(self.tokenizer.apply_chat_template, chat_template=template, tokenize=False)
        # A template for several modalities loops over a message's parts, and so drops a plain string.
        wants_parts = "probe" not in apply([{"role": "user", "content": "probe"}])
        turns = []
        for message in messages:
            text = _content(message.parts, markup[message.role])
            content = [{"type": "text", "text": text}] if wants_parts else text
            turns.append(_escape({"role": message.role, **message.others}, markup["user"]) | {"content": content})
        return str(apply(turns, **options))

    def encode(self, text: str, media: Sequence[MediaPlaceholder]) -> list[int]:
        """The token ids of a prompt's text, in which each tag becomes the marks and visual tokens of one input."""
        text, *rest = MEDIA_TAG.split(text)
        if len(rest) != len(media):
            raise ValueError("The chat template drops or repeats a message that holds media. Put media in user turns.")
        for each, following in zip(media, rest, strict=True):
            text += media_text(self.format_name, each, TOKENS_MARK) + following
        if self.format_name == "smolvlm":
            text = text.replace(*_SMOLVLM_SPACING)

        chunks = re.split(f"({TOKENS_MARK}|{_SPLIT_MARK})", text)
        encoded = self.tokenizer(chunks[::2], add_special_tokens=False, verbose=False)["input_ids"]
        ids, counts = list(encoded[0]), (count for each in media for count in each.tokens_per_group)
        for mark, text_ids in zip(chunks[1::2], encoded[1:], strict=True):
            ids += [self.image_token_id] * (next(counts) if mark == TOKENS_MARK else 0) + text_ids
        return ids

    def tokenize(self, messages: Sequence[Message], *, reply: str | None = None, **options: Any) -> list[int]:
        """`render`, then `encode`. The assistant's turn begins with `reply`."""
        text = self.render(messages, **options)
        if reply:
            text += ("" if text[-1].isspace() else " ") + _escape(reply, self.markup_start())
        return self.encode(text, [part for m in messages for part in m.parts if isinstance(part, MediaPlaceholder)])

    def count(self, messages: Sequence[Message], **options: Any) -> int:
        return len(self.tokenize(messages, **options))

    def label(self, messages: Sequence[Message], **options: Any) -> tuple[list[int], list[int]]:
        """Token ids and labels. Each of the assistant's turns is labelled, with the token that closes it."""
        options |= {"add_generation_prompt": None, "continue_final_message": None}
        opened: dict[str, Any] = options | {"add_generation_prompt": True}
        ids = self.tokenize(messages, **options)
        labels, end = [IGNORED_LABEL] * len(ids), 0
        for turn in (k for k in range(1, len(messages)) if messages[k].role == "assistant" and messages[k].is_trained):
            prompt = self.tokenize(messages[:turn], **opened)
            if (start := common_prefix([ids, prompt])) < len(prompt) - _TEMPLATE_SLACK:
                raise ValueError("The chat template rewrites earlier turns. Train on one answer at a time.")
            stops = (place + 1 for place in range(start, len(ids)) if ids[place] in self._stop_ids)
            end = min(next(stops, len(ids)), self.count(messages[: turn + 1], **options))
            labels[start:end] = ids[start:end]
        if not end:
            raise ValueError("A conversation to train on needs an answer: a message whose role is 'assistant'.")
        end = len(ids) if self.image_token_id in ids[end:] else end  # what follows the last answer is never generated
        return ids[:end], labels[:end]

    def pad(self, rows: Sequence[list[int]], columns: Mapping[str, Any], length: int, side: str) -> dict[str, Any]:
        """`input_ids`, `attention_mask` and other columns. A tokenizer's `pad` needs a pad token, and skips labels."""

        def padded(row: list[int], value: int) -> list[int]:
            gap = [value] * (length - len(row))
            return gap + row if side == "left" else row + gap

        fillers = {"input_ids": self.tokenizer.pad_token_id or 0, "labels": IGNORED_LABEL}
        columns = {"input_ids": rows, "attention_mask": [[1] * len(ids) for ids in rows], **columns}
        return {name: [padded(row, fillers.get(name, 0)) for row in each] for name, each in columns.items()}

    def inputs(self, rows: Sequence[list[int]], tokens: Sequence[Tensor], **columns: Any) -> dict[str, Any]:
        """The model's arguments for prompts whose media are encoded already."""
        padded = self.pad(rows, columns, max(map(len, rows)), "left")
        inputs = {name: torch.tensor(each) for name, each in padded.items()}
        return inputs | ({"visual_tokens": torch.cat(list(tokens))} if tokens else {})

    def engine_template(self) -> str:
        """A chat template that gives `tokenize`'s prompt from messages whose media are marks and embedded parts."""
        template = self.chat_template
        if self.format_name == "smolvlm":
            template = f"{{% filter replace{_SMOLVLM_SPACING!r} %}}{template}{{% endfilter %}}"
        return f"{_JOIN_PARTS}{template}"


def _content(parts: Sequence[Any], markup_start: re.Pattern[str]) -> str:
    return "".join(
        _escape("".join(run), markup_start) if is_text else "".join(f"<{getattr(m, 'kind', 'video')}>" for m in run)
        for is_text, run in groupby(parts, key=lambda part: isinstance(part, str))
    )


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to every text in nested lists and dicts."""
    if isinstance(value, Mapping):
        return {map_texts(key, change): map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _escape(value: Any, markup_start: re.Pattern[str]) -> Any:
    """Splits each special token and tag, in any text inside, after its first character, so that it stays text."""

    def split(text: str) -> str:
        require_unicode(text)
        return MEDIA_TAG.sub(lambda tag: f"<{_SPLIT_MARK}{tag[0][1:]}", markup_start.sub(rf"\g<0>{_SPLIT_MARK}", text))

    return map_texts(value, split)


def splice(text_embeddings: Tensor, placeholder_mask: Tensor, tokens: Tensor | Sequence[Tensor]) -> Tensor:
    """Give a copy of the text embeddings with visual tokens in place of the placeholders. Gradients reach both.

    Args:
        text_embeddings: (batch, length, width).
        placeholder_mask: bool (batch, length), true where a visual token belongs.
        tokens: (count, width), in reading order over the whole batch, or one such tensor per row.

    Raises:
        ValueError: The mask's shape, or the number or width of the tokens, does not fit.
    """
    mask, (*shape, width) = placeholder_mask.to(text_embeddings.device), text_embeddings.shape
    if mask.dtype != torch.bool or list(mask.shape) != shape:
        raise ValueError(f"placeholder_mask must be bool of shape {shape}, not {mask.dtype} {list(mask.shape)}.")
    if not isinstance(tokens, Tensor) or tokens.ndim == 3:
        if (per_row := mask.sum(-1).tolist()) != (counts := [len(row) for row in tokens]):
            raise ValueError(f"The rows have {per_row} placeholders, but {counts} visual tokens.")
        tokens = torch.cat(list(tokens))
    if tokens.shape[1:] != (width,):
        raise ValueError(f"The tokens are {list(tokens.shape)}, but the text's width is {width}. Check the projector.")
    if (places := int(mask.sum())) != len(tokens):
        raise ValueError(f"The text has {places} placeholders, but there are {len(tokens)} visual tokens.")
    return text_embeddings.masked_scatter(mask[..., None], tokens.to(text_embeddings))
