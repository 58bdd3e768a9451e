"""From messages to token ids, with placeholders for the visual tokens."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from moonvit3d._utils.text import require_unicode
from moonvit3d.vlm.prompt_formats import FORMATS, MediaPlaceholder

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


def common_prefix(sequences: Sequence[Sequence[int]]) -> int:
    """Measure how far sequences agree.

    Args:
        sequences: One or more lists of token ids.

    Returns:
        The length of their longest common prefix.
    """
    shortest = min(map(len, sequences))
    return next((i for i in range(shortest) if any(ids[i] != sequences[0][i] for ids in sequences)), shortest)


class PromptTokenizer:
    """Applies a chat template and a media format. Special tokens in a user's text stay text.

    Args:
        tokenizer: A transformers tokenizer.
        format_name: A key of `FORMATS`.
    """

    def __init__(self, tokenizer: Any, format_name: str) -> None:
        self._tokenizer, self.format_name = tokenizer, format_name
        added = tokenizer.added_tokens_decoder.values()
        markup = {t.content for t in added if t.special or re.fullmatch(r"[<\[].+[>\]]", t.content)}
        markup = {token for token in markup | set(tokenizer.all_special_tokens) if len(token) > 1}
        self._markup_start = re.compile(f"(?={'|'.join(map(re.escape, markup)) or '(?!)'}).", re.DOTALL)

    def tokenize(self, messages: Sequence[Message], *, reply: str | None = None) -> list[int]:
        """Tokenize a conversation. Unless the assistant speaks last, the prompt opens its turn.

        Args:
            messages: Their parts are texts and `MediaPlaceholder`s.
            reply: How the assistant's turn begins.

        Returns:
            Token ids, with `PLACEHOLDER` for each visual token.

        Raises:
            ValueError: A text is not valid Unicode, or the template drops or repeats media.
        """
        open_turn = messages[-1].role != "assistant"
        text = self._tokenizer.apply_chat_template(
            [{"role": message.role, "content": self._content(message.parts)} for message in messages],
            chat_template=None if self._tokenizer.chat_template else _PLAIN_TEMPLATE,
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
        encoded = self._tokenizer(chunks[::2], add_special_tokens=False, verbose=False)["input_ids"]
        ids, remaining = list(encoded[0]), iter(counts)
        for mark, following in zip(chunks[1::2], encoded[1:], strict=True):
            ids += [PLACEHOLDER] * (next(remaining) if mark == _TOKENS_MARK else 0) + following
        return ids

    def count(self, messages: Sequence[Message]) -> int:
        """Measure a conversation.

        Args:
            messages: As for `tokenize`.

        Returns:
            The length of its prompt, in tokens.
        """
        return len(self.tokenize(messages))

    def engine_template(self) -> str:
        """Write a chat template for an engine.

        Returns:
            One that gives `tokenize`'s prompt from messages whose media are already marks and embedded parts.
        """
        template = self._tokenizer.get_chat_template() if self._tokenizer.chat_template else _PLAIN_TEMPLATE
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
        return self._markup_start.sub(lambda first: first[0] + _SPLIT_MARK, text)
