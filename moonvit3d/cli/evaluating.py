"""evaluate."""

import json
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from moonvit3d._utils.console import printable
from moonvit3d.cli.benchmarking import FigureFormat, Plot, output_files, parse_counts
from moonvit3d.cli.options import SOME_FILES_FAILED, AsJson, Loading, with_option_groups
from moonvit3d.sampling import Sampling

Counts = list[str] | None  # each use of the option gives one or more, between commas


@with_option_groups
def evaluate(
    labels: Annotated[
        Path, Argument(metavar="LABELS.csv", help="Columns path and label or caption; split is optional.")
    ],
    loading: Loading,
    sampling: Sampling,
    split: Annotated[str | None, Option(help="The rows to score, or all. Default: test, or else val.")] = None,
    template: Annotated[str | None, Option(help="A label's text. Default: the model's, or 'a video of {}'.")] = None,
    probe: Annotated[
        str | None,
        Option(help="knn or linear, fitted on the train split. Default: zero-shot; knn without a text encoder."),
    ] = None,
    num_frames: Annotated[Counts, Option(metavar="N,N", help="Instead of --fps, frames to space evenly.")] = None,
    max_patches: Annotated[Counts, Option(metavar="N,N", help="Soft ceiling on patches per frame or image.")] = None,
    frames_per_group: Annotated[
        Counts, Option(metavar="N,N", help="Frames that are pooled together, 1 to 4. With 1, no frame is skipped.")
    ] = None,
    baselines: Annotated[
        bool | None, Option(help="Also encode every frame, and half of them. Default: only without lists.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="NAME", help="Also write NAME.csv and a figure.")
    ] = None,
    figure_format: FigureFormat = None,
    plot: Plot = True,
    as_json: AsJson = False,
) -> None:
    """Measure a model on your labelled clips.

    An option marked N,N takes a list: separate the values with commas, or repeat the option. Each combination is
    scored on the same clips.

    \b
    Examples:
      moonvit3d evaluate clips/labels.csv --fps 1
      moonvit3d evaluate clips/labels.csv --probe knn --num-frames 1,2,4,8 -o frames
    """
    if output is None and (figure_format or not plot):
        raise ValueError("--format and --no-plot need -o NAME.")
    files = output_files(output, ["csv"], figure_format, plot, inputs=[labels, loading.model]) if output else {}
    samplings = _combine(sampling, num_frames=num_frames, max_patches=max_patches, frames_per_group=frames_per_group)
    from moonvit3d.evaluation import evaluating, read_labels

    rows = read_labels(labels)
    evaluating.choose_splits(rows, split, probe, template)  # a bad option is refused before any weights are fetched
    _warn(rows.problems)
    encoder = loading.load(fastest=True)
    result = evaluating.evaluate(
        rows, encoder, samplings, split=split, template=template, probe=probe, baselines=baselines, progress=True
    )
    _warn(result.problems[len(rows.problems) :])
    print(json.dumps(result.to_dict()) if as_json else result)

    if files:
        result.write_csv(files["csv"])
        if plot:
            from moonvit3d.evaluation.figure import draw_evaluation

            draw_evaluation(files["figure"], result)
        print(f"Wrote {', '.join(map(str, files.values()))}", file=sys.stderr)
    if result.problems:
        raise Exit(SOME_FILES_FAILED)


def _combine(sampling: Sampling, **lists: Counts) -> list[Sampling]:
    given: dict[str, Any] = {
        name: parse_counts(f"--{name.replace('_', '-')}", ",".join(items)) for name, items in lists.items() if items
    }
    return [replace(sampling, **dict(zip(given, values, strict=True))) for values in product(*given.values())]


def _warn(problems: list[str]) -> None:
    for problem in problems:
        print(f"left out: {printable(problem)}", file=sys.stderr)
