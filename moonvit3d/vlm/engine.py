"""Chat messages for a language model that runs elsewhere, with vLLM's `prompt_embeds` in place of their media."""

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_int
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.encoder import Encoder
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.sampling import Sampling
from moonvit3d.vlm.conversations import read_loosely
from moonvit3d.vlm.conversion import describe_vlm
from moonvit3d.vlm.fitting import Planner
from moonvit3d.vlm.media_encoding import Shown, encode_media
from moonvit3d.vlm.prompts import TOKENS_MARK, Message, PromptTokenizer, map_texts, media_text
from moonvit3d.vlm.selection import FrameChooser
from moonvit3d.vlm.video_lm import VideoLM

BYTES_PER_TOKEN = 3  # English has about 4, and Chinese about 4.5
# Kimi's tokenizer is remote code, so its special tokens are known by their form.
_KIMI_MARKUP_START = re.compile(r"(?=<\|[^\s|]{1,40}\|>|</?think>|\[(?:BOS|EOS|EOT|PAD|UNK)\]).")
_ZERO_WIDTH_SPACE = "\u200b"


def lone_tower_format(name: str, config: MoonViT3DConfig) -> str:
    """The prompt format of an encoder that was saved without its language model. Its projector shows it."""
    if config.projector == "linear":
        return "smolvlm"
    if config.projector == "prenorm_mlp" and config.time_embedding == "sinusoid" and config.frames_per_group > 1:
        return "kimi"  # Kimi-VL, which has single frames, has other marks
    raise CheckpointError(
        f"{name}: belongs to no language model whose prompt format is known. Use Kimi K2.5, SmolVLM or a saved VLM."
    )


class ChatFormat:
    """How one model's prompts hold media. Given an encoder, it never loads the language model's weights."""

    def __init__(self, model: VideoLM | Encoder) -> None:
        self._prompts: PromptTokenizer | None = None
        if isinstance(model, VideoLM):
            self.encoder, self._prompts, self.planner = model.encoder, model.prompts, model.planner
        elif isinstance(model, Encoder) and (name := model.model.identity.source or ""):
            if (checkpoint := open_checkpoint(name, revision=model.model.identity.revision)).is_vlm:
                config, tokenizer, _ = describe_vlm(checkpoint)
                self._prompts = PromptTokenizer(tokenizer, config)
            count = self._prompts.count if self._prompts else self._estimate_tokens
            self.encoder, chooser = model, FrameChooser(device=model.model.device)
            self.planner = Planner(model.config, model.sampling, None, count, chooser, model.decoder)
        else:
            raise ValueError("The prompt format comes from a checkpoint. Pass a VideoLM, or an unchanged Encoder.")
        self._name = self._prompts.format_name if self._prompts else lone_tower_format(name, self.encoder.config)

    def write(self, messages: Sequence[Any], turns: list[Message], shown: Shown) -> list[dict[str, Any]]:
        """`messages`, which were read as `turns`, with embedded parts for their media and no live special token."""
        parts = map(self._write_media, shown.placeholders.values(), shown.tokens)
        written, converted = dict(zip(shown.placeholders, parts, strict=True)), []
        for message, turn in zip(messages, turns, strict=True):
            converted.append(self.neutralise({**message, "content": None} if written.keys() & turn.parts else message))
            if isinstance(message.get("content"), list):
                content = converted[-1]["content"] = list[Any]()
                pairs = zip(message["content"], turn.parts, strict=True)
                for is_media, run in groupby(pairs, key=lambda pair: pair[1] in written):
                    given, read = zip(*run, strict=True)
                    content += [new for each in read for new in written[each]] if is_media else self._inert(list(given))
        return converted

    def neutralise(self, value: Any) -> Any:
        """The engine tokenizes the text, so each special token in it gets a zero-width space."""
        start = self._prompts.markup_start() if self._prompts else _KIMI_MARKUP_START
        return map_texts(value, lambda text: start.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text))

    def _inert(self, parts: list[Any]) -> Any:
        """The engine joins neighbouring parts, which could make a special token of two halves."""
        inert = self.neutralise(parts)
        joined = "".join(str(part.get(part.get("type"), "")) for part in inert)
        return inert if self.neutralise(joined) == joined else [{"type": "text", "text": self.neutralise(joined)}]

    def _write_media(self, media: MediaPlaceholder, tokens: Tensor) -> list[dict[str, str]]:
        ending = "\n" if media.is_image and self._prompts is None else ""  # as K2.5's own template writes an image
        first, *texts = (media_text(self._name, media, TOKENS_MARK) + ending).split(TOKENS_MARK)
        parts = [{"type": "text", "text": first}]
        for group, text in zip(tokens.split(media.tokens_per_group), texts, strict=True):
            torch.save(group.clone(), file := io.BytesIO())  # a view would bring its whole storage
            data = base64.b64encode(file.getbuffer()).decode()
            parts += [{"type": "prompt_embeds", "data": data}, {"type": "text", "text": text}]
        return parts

    def _estimate_tokens(self, messages: Sequence[Message]) -> int:
        """On the high side, for a model whose tokenizer cannot be loaded."""
        return sum(
            len(part.encode(errors="replace")) // BYTES_PER_TOKEN
            if isinstance(part, str)
            else sum(part.tokens_per_group) + len(media_text(self._name, part, "")) // BYTES_PER_TOKEN
            for message in messages
            for part in message.parts
        )


def to_prompt_embeds(
    model: VideoLM | Encoder,
    messages: Sequence[Any],
    *,
    sampling: Sampling | None = None,
    context_length: int | None = None,
    max_new_tokens: int = 128,
) -> list[dict[str, Any]]:
    """Rewrite a conversation for vLLM's chat route: media become `prompt_embeds` parts, and special tokens inert.

    Args:
        model: The encoder of SmolVLM, of Kimi K2.5 or of a saved VLM; or a VLM.
        messages: As for `VideoLM.chat`, and so are `sampling` and the errors.
        context_length: The engine's. With it, a video that is too long gets a token budget, with a warning.
        max_new_tokens: How much of that context to leave for the answer.

    Raises:
        CheckpointError: The model's prompt format is not known.
    """
    chat_format, turns = ChatFormat(model), read_loosely(messages)
    length = None if context_length is None else require_int("context_length", context_length)
    planner = replace(chat_format.planner, context_length=length)
    fit = planner.fit([turns], sampling, require_int("max_new_tokens", max_new_tokens))
    return chat_format.write(messages, turns, encode_media(fit, chat_format.encoder, EmbeddingCache(0)))
