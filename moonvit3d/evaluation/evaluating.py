"""Encodes labelled clips by each method, and scores the vectors."""

import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_choice, require_template
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import StrPath
from moonvit3d.evaluation.probes import PROBES
from moonvit3d.evaluation.results import Evaluation, MethodResult
from moonvit3d.evaluation.scores import score_matrix
from moonvit3d.inference.encoder import Encoder
from moonvit3d.labels import TRAINING_SPLITS, LabelledClip, Labels, read_labels, warn_of_unknown_splits
from moonvit3d.sampling import Sampling, sampling_or_default, search_sampling

DEFAULT_TEMPLATE = "a video of {}"
_CLIPS_PER_TURN = 32  # the methods take turns, so that a drift in the machine's speed affects them all alike


class Splits(NamedTuple):
    name: str | None  # of the scored split; None for all rows
    scored: list[LabelledClip]
    training: list[LabelledClip]  # for a probe. Without any, k-NN leaves one out


@dataclass
class _Encoded:
    """One method's clips."""

    vectors: dict[Path, Tensor] = field(default_factory=dict)
    frames: int = 0
    tokens: int = 0
    seconds: float = 0.0


def evaluate(
    labels: StrPath | Labels,
    encoder: Encoder,
    sampling: Sampling | Sequence[Sampling] | None = None,
    *,
    split: str | None = None,
    template: str | None = None,
    probe: str | None = None,
    baselines: bool | None = None,
    progress: bool = False,
) -> Evaluation:
    """Measure accuracy or text-to-video recall, and the frames, tokens and time that the vectors take.

    Args:
        labels: A CSV file of `path,label` or `path,caption`, with an optional `split` column.
        encoder: The model. Zero-shot accuracy and recall need its text encoder.
        sampling: The sampling to test, or a list of them to compare. Unset options are those that the model was
            trained with, or else those of a new index.
        split: Which rows to score, or "all". By default "test", or else a validation split. Without either, all rows
            are scored. If the file holds rows out under another name, this argument is required.
        template: Turns a label into a text, at `{}`: by default the model's own, or else "a video of {}". Captions
            are used as they are.
        probe: "knn" or "linear" classifies by the clips of the train split, instead of by the labels' texts. Without
            such clips, "knn" leaves one out. It is the default for a model without a text encoder.
        baselines: Also encode every frame as an image, and half of the frames. By default, only for one sampling.
        progress: Show a progress bar on stderr.

    Returns:
        Each method's scores on the same clips. A bad row or clip is left out, and named in `problems`.

    Raises:
        ValueError: The file has nothing to score or to fit a probe on, or has captions and the model no text encoder.
    """
    labels, config = labels if isinstance(labels, Labels) else read_labels(labels), encoder.config
    if probe is None and labels.kind == "label" and encoder.model.text_encoder_files is None:
        probe = "knn"
    splits = choose_splits(labels, split, probe, template)
    _warn_of_splits(labels, splits, is_default=split is None, probe=probe, is_trained=bool(config.vector_head_size))
    # Every class can be predicted, even if the scored split has no clip of it.
    texts = list(dict.fromkeys(each.text for each in (labels.examples if labels.kind == "label" else splits.scored)))
    if probe is None:
        template = (template or config.text_template or DEFAULT_TEMPLATE) if labels.kind == "label" else "{}"
        text_vectors = encoder.encode_text([template.replace("{}", text) for text in texts], template="{}")

    methods = _methods(sampling, encoder, baselines)
    lines = {each.path: each.line for each in sorted([*splits.scored, *splits.training], reverse=True)}
    encoded, failures = _encode(encoder, sorted(lines, key=lines.__getitem__), methods, progress)
    problems = labels.problems + [f"{labels.file}, line {lines[path]}: {error}" for path, error in failures.items()]
    for rows, which in ((splits.scored, ""), (splits.training, " of the train split")):
        if rows and all(each.path in failures for each in rows):
            raise ValueError(
                f"{labels.file}, line {rows[0].line}: {failures[rows[0].path]} No other clip{which} can be read."
            )

    # The scored clips come first.
    paths = list(dict.fromkeys(each.path for each in (*splits.scored, *splits.training) if each.path not in failures))
    matches = _index_pairs(splits.scored, paths, texts)
    examples = _index_pairs(splits.training, paths, texts) or matches
    clips, results = len({clip for clip, _ in matches}), []
    for name, each in encoded.items():
        vectors = torch.stack([each.vectors[path] for path in paths])
        if probe is None:
            scores = vectors @ text_vectors.T
        else:
            scores = PROBES[probe](vectors, torch.tensor(examples), torch.arange(clips), len(texts))
        costs = (total / len(each.vectors) for total in (each.seconds, each.frames, each.tokens))
        accuracies = score_matrix(labels.kind, scores, matches)
        results.append(MethodResult(name, methods[name], accuracies, each.seconds, *costs))
    identity = encoder.model.identity
    model = f"{identity.source or identity}, {identity.quantize or str(encoder.model.dtype).removeprefix('torch.')}"
    return Evaluation(labels.kind, splits.name, clips, len(texts), results, problems, model, probe, len(paths) - clips)


