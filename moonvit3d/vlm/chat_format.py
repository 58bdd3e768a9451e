"""Chat messages for a language model that runs elsewhere, with vLLM's `prompt_embeds` in place of their media."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_int
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.inference.encoder import Encoder
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm import language_files
from moonvit3d.vlm.conversations import attachments, read_loosely
from moonvit3d.vlm.media_encoding import MediaEncoder
from moonvit3d.vlm.prompt_formats import FORMATS, MediaPlaceholder
from moonvit3d.vlm.prompts import Message, PromptTokenizer
from moonvit3d.vlm.video_lm import VideoLM

Messages = Sequence[Mapping[str, Any]]
_TOKENS_MARK = "\0"
_BYTES_PER_TOKEN = 3  # English has about 4, and Chinese about 4.5


class ChatFormat:
    """How one model's prompts hold media. It never loads the language model's weights.

    Args:
        model: A VLM; or the encoder of SmolVLM, of Kimi K2.5 or of a saved VLM.

    Raises:
        CheckpointError: The encoder belongs to no language model whose format is known.
    """

    def __init__(self, model: VideoLM | Encoder) -> None:
        self._tokenizer: PromptTokenizer | None
        if isinstance(model, VideoLM):
            self._encoder, self._tokenizer = model.encoder, model._prompt_tokenizer
            self._name, self._only_frames = self._tokenizer.format_name, model._knows_only_frames()
            return
        if not isinstance(model, Encoder) or (identity := model.model.identity).source is None:
            raise ValueError("The prompt format is that of a checkpoint. Pass a VideoLM, or an Encoder as it loaded.")

        self._encoder, checkpoint = model, open_checkpoint(identity.source, revision=identity.revision)
        self._name = language_files.read_prompt_format(checkpoint, model.config)
        self._only_frames = language_files.knows_only_frames(checkpoint)
        tokenizer = language_files.load_vlm_tokenizer(checkpoint)
        self._tokenizer = None if tokenizer is None else PromptTokenizer(tokenizer, self._name)

    def choose_samplings(
        self, messages: Messages, sampling: Sampling, *, context_length: int | None, answer_tokens: int
    ) -> list[Sampling]:
        """Choose the frames and sizes that `VideoLM.ask` would, without encoding.

        Args:
            messages: A conversation whose media can be opened again.
            sampling: What the caller asked for. A token budget is added, with a warning, if the prompt needs one.
            context_length: The language model's, or None for no limit.
            answer_tokens: How much of it to leave.

        Returns:
            The sampling of each image and video, in reading order.

        Raises:
            ValueError: A message is malformed, or the prompt cannot fit.
            MediaError: An input cannot be opened.
        """
        turns = read_loosely(messages)
        fit = self._media_encoder(context_length).fit([turns], sampling, answer_tokens)
        return [fit.samplings[each] for each in attachments(turns)]

    def convert(
        self, messages: Messages, sampling: Sampling, *, context_length: int | None = None, answer_tokens: int = 0
    ) -> list[dict[str, Any]]:
        """As `to_prompt_embeds`, which documents it."""
        turns = read_loosely(messages)
        if not attachments(turns):
            return [dict(message) for message in messages]
        placeholders, tokens = self._media_encoder(context_length).encode([turns], sampling, answer_tokens, False)
        written = dict(zip(placeholders, map(self._write, placeholders.values(), tokens), strict=True))

        converted = [dict(message) for message in messages]
        for message, turn in zip(converted, turns, strict=True):
            if attachments([turn]):
                pairs = zip(message["content"], turn.parts, strict=True)
                message["content"] = [new for part, read in pairs for new in written.get(read, [part])]
        return converted

    def _write(self, media: MediaPlaceholder, tokens: Tensor) -> list[dict[str, str]]:
        first, *texts = FORMATS[self._name](media, _TOKENS_MARK).split(_TOKENS_MARK)
        parts = [{"type": "text", "text": first}]
        for group, text in zip(tokens.split(media.tokens_per_group), texts, strict=True):
            torch.save(group.clone(), file := io.BytesIO())  # a view would bring its whole storage
            parts.append({"type": "prompt_embeds", "data": base64.b64encode(file.getbuffer()).decode()})
            parts.append({"type": "text", "text": text})
        return parts

    def _media_encoder(self, context_length: int | None) -> MediaEncoder:
        count = self._count_tokens if context_length else lambda _: 0
        return MediaEncoder(self._encoder, context_length, count, self._only_frames)

    def _count_tokens(self, messages: Sequence[Message]) -> int:
        """Exact with a tokenizer. Kimi's is remote code, so there it is an estimate on the high side."""
        if self._tokenizer:
            return self._tokenizer.count(messages)
        return sum(
            len(part.encode(errors="replace")) // _BYTES_PER_TOKEN
            if isinstance(part, str)
            else sum(part.tokens_per_group) + len(FORMATS[self._name](part, "")) // _BYTES_PER_TOKEN
            for message in messages
            for part in message.parts
        )


def to_prompt_embeds(
    model: VideoLM | Encoder,
    messages: Messages,
    *,
    sampling: Sampling | None = None,
    context_length: int | None = None,
    max_new_tokens: int = 128,
) -> list[dict[str, Any]]:
    """Turn each image and video of a conversation into timestamps, marks and vLLM's `prompt_embeds` parts.

    Args:
        model: The encoder of SmolVLM, of Kimi K2.5 or of a saved VLM; or a VLM.
        messages: In OpenAI's or transformers' chat format. Media are local files, `data:` URLs or `Embedding`s.
        sampling: Which frames are used, and how large.
        context_length: The engine's. With it, a video that is too long gets a token budget, with a warning.
        max_new_tokens: How much of that context to leave for the answer.

    Returns:
        New messages for vLLM's chat route. All but the media is as it was.

    Raises:
        CheckpointError: The model's prompt format is not known.
        ValueError: A message is malformed, or the prompt cannot fit.
        MediaError: An input cannot be read.
    """
    return ChatFormat(model).convert(
        messages,
        sampling_or_default(sampling),
        context_length=None if context_length is None else require_int("context_length", context_length),
        answer_tokens=require_int("max_new_tokens", max_new_tokens),
    )
