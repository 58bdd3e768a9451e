"""The default objective: a frozen language model answers questions about the media."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d.evaluation import Accuracy
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model.loading import resolve_dtype
from moonvit3d.preprocess.packing import PackInput
from moonvit3d.sampling import Sampling, record_training, resolve_sampling, shows_single_frames
from moonvit3d.training.checkpoint import RunIdentity, identify_run, settle_sampling, weights_digest
from moonvit3d.training.conversations import Conversation, read_conversations_file
from moonvit3d.training.data import Sample, check_lines
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.stages import CachedStage, Encoded, LiveStage, autocast
from moonvit3d.vlm import VideoLM, load_language_model
from moonvit3d.vlm.conversations import Attachment
from moonvit3d.vlm.fitting import View
from moonvit3d.vlm.prompts import IGNORED_LABEL, substitute

Labelled = tuple[list[int], list[int]]  # token ids and labels


def answer_loss(vlm: VideoLM, rows: Sequence[Labelled], tokens: Tensor) -> tuple[Tensor, list[bool]]:
    """The cross-entropy summed over all labels, and for each row whether every labelled token is the likeliest."""
    inputs = vlm.prompts.inputs([ids[:-1] for ids, _ in rows], [tokens], labels=[labels[1:] for _, labels in rows])
    labels = inputs.pop("labels")
    positions = (labels != IGNORED_LABEL).any(0).nonzero()[:, 0]  # few, since the rows are padded on the left
    logits = vlm.model.logits_at(inputs, positions)
    labels = labels[:, positions].to(logits.device)
    is_right = ((logits.argmax(2) == labels) | (labels == IGNORED_LABEL)).all(1).tolist()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), is_right


class AnswerObjective:
    """Cross-entropy on the assistant's turns."""

    def __init__(self, options: Options, device: torch.device, resumed: RunIdentity | None) -> None:
        self.examples = read_conversations_file(options.data)
        self._options, self._device, self._dtype = options, device, resolve_dtype(options.dtype, device)
        self._vlm, fingerprint = self._load()
        self._vlm.language_model.requires_grad_(False)
        model = self._vlm.encoder.model

        if not resumed and options.merge not in (Options.merge, model.config.merge_size):
            raise ValueError(f"--merge needs --lm. The projector of {options.model} has another merge size.")
        sampling = settle_sampling(options, model, resumed)
        self._vlm.model.configure_vision(model.config)
        self._plan(sampling.over(self._vlm.sampling))
        self.stage = (LiveStage if options.train == "tower" else CachedStage)(model, "tokens", self._dtype, options)

        lines = [example.describe() for example in self.examples]
        media = [path for example in self.examples for path in example.files]
        frozen = weights_digest(self._vlm.language_model.parameters())
        self.run = identify_run(options, model.config, fingerprint, lines, media, language_model_weights=frozen)

    def inputs(self, sample: Sample) -> list[PackInput]:
        views = self._views[sample.number][sample.is_budgeted]
        return [PackInput(each.media, view.sampling, view.samples) for each, view in views.items()]

    def compute_gradients(self, samples: list[Sample], encoded: Encoded) -> tuple[float, list[bool]]:
        """The loss is the mean over all answer tokens of the global batch, however that is split up.

        An answer is right if each of its tokens is the likeliest, so that greedy decoding would give it.
        """
        ranks, prompts, tokens = Ranks(), self._vlm.prompts, encoded.values
        rows, unused = [], iter(encoded.placeholders)
        for number, is_budgeted in ranks.share(samples):
            example, views = self.examples[number], self._views[number][is_budgeted]
            placeholders = {each: next(unused) for each in views}
            placeholders |= {each: view.placeholder for each, view in views.items() if view.samples}  # chosen frames
            rows.append(prompts.label(substitute(example.messages, placeholders), **example.template))
        answer_tokens = sum(ranks.all_gather(sum(len(labels) - labels.count(IGNORED_LABEL) for _, labels in rows)))

        total, used, is_right = 0.0, 0, list[bool]()
        size = max(1, math.ceil(len(rows) / self._options.gradient_accumulation))
        for first in range(0, len(rows), size):
            count = sum(ids.count(prompts.image_token_id) for ids, _ in rows[first : first + size])
            with autocast(self._device, self._dtype):
                summed, results = answer_loss(self._vlm, rows[first : first + size], tokens[used : used + count])
            if count:
                (summed / answer_tokens * ranks.world_size).backward()  # gradients are averaged over the ranks
            total, used, is_right = total + summed.item() / answer_tokens, used + count, is_right + results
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
        frames_apart = encoder.config.frames_apart
        vlm = VideoLM.attach(encoder, language_model, tokenizer, merge=options.merge, frames_apart=frames_apart)
        return vlm, encoder.model.identity.fingerprint

    def _plan(self, sampling: Sampling) -> None:
        """Chooses every sample's frames as the VLM's processor does, and stores that sampling in the VLM."""
        vlm, budget = self._vlm, self._options.toggle_tokens
        samplings = [sampling, *([Sampling(max_tokens=budget).over(sampling)] if budget else [])]

        def fit(_line: int, example: Conversation) -> list[dict[Attachment, View]]:
            planner = replace(vlm.planner, count_tokens=partial(vlm.prompts.count, **example.template))
            fits = [planner.fit([example.messages], each, 0).views for each in samplings]
            placeholders = {each: view.placeholder for each, view in fits[0].items()}
            planner.check_length([example.messages], placeholders, 0)
            vlm.prompts.label(substitute(example.messages, placeholders), **example.template)  # it must have an answer
            return fits

        # For each example: at index 0 its free views, and at index 1 those under Toggle's budget.
        self._views = check_lines(self._options.data, ((each.line, each) for each in self.examples), fit)
        plans = (view.input_plan for fits in self._views for view in fits[0].values() if view.input_plan)
        config = vlm.encoder.config
        saw_groups = not shows_single_frames(sampling, config) and any(max(each.grids())[0] > 1 for each in plans)
        vlm.model.configure_vision(record_training(config, resolve_sampling(sampling, config), saw_groups=saw_groups))
        vlm.sampling = replace(sampling, frames_apart=None, start_seconds=None, end_seconds=None)