def choose_splits(labels: Labels, split: str | None, probe: str | None, template: str | None) -> Splits:
    """Raises a ValueError for options that do not fit the file or each other. It needs no model."""
    require_choice("probe", probe, (None, *PROBES))
    if template is not None:
        require_template(template)
    name, scored = labels.of_split(split)
    if probe is None:
        return Splits(name, scored, [])

    if labels.kind != "label":
        raise ValueError(f"{labels.file}: has captions, and a probe needs classes. Give it a label column instead.")
    if template is not None:
        raise ValueError(f"template does not apply to the {probe} probe, which reads no texts. Leave it out.")
    held_out = {each.path for each in scored}
    training = [each for each in labels.examples if each.split in TRAINING_SPLITS and each.path not in held_out]
    if probe == "linear" and not training:
        raise ValueError(
            f"{labels.file}: a linear probe needs clips of the split 'train', and others to score, such as 'test'. "
            "Add a split column, or use the knn probe, which leaves one out."
        )
    return Splits(name, scored, training)


def _warn_of_splits(labels: Labels, splits: Splits, *, is_default: bool, probe: str | None, is_trained: bool) -> None:
    if is_default or probe:
        warn_of_unknown_splits(labels, splits.scored)
    if is_default and splits.name is None and is_trained:
        warnings.warn(
            f"{labels.file}: has no test split. If this model was trained on these clips, its scores are too high.",
            stacklevel=3,
        )
    rows = [*splits.scored, *splits.training] if labels.kind == "label" else []
    first = {each.path: each for each in reversed(rows)}
    if others := [each for each in rows if each.text != first[each.path].text]:
        warnings.warn(
            f"{labels.file}: {len({each.path for each in others}):,} clip(s) have several labels, such as on lines "
            f"{first[others[0].path].line} and {others[0].line}. Any one of a clip's labels counts as right.",
            stacklevel=3,
        )
    known = {each.text for each in splits.training}
    if known and (unseen := [each for each in splits.scored if each.text not in known]):
        warnings.warn(
            f"{labels.file}: the train split has no other clip with the label of {len(unseen):,} scored row(s), such "
            f"as {unseen[0].text!r} on line {unseen[0].line}. The probe cannot predict such a label.",
            stacklevel=3,
        )


def _index_pairs(rows: Iterable[LabelledClip], paths: Sequence[Path], texts: Sequence[str]) -> list[tuple[int, int]]:
    """The distinct (clip, text) pairs of the rows whose clips are in `paths`."""
    clip_index, text_index = ({each: index for index, each in enumerate(items)} for items in (paths, texts))
    return sorted({(clip_index[row.path], text_index[row.text]) for row in rows if row.path in clip_index})


def _methods(
    sampling: Sampling | Sequence[Sampling] | None, encoder: Encoder, baselines: bool | None
) -> dict[str, Sampling]:
    """The samplings to run, by name. A name includes the options in which the given samplings differ."""
    listed = sampling if isinstance(sampling, Sequence) and sampling else [sampling]
    given = list(dict.fromkeys(map(sampling_or_default, listed)))  # type: ignore[arg-type]
    config, tested, compared = encoder.config, {}, dict[str, Sampling]()
    for each in given:
        own = [item for item in each.to_dict().items() if any(getattr(other, item[0]) != item[1] for other in given)]
        suffix = "".join(f", {name}={value}" for name, value in own)
        resolved = search_sampling(each.over(encoder.sampling).over(Sampling(num_frames=config.num_frames)), config)
        tested[_describe(resolved) + suffix] = resolved
        if len(given) == 1 if baselines is None else baselines:
            compared |= {name + suffix: baseline for name, baseline in _baselines(resolved, config.fps).items()}
    return tested | compared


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
) -> tuple[dict[str, _Encoded], dict[Path, Exception]]:
    """Each method's clips, and the clips that failed by any method."""
    encoded, failures = {name: _Encoded() for name in methods}, {}
    encoder.encode([paths[0]], Sampling(num_frames=1), tokens=False, on_error="return")  # warms up, untimed
    with progress_bar("Evaluating", len(paths) * len(methods), show=progress) as advance:
        for turn, first in enumerate(range(0, len(paths), _CLIPS_PER_TURN)):
            chunk = list(paths[first : first + _CLIPS_PER_TURN])
            for name, method in list(encoded.items())[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                results = encoder.encode(chunk, methods[name], tokens=False, on_error="return")
                method.seconds += time.perf_counter() - start
                for path, result in zip(chunk, results, strict=True):
                    if isinstance(result, Exception):
                        failures[path] = result
                    else:
                        method.vectors[path] = result.vector
                        method.frames += int(result.grid_thw[:, 0].sum())
                        method.tokens += int(result.tokens_per_group.sum())
                advance(len(chunk))
    return encoded, failures
