"""Zero-shot accuracy and text-to-video recall on your own labelled clips, beside frame-by-frame baselines."""

import math
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_template
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import StrPath
from moonvit3d.inference.encoder import Encoder
from moonvit3d.labels import Labels, read_labels, warn_of_unknown_splits
from moonvit3d.sampling import Sampling, resolve_sampling, search_sampling

_Z = 1.96


class Accuracy(NamedTuple):
    """A share from 0 to 1, and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} ({100 * self.low:.0f} to {100 * self.high:.0f})"


def score_vectors(
    kind: str, clip_vectors: Tensor, text_vectors: Tensor, matches: Collection[tuple[int, int]]
) -> dict[str, Accuracy]:
    """With "label" each clip ranks the texts, and with "caption" each text ranks the clips.

    `matches` are (clip, text) pairs. Where a query has several, any is right.
    """
    scores = clip_vectors @ text_vectors.T
    clips, texts = torch.tensor(sorted(set(matches))).T
    is_match = torch.zeros_like(scores, dtype=torch.bool).index_put_((clips, texts), torch.tensor(True))
    if kind == "label":
        ranks = _ranks(scores, is_match)
        return {f"top-{k}": _share(ranks < k, range(len(ranks))) for k in (1, 5)}
    ranks = _ranks(scores.T, is_match.T)[texts]
    return {f"recall@{k}": _share(ranks < k, clips.tolist()) for k in (1, 5, 10)}


def _ranks(scores: Tensor, is_match: Tensor) -> Tensor:
    """For each row, how many wrong columns score as high as its best right one. So a tie counts as a miss."""
    best = scores.masked_fill(~is_match, -torch.inf).amax(1, keepdim=True)
    return ((scores >= best) & ~is_match).sum(1)


def _share(hits: Tensor, clips: Sequence[int]) -> Accuracy:
    """Wilson's interval. One clip's captions succeed or fail together, so the sample size is an effective one."""
    share = hits.double().mean().item()
    variance = (torch.tensor(clips).bincount(hits.double() - share) ** 2).sum().item() / len(hits) ** 2
    size = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else len(set(clips))
    centre = (share + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    reach = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
    return Accuracy(share, max(0, centre - reach), min(1, centre + reach))


DEFAULT_TEMPLATE = "a video of {}"
_CLIPS_PER_TURN = 32  # the methods take turns, so that a machine whose speed drifts favours none


@dataclass(frozen=True)
class MethodResult:
    name: str
    sampling: Sampling
    scores: dict[str, Accuracy]
    seconds: float  # from files to vectors, without the texts


@dataclass(frozen=True)
class Evaluation:
    kind: str  # "label" or "caption"
    split: str | None
    clips: int
    texts: int
    methods: list[MethodResult]  # the one under test, then the baselines
    problems: list[str]  # one for each row or clip that was left out

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        methods = [
            vars(method)
            | {
                "sampling": method.sampling.to_dict(),
                "scores": {name: score._asdict() for name, score in method.scores.items()},
            }
            for method in self.methods
        ]
        return vars(self) | {"methods": methods}

    def __str__(self) -> str:
        where = f" of the {self.split} split" if self.split else ""
        lines = [
            f"{self.clips:,} clips{where}, {self.texts:,} {self.kind}s. Percent, with 95% intervals.",
            f"{'':36}{''.join(f'{name:20}' for name in self.methods[0].scores)}seconds",
        ]
        for method in self.methods:
            cells = "".join(f"{score!s:20}" for score in method.scores.values())
            lines.append(f"{method.name:36}{cells}{method.seconds:.1f}")
        return "\n".join(lines)


def evaluate(
    labels: StrPath | Labels,
    encoder: Encoder,
    sampling: Sampling | None = None,
    *,
    split: str | None = None,
    template: str | None = None,
    baselines: bool = True,
    progress: bool = False,
) -> Evaluation:
    """Measure zero-shot accuracy or text-to-video recall, and the time that the vectors take.

    Args:
        labels: A CSV file of `path,label` or `path,caption`, with an optional `split` column.
        encoder: A model with a text encoder.
        sampling: What is under test. What it leaves unset is as for a new index, or as the model was trained.
        split: Which rows to score, or "all". By default "test", or else a validation split, or else all.
        template: Turns a label into a text, at `{}`: by default the model's own, or else "a video of {}". Captions
            are used as they are.
        baselines: Also encode every frame as an image, and half of the frames.
        progress: Show a progress bar on stderr.

    Returns:
        Each method's scores on the same clips. A bad row or clip is left out, and named in `problems`.

    Raises:
        ValueError: The file has nothing to score, or the model has no text encoder.
    """
    template = (encoder.config.text_template or DEFAULT_TEMPLATE) if template is None else template
    require_template(template)
    labels = labels if isinstance(labels, Labels) else read_labels(labels)
    is_default_split, (split, examples) = split is None, labels.of_split(split)
    if is_default_split:
        warn_of_unknown_splits(labels, examples)
    if is_default_split and split is None and encoder.config.vector_head_size:
        warnings.warn(
            f"{labels.file}: has no test split. If this model was trained on these clips, its scores are too high.",
            stacklevel=2,
        )
    # A class is a rival even if this split has no clip of it.
    texts = list(dict.fromkeys(example.text for example in (labels.examples if labels.kind == "label" else examples)))
    prompts = [template.replace("{}", text) for text in texts] if labels.kind == "label" else texts
    text_vectors = encoder.encode_text(prompts, template="{}")

    sampling = search_sampling(resolve_sampling(sampling, encoder.config), encoder.config)
    methods = {_describe(sampling): sampling} | (_baselines(sampling, encoder.config.fps) if baselines else {})
    lines = {example.path: example.line for example in reversed(examples)}
    vectors, seconds, failures = _encode(encoder, sorted(lines, key=lines.__getitem__), methods, progress)
    problems = labels.problems + [f"{labels.file}, line {lines[path]}: {error}" for path, error in failures.items()]
    clips = {path: index for index, path in enumerate(path for path in lines if path not in failures)}
    if not clips:
        raise ValueError(f"{problems[-1]} No other clip can be read.")

    text_index = {text: index for index, text in enumerate(texts)}
    matches = [(clips[example.path], text_index[example.text]) for example in examples if example.path in clips]
    results = []
    for name, each in methods.items():
        clip_vectors = torch.stack([vectors[name, path] for path in clips])
        results.append(
            MethodResult(name, each, score_vectors(labels.kind, clip_vectors, text_vectors, matches), seconds[name])
        )
    return Evaluation(labels.kind, split, len(clips), len(texts), results, problems)


def _describe(sampling: Sampling) -> str:
    if sampling.frames_per_group == 1:
        return "changed frames" if sampling.skip_unchanged else "single frames"
    return f"groups: {'per-frame' if sampling.frames_apart else 'joint'}"


def _baselines(sampling: Sampling, default_fps: float) -> dict[str, Sampling]:
    """The same range, rate and size, with every frame encoded exactly, as an image."""
    kept = ("fps", "num_frames", "start_seconds", "end_seconds", "max_patches")
    every = Sampling(frames_per_group=1, **{name: getattr(sampling, name) for name in kept})
    if every.num_frames:
        half = replace(every, num_frames=math.ceil(every.num_frames / 2))
    else:
        half = replace(every, fps=(every.fps or default_fps) / 2)
    return {"every frame": every, "half of the frames": half}


def _encode(
    encoder: Encoder, paths: Sequence[Path], methods: Mapping[str, Sampling], progress: bool
) -> tuple[dict[tuple[str, Path], Tensor], dict[str, float], dict[Path, Exception]]:
    """Each method's vector of each clip, each method's time, and the clips that failed."""
    vectors, seconds, failures = {}, dict.fromkeys(methods, 0.0), {}
    encoder.encode([paths[0]], Sampling(num_frames=1), tokens=False, on_error="return")  # nobody pays for starting up
    with progress_bar("Evaluating", len(paths) * len(methods), show=progress) as advance:
        for turn, first in enumerate(range(0, len(paths), _CLIPS_PER_TURN)):
            chunk = list(paths[first : first + _CLIPS_PER_TURN])
            for name in list(methods)[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                results = encoder.encode(chunk, methods[name], tokens=False, on_error="return")
                seconds[name] += time.perf_counter() - start
                for path, result in zip(chunk, results, strict=True):
                    if isinstance(result, Exception):
                        failures[path] = result
                    else:
                        vectors[name, path] = result.vector
                advance(len(chunk))
    return vectors, seconds, failures
