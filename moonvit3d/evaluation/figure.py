"""Accuracy against frames, tokens and time."""

from collections import defaultdict
from itertools import cycle

from moonvit3d._utils.figures import MARKERS, STYLES, draw_intervals, figure_with_legend, log_axis, save_figure
from moonvit3d._utils.files import StrPath
from moonvit3d.evaluation.results import COSTS, SWEPT_OPTIONS, Evaluation, MethodResult


def draw_evaluation(path: StrPath, result: Evaluation) -> None:
    """Draw the first score with its interval. A line joins the methods that differ only in the first swept option.

    Args:
        path: A PNG, PDF or SVG file.
        result: From `evaluate`.
    """
    along = next((name for name in SWEPT_OPTIONS if any(f" {name}=" in each.name for each in result.methods)), "fps")
    series: dict[str, list[MethodResult]] = defaultdict(list)
    for method in result.methods:
        series[", ".join(part for part in method.name.split(", ") if not part.startswith(f"{along}="))].append(method)
    styles = {name: style | {"marker": marker} for name, style, marker in zip(series, cycle(STYLES), cycle(MARKERS))}

    figure, metric = figure_with_legend(3.5, styles), next(iter(result.methods[0].scores))
    for axes, cost in zip(figure.subplots(1, len(COSTS), sharey=True), COSTS, strict=True):
        for name, methods in series.items():
            points = sorted((getattr(each, cost), *(100 * x for x in each.scores[metric])) for each in methods)
            axes.plot([x for x, *_ in points], [score for _, score, *_ in points], **styles[name])
            draw_intervals(axes, [(x, low, high) for x, _, low, high in points], styles[name]["color"])
        axes.set(xlabel=cost.replace("_", " "), xscale="log")
        log_axis(axes.xaxis, counts_frames=cost == "frames_per_clip")
    figure.axes[0].set_ylabel(f"{metric}, %, with 95% intervals")
    save_figure(figure, path, f"{result.model}: {result.protocol}")
