"""Encodes the media of a prompt, within the language model's context."""

import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from torch import Tensor

from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.speed import TYPICAL_EFFICIENCY, matmul_rate
from moonvit3d.media import Media
from moonvit3d.sampling import Sampling
from moonvit3d.vlm.causal_lm import CausalLM
from moonvit3d.vlm.conversations import Attachment, attachments, substitute
from moonvit3d.vlm.fitting import Fit, fit_to_context, with_cpu_patch_limit
from moonvit3d.vlm.prompt_formats import MediaPlaceholder
from moonvit3d.vlm.prompts import Message, PromptTokenizer


@dataclass(frozen=True)
class MediaEncoder:
    """Turns the media of conversations into placeholders and visual tokens.

    Attributes:
        encoder: Encodes what is not an `Embedding` yet.
        causal_lm: Sets the context length.
        tokenizer: Measures the prompt.
        knows_only_frames: The VLM never learned from groups, so moving frames stay apart where they fit.
    """

    encoder: Encoder
    causal_lm: CausalLM
    tokenizer: PromptTokenizer
    knows_only_frames: bool = False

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
            ValueError: The prompt cannot fit, or an `Embedding` is from another model or has no tokens.
            MediaError: An input cannot be read.
        """
        inputs, model, context = attachments(conversations[0]), self.encoder.model, self.causal_lm.context_length
        limit = None if context is None else context - answer_tokens
        if sampling.to_dict() and inputs and all(_has_other_sampling(each.media, sampling) for each in inputs):
            warnings.warn(f"{sampling} has no effect on an Embedding. Pass the video or image itself.", stacklevel=4)

        def prompt_length(placeholders: Mapping[Attachment, MediaPlaceholder]) -> int:
            return max(len(self.tokenizer.tokenize(substitute(messages, placeholders))) for messages in conversations)

        fit = fit_to_context(
            model,
            inputs,
            sampling,
            prompt_length,
            limit,
            knows_only_frames=self.knows_only_frames,
            decoder=self.encoder.decoder,
        )
        if progress:
            self._print_time_estimate(fit)

        unplanned = with_cpu_patch_limit(model, sampling, is_image=False)
        embeddings = {each: self._embed(each.media, fit.samplings.get(each, unplanned), progress) for each in inputs}
        placeholders = {each: MediaPlaceholder.of(embedding) for each, embedding in embeddings.items()}
        if limit is not None and (length := prompt_length(placeholders)) > limit:
            raise ValueError(
                f"The prompt is {length:,} tokens, and the language model has room for {limit:,} beside its answer. "
                "Shorten the text, or encode the media with Sampling(max_tokens=...)."
            )
        return placeholders, [each.tokens for each in embeddings.values() if each.tokens is not None]

    def _embed(self, media: "Media | Embedding", sampling: Sampling, progress: bool) -> Embedding:
        if not isinstance(media, Embedding):
            return self.encoder.encode([media], sampling, progress=progress)[0]
        if media.model.fingerprint != (own := self.encoder.model.identity).fingerprint:
            raise ValueError(
                f"This Embedding comes from another model, {media.model}, not {own}. Use vlm.encoder.encode."
            )
        if media.tokens is None:
            raise ValueError(
                "This Embedding has no tokens. Encode the input again, without tokens=False or --no-tokens."
            )
        return media

    def _print_time_estimate(self, fit: Fit) -> None:
        tower, language_model = self.encoder.model, self.causal_lm.model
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
    return isinstance(media, Embedding) and media.sampling != sampling
