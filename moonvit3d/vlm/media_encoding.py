"""Encodes the media of a prompt as they were planned, and keeps recent tokens for follow-ups."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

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
from moonvit3d.sampling import Sampling, shows_single_frames
from moonvit3d.vlm.conversations import Attachment
from moonvit3d.vlm.fitting import Fit, Placeholders, View


class Shown:
    """The media of a prompt. `jobs` encode what the cache lacks; the caller runs them, and then calls `finish`."""

    def __init__(self, fit: Fit, model: MoonViT3D, recent: EmbeddingCache) -> None:
        self.fit, self._recent = fit, recent
        self.placeholders: Placeholders = {}  # these two are in reading order
        self.tokens: list[Tensor] = []
        self._keys: dict[Attachment, list[Any]] = {}  # one for a whole input, or one for each chosen frame
        self._known: dict[Hashable, Embedding] = {}
        self._missing: list[Any] = []  # the keys that the jobs will fill, in order
        self.jobs: list[Job] = []
        self.flops = self.cache_hits = 0
        for each, view in fit.views.items():
            if isinstance(each.media, Embedding):
                _check_embedding(each.media, view.sampling, model)
                self._keys[each], self._known[each] = [each], each.media
            else:
                self._add(each, view, model)

    def _add(self, each: Attachment, view: View, model: MoonViT3D) -> None:
        # A follow-up leaves a smaller budget. Budgets that give the same frames and size share a key.
        whole = each.key, model.identity, model.dtype, view.input_plan, replace(view.sampling, max_tokens=None)
        self._keys[each] = keys = [(whole, sample) for sample in view.samples or [None]]
        self._known |= {key: embedding for key in keys if (embedding := self._recent.get(key))}
        if not (missing := [key for key in keys if key not in self._known and key not in self._missing]):
            self.cache_hits += 1
            return
        samples = view.samples and [sample for _, sample in missing if sample is not None]
        self._missing += missing
        self.jobs.append(Job(each.media, view.sampling, samples, keep_tokens=True))
        if view.input_plan and samples:
            self.flops += len(samples) * cost.group_flops(model.config, (1, *view.input_plan.geometry[2:]))
        elif view.input_plan:
            self.flops += view.input_plan.flops(model.config, bool(view.sampling.frames_apart))

    def finish(self, results: Sequence[Embedding]) -> Self:
        pieces: list[Embedding] = []
        for job, embedding in zip(self.jobs, results, strict=True):
            pieces += [embedding] if job.samples is None else _split_groups(embedding)
        for key, piece in zip(self._missing, pieces, strict=True):
            self._known[key] = piece
            if isinstance(key[0][0], bytes):  # an input without a digest could not be recognised later
                self._recent.put(key, piece)

        for each, view in self.fit.views.items():
            pieces = [self._known[key] for key in self._keys[each]]
            self.placeholders[each] = view.placeholder if view.samples else MediaPlaceholder.of(pieces[0])
            self.tokens.append(torch.cat([piece.tokens for piece in pieces if piece.tokens is not None]))
        return self


def encode_media(fit: Fit, encoder: Encoder, recent: EmbeddingCache, progress_of: Any = None) -> Shown:
    """Encode in this process. `progress_of` is a language model; with it, the expected wait and a bar are printed."""
    tower, progress = encoder.model, progress_of is not None
    shown = Shown(fit, tower, recent)
    if progress:
        length = fit.length({})
        prefill_flops = 2 * progress_of.num_parameters(exclude_embeddings=True) * length
        seconds = shown.flops / matmul_rate(tower.device, tower.dtype, tower.identity_tracker.quantize)
        seconds += prefill_flops / matmul_rate(tower.device, progress_of.dtype, None)
        wait = timedelta(seconds=max(1, round(seconds / TYPICAL_EFFICIENCY)))
        caveat = "; less if little moves" if any(view.sampling.content_aware for view in fit.views.values()) else ""
        print(f"Expect about {wait} before the answer begins ({length:,} tokens of prompt{caveat}).", file=sys.stderr)
    with progress_bar("Encoding", shown.flops or None, show=progress and bool(shown.jobs)) as advance:
        results = embed_all(tower, shown.jobs, decoder=encoder.decoder, workers=encoder.workers, advance=advance)
    fit.planner.check_length(fit.conversations, shown.finish(results).placeholders, fit.answer_tokens)
    return shown


def _split_groups(embedding: Embedding) -> list[Embedding]:
    assert embedding.tokens is not None
    names = ("vectors", "start_seconds", "end_seconds", "grid_thw", "tokens_per_group")
    return [
        replace(embedding, tokens=tokens.clone(), **{name: getattr(embedding, name)[[group]] for name in names})
        for group, tokens in enumerate(embedding.tokens.split(embedding.tokens_per_group.tolist()))
    ]


def _check_embedding(embedding: Embedding, sampling: Sampling, model: MoonViT3D) -> None:
    """Refuses an embedding that the language model would misread. `sampling` is the one that a file would get."""
    ours, made, has_groups = model.identity, embedding.sampling, embedding.grid_thw[:, 0].max() > 1
    if embedding.model.fingerprint != ours.fingerprint:
        raise ValueError(f"This Embedding is from another model, {embedding.model}, not {ours}. Use vlm.encoder.")
    if embedding.tokens is None:
        raise ValueError("This Embedding has no tokens. Encode the input again, without tokens=False or --no-tokens.")
    remedy = "Pass the video itself, or embed it again."
    pools_safely = made.split_at_motion or made.frames_per_group or made.max_tokens  # or was asked to pool
    if has_groups and shows_single_frames(sampling, model.config) and not pools_safely:
        raise ValueError(f"This Embedding pools groups of frames, which {ours} never learned to read. {remedy}")
    if has_groups and embedding.method.frames_apart != sampling.frames_apart:
        raise ValueError(
            f"This Embedding was made with frames_apart={not sampling.frames_apart}, and {ours} reads tokens that are "
            f"made with frames_apart={sampling.frames_apart}. {remedy}"
        )
