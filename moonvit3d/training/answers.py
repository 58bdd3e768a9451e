"""The default objective: a frozen language model answers questions about the media."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from moonvit3d.evaluation import Score
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model.placement import resolve_dtype
from moonvit3d.sampling import record_training
from moonvit3d.training.data import Sample, check_lines, plan_media
from moonvit3d.training.feed import Batch
from moonvit3d.training.identity import identify_run, settle_sampling, weights_digest
from moonvit3d.training.objective import TowerStage, autocast
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.state import RunIdentity
from moonvit3d.training.towers import CachedTokens, TrainedTokens
from moonvit3d.vlm import AnswerLoss, MediaPlaceholder, VideoLM, load_language_model


class AnswerObjective:
    """Cross-entropy on the answers. `Objective` describes its members.

    Args:
        options: The run's options.
        samples: The whole data set.
        device: This rank's device.
        ranks: The process group.
        resumed: The checkpoint's run, if there is one.

    Raises:
        ValueError: A sample does not fit the context or the budget.
        CheckpointError: A model cannot be loaded.
    """

    def __init__(
        self,
        options: Options,
        samples: list[Sample],
        device: torch.device,
        ranks: Ranks,
        resumed: RunIdentity | None,
    ) -> None:
        self._options, self._samples, self._ranks, self._device = options, samples, ranks, device
        self._dtype = resolve_dtype(options.dtype, device)
        self._vlm, fingerprint = self._load()
        self._vlm.language_model.requires_grad_(False)
        self._loss = AnswerLoss(self._vlm)
        model = self._vlm.encoder.model

        self.media: Sequence[Sequence[Path]] = [sample.media for sample in samples]
        self.sampling = settle_sampling(options, model, resumed)
        # Also after single frames it needs a record, or its projector would pass for one that learned from groups.
        config = replace(model.config, trained_on_groups=model.attends_jointly)
        model.config = record_training(config, self.sampling, saw_groups=self._check_lengths() > 1)
        self.tower: TowerStage = (
            TrainedTokens(model, self.sampling, options.workers)
            if options.train == "tower"
            else CachedTokens(model, self._dtype, options.cache, ranks)
        )

        lines = [[sample.question, sample.answer, [path.name for path in sample.media]] for sample in samples]
        frozen = {"language_model_weights": weights_digest(self._vlm.language_model.parameters())}
        self.run = identify_run(options, lines, self.media, frozen, fingerprint, model.config, self.sampling, ranks)

    def compute_gradients(self, batch: Batch, loaded: Any) -> tuple[float, list[bool]]:
        """The loss is the mean over all answer tokens of the global batch, however that is split up.

        An answer is right if each of its tokens is the likeliest, so that greedy decoding would give it.
        """
        ranks, own = self._ranks, [self._samples[index] for index in batch.own_samples]
        with autocast(self._device, self._dtype):
            placeholders, tokens = self.tower.forward(loaded)
        unused = iter(placeholders)
        examples = [self._loss.tokenize(list(islice(unused, len(s.media))), s.question, s.answer) for s in own]
        answer_tokens = sum(ranks.all_gather(sum(example.answer_tokens for example in examples)))

        total, used, is_right = 0.0, 0, list[bool]()
        size = max(1, math.ceil(len(examples) / self._options.gradient_accumulation))
        for first in range(0, len(examples), size):
            micro_batch = examples[first : first + size]
            count = sum(example.visual_tokens for example in micro_batch)
            with autocast(self._device, self._dtype):
                loss = self._loss(micro_batch, tokens[used : used + count], is_right.extend) / answer_tokens
            if count:
                (loss * ranks.world_size).backward()  # gradients are averaged over the ranks
            total, used = total + loss.item(), used + count
        self.tower.backward()
        return total, is_right

    def score_held_out(self) -> dict[str, Score]:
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
        vlm = VideoLM.attach(encoder, language_model, tokenizer, merge=options.merge)
        return vlm, encoder.model.identity.fingerprint

    def _check_lengths(self) -> int:
        """Also gives the most frames that any group has."""
        frames = [1]
        config, sampling, context = self._vlm.encoder.config, self.sampling, self._loss.context_length

        @cache
        def planned(path: Path) -> MediaPlaceholder:
            input_plan = plan_media(path, config, sampling, self._options.toggle_tokens)
            frames.append(max(input_plan.grids())[0])
            return MediaPlaceholder.planned(input_plan, config, one_frame_per_group=sampling.splits_groups)

        def check(_line: int, sample: Sample) -> None:
            media = [planned(path) for path in sample.media]
            length = len(self._loss.tokenize(media, sample.question, sample.answer).ids)
            if context is not None and length > context:
                raise ValueError(f"is {length:,} tokens, and the language model takes {context:,}. Set --max-tokens.")

        check_lines(self._options.data, ((sample.line, sample) for sample in self._samples), check)
        return max(frames)
