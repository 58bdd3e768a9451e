"""Encodes the media of a prompt as they were planned, and keeps recent tokens for follow-ups."""

import sys
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonvit3d._utils.console import progress_bar
from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Job
from moonvit3d.inference.pipeline import embed_all
from moonvit3d.inference.planning import TYPICAL_EFFICIENCY, matmul_rate
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import MediaPlaceholder, cost
from moonvit3d.sampling import Sampling, resolve_sampling, shows_single_frames
from moonvit3d.vlm.conversations import Attachment, attachments
from moonvit3d.vlm.fitting import Fit, Planner, View
from moonvit3d.vlm.prompts import Message


class Shown(NamedTuple):
    """The media of a prompt, encoded, in reading order."""

    placeholders: dict[Attachment, MediaPlaceholder]
    tokens: list[Tensor]
    fit: Fit


class PendingMedia:
    """What a fit needs encoded. The caller runs `jobs`, which are what the cache lacks, and gives the results."""

    def __init__(self, fit: Fit, model: MoonViT3D, recent: EmbeddingCache) -> None:
        self._fit, self._recent = fit, recent
        self._keys: dict[Attachment, list[Any]] = {}
        self._known: dict[Hashable, Embedding] = {}
        self._missing: list[list[Any]] = []  # for each job
        self.jobs: list[Job] = []
        self.flops = self.cache_hits = 0
        for each, view in fit.views.items():
            if isinstance(each.media, Embedding):
                self._keys[each], self._known[each] = [each], each.media
            else:
                self._add(each, view, model)

    def _add(self, each: Attachment, view: View, model: MoonViT3D) -> None:
        # A follow-up leaves a smaller budget. Budgets that give the same frames and size share a key.
        whole = each.key, model.identity, model.dtype, view.input_plan, replace(view.sampling, max_tokens=None)
        self._keys[each] = keys = [(whole, sample) for sample in view.samples or [None]]
        self._known |= {key: embedding for key in keys if (embedding := self._recent.get(key))}
        waiting = {key for own in self._missing for key in own}
        if not (missing := [key for key in keys if key not in self._known and key not in waiting]):
            self.cache_hits += 1
            return
        samples = view.samples and [sample for _, sample in missing if sample is not None]
        self._missing.append(list(missing))
        self.jobs.append(Job(each.media, view.sampling, samples, keep_tokens=True))
        if view.input_plan and samples:
            self.flops += len(samples) * cost.group_flops(model.config, (1, *view.input_plan.geometry[2:]))
        elif view.input_plan:
            self.flops += view.input_plan.flops(model.config, bool(view.sampling.frames_apart))

    def finish(self, results: Sequence[Embedding]) -> Shown:
        for keys, job, embedding in zip(self._missing, self.jobs, results, strict=True):
            pieces = [embedding] if job.samples is None else _split_groups(embedding)
            for key, piece in zip(keys, pieces, strict=True):
                self._known[key] = piece
                if isinstance(key[0][0], bytes):  # what has no digest cannot be recognised later
                    self._recent.put(key, piece)

        placeholders, tokens = {}, []
        for each, view in self._fit.views.items():
            pieces = [self._known[key] for key in self._keys[each]]
            placeholders[each] = view.placeholder if view.samples else MediaPlaceholder.of(pieces[0])
            tokens.append(torch.cat([piece.tokens for piece in pieces if piece.tokens is not None]))
        return Shown(placeholders, tokens, self._fit)


def _split_groups(embedding: Embedding) -> list[Embedding]:
    assert embedding.tokens is not None
    names = ("vectors", "start_seconds", "end_seconds", "grid_thw", "tokens_per_group")
    return [
        replace(embedding, tokens=tokens.clone(), **{name: getattr(embedding, name)[[group]] for name in names})
        for group, tokens in enumerate(embedding.tokens.split(embedding.tokens_per_group.tolist()))
    ]


@dataclass(frozen=True)
class MediaEncoder:
    """Plans and encodes in this process."""

    encoder: Encoder
    planner: Planner
    recent: EmbeddingCache  # what earlier turns encoded
    language_model: Any = None  # for the time estimate; None if it runs elsewhere

    def show(
        self, conversations: list[list[Message]], sampling: Sampling, answer_tokens: int, progress: bool = False
    ) -> Shown:
        """As `Planner.fit`, and then `encode`."""
        self.check_embeddings(attachments(conversations[0]), sampling)
        shown = self.encode(self.planner.fit(conversations, sampling, answer_tokens, progress), progress)
        self.planner.check_length(conversations, shown.placeholders, answer_tokens)
        return shown

    def encode(self, fit: Fit, progress: bool) -> Shown:
        """With `progress`, it prints a time estimate and a progress bar on stderr."""
        encoder = self.encoder
        work = PendingMedia(fit, encoder.model, self.recent)
        if progress:
            self._print_time_estimate(fit, work.flops)
        with progress_bar("Encoding", work.flops or None, show=progress and bool(work.jobs)) as advance:
            embeddings = embed_all(
                encoder.model, work.jobs, decoder=encoder.decoder, workers=encoder.workers, advance=advance
            )
        return work.finish(embeddings)

    def check_embeddings(self, inputs: Sequence[Attachment], sampling: Sampling) -> None:
        embeddings = [each.media for each in inputs if isinstance(each.media, Embedding)]
        for embedding in embeddings:
            self._check_embedding(embedding, sampling)
        if inputs and len(inputs) == sum(not each.was_sampled_with(sampling) for each in embeddings):
            warnings.warn(f"{sampling} has no effect on an Embedding. Pass the video or image itself.", stacklevel=4)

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
        sampling, made = sampling.over(self.planner.sampling), embedding.sampling
        asked_for_groups = made.frames_per_group or made.max_tokens
        blurs_motion = embedding.grid_thw[:, 0].max() > 1 and not made.split_at_motion
        if shows_single_frames(sampling, model.config) and blurs_motion and not asked_for_groups:
            raise ValueError(
                f"This Embedding pools groups of frames, which {model.identity} never learned to read. Pass the video "
                "itself, or embed it again."
            )
        frames_apart = resolve_sampling(sampling, model.config).frames_apart
        if embedding.method.frames_apart != frames_apart and embedding.grid_thw[:, 0].max() > 1:
            raise ValueError(
                f"This Embedding was made with frames_apart={not frames_apart}, and {model.identity} reads tokens "
                f"that are made with frames_apart={frames_apart}. Pass the video itself, or embed it again."
            )

    def _print_time_estimate(self, fit: Fit, encoder_flops: int) -> None:
        tower, language_model = self.encoder.model, self.language_model
        prefill_flops = 2 * language_model.num_parameters(exclude_embeddings=True) * fit.prompt_tokens
        seconds = encoder_flops / matmul_rate(tower.device, tower.dtype)
        seconds += prefill_flops / matmul_rate(tower.device, language_model.dtype)
        wait = timedelta(seconds=max(1, round(seconds / TYPICAL_EFFICIENCY)))
        is_upper_bound = any(view.sampling.content_aware for view in fit.views.values())
        caveat = "; less if little moves" if is_upper_bound else ""
        print(
            f"Expect about {wait} before the answer begins ({fit.prompt_tokens:,} tokens of prompt{caveat}).",
            file=sys.stderr,
        )
