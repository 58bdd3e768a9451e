"""The default objective: a frozen language model answers questions about the media."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d.evaluation import Accuracy
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model.loading import resolve_dtype
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.sampling import record_training
from moonvit3d.training.checkpoint import RunIdentity, identify_run, settle_sampling, weights_digest
from moonvit3d.training.conversations import Conversation
from moonvit3d.training.data import check_lines, plan_media
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.stages import CachedStage, Forward, LiveStage, Minibatch, autocast
from moonvit3d.vlm import VideoLM, load_language_model
from moonvit3d.vlm.prompts import IGNORED_LABEL, PLACEHOLDER

Labelled = tuple[list[int], list[int]]  # token ids and labels


def answer_loss(vlm: VideoLM, rows: Sequence[Labelled], tokens: Tensor) -> tuple[Tensor, list[bool]]:
    """The cross-entropy summed over all labels, and for each row whether every labelled token is the likeliest."""
    inputs = vlm.prompts.pad([ids[:-1] for ids, _ in rows], [labels[1:] for _, labels in rows])
    labels = inputs.pop("labels")
    positions = (labels != IGNORED_LABEL).any(0).nonzero()[:, 0]  # rows end together, so there are few
    logits = vlm.model.logits_at(inputs | {"visual_tokens": tokens}, positions)
    labels = labels[:, positions].to(logits.device)
    is_right = ((logits.argmax(2) == labels) | (labels == IGNORED_LABEL)).all(1).tolist()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), is_right


class AnswerObjective:
    """Cross-entropy on the assistant's turns."""

    def __init__(
        self,
        options: Options,
        samples: list[Conversation],
        device: torch.device,
        ranks: Ranks,
        resumed: RunIdentity | None,
    ) -> None:
        self._options, self._samples, self._ranks, self._device = options, samples, ranks, device
        self._dtype = resolve_dtype(options.dtype, device)
        self._vlm, fingerprint = self._load()
        self._vlm.language_model.requires_grad_(False)
        model = self._vlm.encoder.model

        self.media: Sequence[Sequence[Path]] = [sample.media for sample in samples]
        self.sampling = settle_sampling(options, model, resumed)
        self.sampling = replace(self.sampling, split_at_motion=options.sampling.split_at_motion)
        model.config = record_training(model.config, self.sampling, saw_groups=self._check_lengths() > 1)
        self.sampling = replace(self.sampling, frames_apart=model.config.frames_apart)
        self.stage = (
            LiveStage(model, "tokens", self.sampling, options.workers)
            if options.train == "tower"
            else CachedStage(model, "tokens", self._dtype, options.cache, ranks)
        )

        lines = [sample.describe() for sample in samples]
        frozen = {"language_model_weights": weights_digest(self._vlm.language_model.parameters())}
        self.run = identify_run(options, lines, self.media, frozen, fingerprint, model.config, ranks)

    def compute_gradients(self, batch: Minibatch, forward: Forward) -> tuple[float, list[bool]]:
        """The loss is the mean over all answer tokens of the global batch, however that is split up.

        An answer is right if each of its tokens is the likeliest, so that greedy decoding would give it.
        """
        ranks, own = self._ranks, [self._samples[index] for index in batch.own_samples]
        with autocast(self._device, self._dtype):
            placeholders, tokens = forward()
        unused = iter(placeholders)
        rows = [self._vlm.prompts.label(sample.with_media(unused)) for sample in own]
        answer_tokens = sum(ranks.all_gather(sum(len(labels) - labels.count(IGNORED_LABEL) for _, labels in rows)))

        total, used, is_right = 0.0, 0, list[bool]()
        size = max(1, math.ceil(len(rows) / self._options.gradient_accumulation))
        for first in range(0, len(rows), size):
            count = sum(ids.count(PLACEHOLDER) for ids, _ in rows[first : first + size])
            with autocast(self._device, self._dtype):
                summed, results = answer_loss(self._vlm, rows[first : first + size], tokens[used : used + count])
            if count:
                (summed / answer_tokens * ranks.world_size).backward()  # gradients are averaged over the ranks
            total, used, is_right = total + summed.item() / answer_tokens, used + count, is_right + results
        self.stage.backward()
        return total, is_right

    def score_held_out(self) -> dict[str, Accuracy]:
        return {}

    def save(self, folder: Path) -> None:
        self._vlm.save_pretrained(folder)

    def _load(self) -> tuple[VideoLM, str]:
        """The VLM, and the fingerprint of the model that training starts from."""
        options = self._options
        if options.lm is None:
            vlm = VideoLM.from_pretrained(options.model, device=self._device, dtype=torch.float32)
            return vlm, vlm.encoder.model.identity.fingerprint
        encoder = Encoder.from_pretrained(options.model, device=self._device, dtype=torch.float32)
        language_model, tokenizer = load_language_model(options.lm, device=self._device, dtype=self._dtype)
        torch.manual_seed(options.seed)  # every rank draws the same projector
        vlm = VideoLM.attach(
            encoder, language_model, tokenizer, merge=options.merge, frames_apart=encoder.config.frames_apart
        )
        return vlm, encoder.model.identity.fingerprint

    def _check_lengths(self) -> int:
        """Also gives the most frames that any group has."""
        frames = [1]
        config, sampling, context = self._vlm.encoder.config, self.sampling, self._vlm.context_length

        @cache
        def planned(path: Path) -> MediaPlaceholder:
            input_plan = plan_media(path, config, sampling, self._options.toggle_tokens)
            frames.append(max(input_plan.grids())[0])
            return MediaPlaceholder.planned(input_plan, config, one_frame_per_group=sampling.splits_groups)

        def check(_line: int, sample: Conversation) -> None:
            length = len(self._vlm.prompts.label(sample.with_media(map(planned, sample.media)))[0])
            if context is not None and length > context:
                raise ValueError(f"is {length:,} tokens, and the language model takes {context:,}. Set --max-tokens.")

        check_lines(self._options.data, ((sample.line, sample) for sample in self._samples), check)
        return max(frames)
