"""From messages to token ids, with placeholders for the visual tokens, in each VLM's own format."""

import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_package
from moonvit3d._utils.text import require_unicode
from moonvit3d.media.schedule import clock
from moonvit3d.preprocess import MediaPlaceholder

IGNORED_LABEL = -100
_TEMPLATE_SLACK = 8  # tokens by which a template may open a turn differently once it is history
PLACEHOLDER = -1  # in place of a token id, so that no text can produce one

# Marks that pass through the chat template. The text is cut at each, and the chunks are tokenized apart.
_TOKENS_MARK, _SPLIT_MARK = (f"\ue000{uuid.uuid4().hex}\ue001" for _ in range(2))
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
# SmolVLM's template puts no space before an image that opens a message.
_SMOLVLM_SPACING = (": <fake_token_around_image>", ":<fake_token_around_image>")


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: str
    parts: Sequence[Any]  # text and media; by the time it is tokenized, each of the media is a `MediaPlaceholder`


# Each takes the text that stands for one group's tokens. Saved VLMs name these, so what they write must not change.
def _smolvlm(media: MediaPlaceholder, tokens_mark: str) -> str:
    """A group takes the place of one frame in SmolVLM's own prompt."""
    picture = f"<fake_token_around_image><global-img>{tokens_mark}<fake_token_around_image>"
    if media.is_image:
        return picture

    require_package("num2words", "transformers", "SmolVLM's video prompt")
    from num2words import num2words

    count, duration = num2words(len(media.start_seconds)), timedelta(seconds=int(media.end_seconds))
    frames = "".join(f"\nFrame from {int(s) // 60:02d}:{int(s) % 60:02d}:{picture}" for s in media.start_seconds)
    return f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"


def _kimi(media: MediaPlaceholder, tokens_mark: str) -> str:
    if media.is_image:
        return f"<|media_begin|>image<|media_content|>{tokens_mark}<|media_end|>"
    return "".join(
        f"{clock(s)}<|media_begin|>video<|media_content|>{tokens_mark}<|media_end|>" for s in media.start_seconds
    )


def _plain(media: MediaPlaceholder, tokens_mark: str) -> str:
    """Ordinary text, so that the language model needs no new token."""
    if media.is_image:
        return f"Image:{tokens_mark}\n"
    return "".join(f"{clock(s)} Video:{tokens_mark}\n" for s in media.start_seconds)


FORMATS: dict[str, Callable[[MediaPlaceholder, str], str]] = {"smolvlm": _smolvlm, "kimi": _kimi, "plain": _plain}


def common_prefix(sequences: Sequence[Sequence[int]]) -> int:
    shortest = min(map(len, sequences))
    return next((i for i in range(shortest) if any(ids[i] != sequences[0][i] for ids in sequences)), shortest)


