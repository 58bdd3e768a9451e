"""evaluate."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from moonvit3d._utils.checks import require_template
from moonvit3d.cli.options import SOME_FILES_FAILED, Json, Loading, with_option_groups
from moonvit3d.sampling import Sampling


@with_option_groups
def evaluate(
    labels: Annotated[
        Path, Argument(metavar="LABELS.csv", help="Columns path and label or caption; split is optional.")
    ],
    loading: Loading,
    sampling: Sampling,
    split: Annotated[str | None, Option(help="The rows to score, or all. Default: test, or else val.")] = None,
    template: Annotated[str | None, Option(help="A label's text. Default: the model's, or 'a video of {}'.")] = None,
    baselines: Annotated[bool, Option(help="Also encode every frame, and half of them.")] = True,
    as_json: Json = False,
) -> None:
    """Measure a model on your labelled clips.

    \b
    Example:
      moonvit3d evaluate clips/labels.csv --fps 1
    """
    from moonvit3d.evaluation import evaluating, read_labels

    if template is not None:
        require_template(template)
    rows = read_labels(labels)
    rows.of_split(split)
    _warn(rows.problems)
    result = evaluating.evaluate(
        rows, loading.load(fastest=True), sampling, split=split, template=template, baselines=baselines, progress=True
    )
    _warn(result.problems[len(rows.problems) :])
    print(json.dumps(result.to_dict()) if as_json else result)
    if result.problems:
        raise Exit(SOME_FILES_FAILED)


def _warn(problems: list[str]) -> None:
    for problem in problems:
        print(f"left out: {problem}", file=sys.stderr)
