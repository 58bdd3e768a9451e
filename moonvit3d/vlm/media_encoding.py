"""Encodes the media of a prompt, within the language model's context."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from typing import Any

from torch import Tensor

from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.speed import TYPICAL_EFFICIENCY, matmul_rate
from moonvit3d.media import Media
from moonvit3d.sampling import Sampling, resolve_sampling
from moonvit3d.vlm.conversations import Attachment, attachments, substitute
from moonvit3d.vlm.fitting import Fit, fit_to_context, with_cpu_patch_limit
from moonvit3d.vlm.prompt_formats import MediaPlaceholder
from moonvit3d.vlm.prompts import Message


@dataclass(frozen=True)
class MediaEncoder:
    """Turns the media of conversations into placeholders and visual tokens.

    Attributes:
        encoder: Encodes what is not an `Embedding` yet.
        context_length: The language model's, or None for no limit.
        count_tokens: Measures a prompt.
        knows_only_frames: The VLM never learned from groups, so moving frames stay apart where they fit.
        language_model: For the time estimate. None if it runs elsewhere.
        recent: Holds what earlier turns encoded.
    """

    encoder: Encoder
    context_length: int | None
    count_tokens: Callable[[Sequence[Message]], int]
    knows_only_frames: bool = False
    language_model: Any = None
    recent: EmbeddingCache | None = None

    def fit(self, conversations: list[list[Message]], sampling: Sampling, answer_tokens: int) -> Fit:
        """Plan what `encode` does with these arguments."""
        return fit_to_context(
            self.encoder.model,
            attachments(conversations[0]),
            sampling,
            partial(self._prompt_length, conversations),
            self._limit(answer_tokens),
            knows_only_frames=self.knows_only_frames,
            decoder=self.encoder.decoder,
        )

    def encode(
        self, conversations: list[list[Message]], sampling: Sampling, answer_tokens: int, progress: bool
    ) -> tuple[dict[Attachment, MediaPlaceholder], list[Tensor]]:
        """Encode the media that the conversations share, once.

        Args:
            conversations: One or more, all with the same media.
            sampling: What the caller asked for. A token budget is added if the prompt needs one.
            answer_tokens: How much context the longest conversation must leave.
            progress: Whether to print a time estimate and a progress bar on stderr.

        Returns:
            The placeholder of each input, and the inputs' visual tokens in order.

        Raises:
            ValueError: The prompt cannot fit, or an `Embedding` is from another model or method, or has no tokens.
            MediaError: An input cannot be read.
        """
        inputs, model, limit = attachments(conversations[0]), self.encoder.model, self._limit(answer_tokens)
        for each in inputs:
            if isinstance(each.media, Embedding):
                self._check_embedding(each.media, sampling)
        if inputs and all(_has_other_sampling(each.media, sampling) for each in inputs):
            warnings.warn(f"{sampling} has no effect on an Embedding. Pass the video or image itself.", stacklevel=4)

        fit = self.fit(conversations, sampling, answer_tokens)
        if progress:
            self._print_time_estimate(fit)

        unplanned = with_cpu_patch_limit(model, sampling, is_image=False)
        embeddings = {each: self._embed(each.media, fit.samplings.get(each, unplanned), progress) for each in inputs}
        placeholders = {each: MediaPlaceholder.of(embedding) for each, embedding in embeddings.items()}
        if limit is not None and (length := self._prompt_length(conversations, placeholders)) > limit:
            raise ValueError(
                f"The prompt is {length:,} tokens, and the language model has room for {limit:,} beside its answer. "
                "Shorten the text, or encode the media with Sampling(max_tokens=...)."
            )
        return placeholders, [each.tokens for each in embeddings.values() if each.tokens is not None]

    def _limit(self, answer_tokens: int) -> int | None:
        return None if self.context_length is None else self.context_length - answer_tokens

    def _prompt_length(
        self, conversations: list[list[Message]], placeholders: Mapping[Attachment, MediaPlaceholder]
    ) -> int:
        return max(self.count_tokens(substitute(messages, placeholders)) for messages in conversations)

    def _embed(self, media: "Media | Embedding", sampling: Sampling, progress: bool) -> Embedding:
        if isinstance(media, Embedding):
            return media
        if self.recent:
            return self.recent.encode(self.encoder, media, sampling, progress)
        return self.encoder.encode([media], sampling, progress=progress)[0]

    def _check_embedding(self, embedding: Embedding, sampling: Sampling) -> None:
        model = self.encoder.model
        if embedding.model.fingerprint != model.identity.fingerprint:
            raise ValueError(
                f"This Embedding comes from another model, {embedding.model}, not {model.identity}. "
                "Use vlm.encoder.encode."
            )
        if embedding.tokens is None:
            raise ValueError(
                "This Embedding has no tokens. Encode the input again, without tokens=False or --no-tokens."
            )
        group_size = sampling.frames_per_group or embedding.sampling.frames_per_group
        wants_groups = group_size or sampling.frames_apart is False
        blurs_motion = embedding.grid_thw[:, 0].max() > 1 and not embedding.sampling.split_at_motion
        if self.knows_only_frames and blurs_motion and not wants_groups:
            raise ValueError(
                f"This Embedding pools groups of frames, which {model.identity} never learned to read. Pass the video "
                "itself, or embed it again with split_at_motion=True (--split-at-motion)."
            )
        # Tokens do not depend on how vectors are pooled.
        method = resolve_sampling(sampling, model).method._replace(pool_time_first=embedding.method.pool_time_first)
        embedding.require_method(method, str(model.identity))

    def _print_time_estimate(self, fit: Fit) -> None:
        tower, language_model = self.encoder.model, self.language_model
        prefill_flops = 2 * language_model.num_parameters(exclude_embeddings=True) * fit.prompt_tokens
        rate = cache(matmul_rate)  # the two may differ in device and dtype
        seconds = fit.encoder_flops / rate(tower.device, tower.dtype)
        seconds += prefill_flops / rate(language_model.device, language_model.dtype)
        wait = timedelta(seconds=max(1, round(seconds / TYPICAL_EFFICIENCY)))
        caveat = "; less if little moves" if fit.is_upper_bound else ""
        print(
            f"Expect about {wait} before the answer begins ({fit.prompt_tokens:,} tokens of prompt{caveat}).",
            file=sys.stderr,
        )


def _has_other_sampling(media: "Media | Embedding", sampling: Sampling) -> bool:
    return isinstance(media, Embedding) and not media.was_sampled_with(sampling)