class PromptTokenizer:
    """Applies a chat template and one of `FORMATS`. Special tokens in a user's text stay text."""

    def __init__(self, tokenizer: Any, format_name: str, stop_ids: Sequence[int]) -> None:
        self.tokenizer, self.format_name, self._stop_ids = tokenizer, format_name, stop_ids
        added = tokenizer.added_tokens_decoder.values()
        markup = {t.content for t in added if t.special or re.fullmatch(r"[<\[].+[>\]]", t.content)}
        markup = {token for token in markup | set(tokenizer.all_special_tokens) if len(token) > 1}
        self.markup_start = re.compile(f"(?={'|'.join(map(re.escape, markup)) or '(?!)'}).", re.DOTALL)

    def tokenize(
        self, messages: Sequence[Message], *, reply: str | None = None, open_turn: bool | None = None
    ) -> list[int]:
        """Token ids, with `PLACEHOLDER` for each visual token.

        The assistant's turn is opened, by default unless it speaks last, and begins with `reply`.
        """
        open_turn = messages[-1].role != "assistant" if open_turn is None else open_turn
        text = self.tokenizer.apply_chat_template(
            [{"role": message.role, "content": self._content(message.parts)} for message in messages],
            chat_template=None if self.tokenizer.chat_template else _PLAIN_TEMPLATE,
            add_generation_prompt=open_turn,
            tokenize=False,
        )
        if reply:
            text += ("" if text[-1].isspace() else " ") + self._escape_special_tokens(reply)
        if self.format_name == "smolvlm":
            text = text.replace(*_SMOLVLM_SPACING)

        counts = [
            n for m in messages for part in m.parts if isinstance(part, MediaPlaceholder) for n in part.tokens_per_group
        ]
        if text.count(_TOKENS_MARK) != len(counts):
            raise ValueError("The chat template drops or repeats a message that holds media. Put media in user turns.")

        chunks = re.split(f"({_TOKENS_MARK}|{_SPLIT_MARK})", text)
        encoded = self.tokenizer(chunks[::2], add_special_tokens=False, verbose=False)["input_ids"]
        ids, remaining = list(encoded[0]), iter(counts)
        for mark, following in zip(chunks[1::2], encoded[1:], strict=True):
            ids += [PLACEHOLDER] * (next(remaining) if mark == _TOKENS_MARK else 0) + following
        return ids

    def count(self, messages: Sequence[Message]) -> int:
        return len(self.tokenize(messages))

    def label(self, messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """Token ids and labels. Each of the assistant's turns is labelled, with the token that closes it."""
        ids = self.tokenize(messages)
        labels, end = [IGNORED_LABEL] * len(ids), 0
        for turn in [turn for turn, message in enumerate(messages) if message.role == "assistant" and turn]:
            prompt = self.tokenize(messages[:turn], open_turn=True)
            if (start := common_prefix([ids, prompt])) < len(prompt) - _TEMPLATE_SLACK:
                raise ValueError("The chat template rewrites earlier turns. Train on one answer at a time.")
            stops = (place + 1 for place in range(start, len(ids)) if ids[place] in self._stop_ids)
            end = min(next(stops, len(ids)), len(self.tokenize(messages[: turn + 1])))
            labels[start:end] = ids[start:end]
        if not end:
            raise ValueError("A conversation to train on needs an answer: a message whose role is 'assistant'.")
        return ids[:end], labels[:end]  # what follows the last answer is never generated

    def pad(
        self, rows: Sequence[list[int]], labels: Sequence[list[int]] | None = None, *, on_left: bool = True
    ) -> dict[str, Tensor]:
        """The model's arguments for these prompts, but for the media."""
        length, filler = max(map(len, rows)), self.tokenizer.pad_token_id or 0

        def padded(rows: Sequence[list[int]], value: int) -> Tensor:
            gaps = ([value] * (length - len(row)) for row in rows)
            return torch.tensor([gap + row if on_left else row + gap for row, gap in zip(rows, gaps, strict=True)])

        ids = padded(rows, filler)
        inputs = {"input_ids": ids.where(ids != PLACEHOLDER, filler), "visual_mask": ids == PLACEHOLDER}
        inputs["attention_mask"] = padded([[1] * len(row) for row in rows], 0)
        return inputs | ({"labels": padded(labels, IGNORED_LABEL)} if labels else {})

    def inputs(self, rows: Sequence[list[int]], tokens: Sequence[Tensor]) -> dict[str, Tensor]:
        """As `pad`, with the visual tokens of media that are encoded already."""
        return self.pad(rows) | ({"visual_tokens": torch.cat(list(tokens))} if tokens else {})

    def show(self, ids: Sequence[int]) -> str:
        """The prompt as text, for reading."""
        runs = ((is_visual, list(run)) for is_visual, run in groupby(ids, key=lambda token: token == PLACEHOLDER))
        return "".join(f"<{len(run)} tokens>" if is_visual else self.tokenizer.decode(run) for is_visual, run in runs)

    def engine_template(self) -> str:
        """A chat template that gives `tokenize`'s prompt from messages whose media are marks and embedded parts."""
        template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else _PLAIN_TEMPLATE
        if self.format_name == "smolvlm":
            template = f"{{% filter replace{_SMOLVLM_SPACING!r} %}}{template}{{% endfilter %}}"
        return f"{_JOIN_PARTS}{template}"

    def _content(self, parts: Sequence[Any]) -> str:
        content = ""
        for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
            if is_text:
                content += self._escape_special_tokens("".join(run))
            else:
                content += "".join(FORMATS[self.format_name](media, _TOKENS_MARK) for media in run)
        return content

    def _escape_special_tokens(self, text: str) -> str:
        """A split after the first character of each special token keeps the tokenizer from seeing it."""
        require_unicode(text)
        return self.markup_start.sub(lambda first: first[0] + _SPLIT_MARK, text)
