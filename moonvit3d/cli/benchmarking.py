"""The benchmark command, and the output files that it shares with evaluate."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from moonvit3d._utils.checks import require_choice, require_extra, require_number
from moonvit3d._utils.files import StrPath, check_output_file, expand_home
from moonvit3d._utils.memory import available_bytes
from moonvit3d.cli.options import Device, FramesApart, ModelOrArchitecture
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling

_FRAMES, _VIDEO_FRAMES = "1,2,3,4,16,64", "1,4,64,2000"
_FORMATS = "png", "pdf", "svg"
_ONLY_FOR_NOISE = {"size", "attention", "peer", "keep_output", "time_limit_seconds", "memory_limit_gb"}

FigureFormat = Annotated[str | None, Option("--format", help="png, pdf or svg. Default: png.")]
Plot = Annotated[bool, Option(help="The figure needs matplotlib.")]


def benchmark(
    context: Context,
    saved: Annotated[
        list[Path] | None, Argument(metavar="[JSON]", help="Draw these results together, and measure nothing.")
    ] = None,
    model: ModelOrArchitecture = DEFAULT_MODEL,
    layers: Annotated[int | None, Option(help="Run only the tower's first blocks, without the projector.")] = None,
    frames: Annotated[
        str | None, Option(help=f"The frame counts. Default: {_FRAMES}, or with --video {_VIDEO_FRAMES}.")
    ] = None,
    size: Annotated[str, Option(help="Width x height; a list.")] = "224x224",
    attention: Annotated[str, Option(help="frame, group or full; a list.")] = "group",
    peer: Annotated[str | None, Option(help="transformers: add its series, where it has the model.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The files' name, without a suffix.")] = Path("benchmark"),
    figure_format: FigureFormat = None,
    plot: Plot = True,
    keep_output: Annotated[bool, Option("--keep-output", help="Measure encode instead of stream.")] = False,
    time_limit_seconds: Annotated[float, Option(help="Predict a point that would take longer.")] = 60,
    memory_limit_gb: Annotated[float | None, Option(help="Stop a point at this much. Default: what is free.")] = None,
    video: Annotated[str | None, Option(metavar="FILE", help="Measure this video instead of noise.")] = None,
    fps: Annotated[float | None, Option(help="With --video, samples per second. Default: the model's.")] = None,
    frames_apart: FramesApart = None,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16, float16 or int8; a list.")] = None,
    backend: Annotated[str, Option(help="auto, cpu, triton or torch; a list.")] = "auto",
    quantize: Annotated[str, Option(help="none or int8; a list.")] = "none",
) -> None:
    """Measure time and memory against the number of frames.

    Each combination of the lists is a series. With --video, it measures that file's cost over the cost of one
    frame, decoding included: exactly, and with --skip-unchanged.

    \b
    Examples:
      moonvit3d benchmark --model k2.5 --layers 1 --frames 1,4,16,64,256 \\
        --size 224x224,448x448 --attention frame,group,full -o scaling
      moonvit3d benchmark laptop.json server.json -o both --format pdf
      moonvit3d benchmark --video lecture.mp4
    """
    given = {name for name in context.params if context.get_parameter_source(name).name != "DEFAULT"}  # type: ignore[union-attr]
    if saved:
        _refuse(given - {"saved", "output", "figure_format", "plot"}, "to results that are saved already")
        tables = ["csv"]
    elif video is not None:
        _refuse(given & _ONLY_FOR_NOISE, "to --video")
        tables = ["json"]
    else:
        _refuse(given & {"fps", "frames_apart"}, "without --video")
        tables = ["csv", "json"]
    require_choice("--peer", peer, (None, "transformers"))
    counts = parse_counts("--frames", frames if frames is not None else _FRAMES if video is None else _VIDEO_FRAMES)
    files = output_files(output, tables, figure_format, plot, inputs=saved or [model, video or model])
    settings: list[dict[str, Any]] = [
        {"model": model, "layers": layers, "device": device, "backend": each, **precision}
        for each, precision in product(_split(backend), _precisions(dtype, quantize))
    ]
    from moonvit3d.benchmark import results, scaling, workload
    from moonvit3d.benchmark.video import measure_video

    if plot:
        from moonvit3d.benchmark import figure

    if video is not None:
        if len(settings) > 1:
            raise ValueError("--video takes one back end and one precision.")
        title, measured = measure_video(video, settings[0], counts, Sampling(fps=fps, frames_apart=frames_apart))
        results.write_json(files["json"], measured)
        if plot:
            figure.draw_video(files["figure"], title, measured["rows"])
    elif not saved:
        seconds = require_number("--time-limit-seconds", time_limit_seconds)
        gigabytes = available_bytes() / 1e9 if memory_limit_gb is None else memory_limit_gb
        limit_bytes = 1e9 * require_number("--memory-limit-gb", gigabytes)
        series = [
            workload.Workload(width=width, height=height, attention=kind, keep_output=keep_output, **setting)
            for (width, height), setting, kind in product(_parse_sizes(size), settings, _split(attention))
        ]
        series += workload.peers_of(series) if peer else []
        scaling.measure_scaling(series, counts, seconds, limit_bytes, files["json"])
    if "csv" in files:
        runs = [results.read_rows(path) for path in saved or [files["json"]]]
        results.write_csv(files["csv"], [row for rows in runs for row in rows])
        if plot:
            figure.draw_scaling(files["figure"], runs)
    print(f"Wrote {', '.join(map(str, files.values()))}")


def _refuse(options: set[str], where: str) -> None:
    if options:
        raise ValueError(f"--{min(options).replace('_', '-')} does not apply {where}. Leave it out.")


def _split(items: str) -> list[str]:
    return list(dict.fromkeys(each.strip() for each in items.split(",")))


def parse_counts(option: str, counts: str) -> list[int]:
    if not all(re.fullmatch(r"[1-9]\d*", count) for count in _split(counts)):
        raise ValueError(f"{option} takes whole numbers above 0, such as 1,2,4, not {counts!r}.")
    return sorted(map(int, _split(counts)))


def _parse_sizes(sizes: str) -> list[tuple[int, int]]:
    matches = [re.fullmatch(r"(\d+)[xX](\d+)", size) for size in _split(sizes)]
    if not all(matches):
        raise ValueError(f"--size takes width x height, such as 640x360, not {sizes!r}.")
    return [(int(match[1]), int(match[2])) for match in matches if match]


def _precisions(dtypes: str | None, quantizations: str) -> list[dict[str, str | None]]:
    pairs = dict.fromkeys(
        ("float32", "int8") if dtype == "int8" else (dtype or None, None if quantize == "none" else quantize)
        for dtype, quantize in product(_split(dtypes or ""), _split(quantizations))
        if quantize == "none" or dtype in ("", "float32") or "," not in quantizations  # int8 starts from float32
    )
    return [{"dtype": dtype, "quantize": quantize} for dtype, quantize in pairs]


def output_files(
    output: Path, tables: Sequence[str], figure_format: str | None, plot: bool, inputs: Sequence[StrPath]
) -> dict[str, Path]:
    """The file for each suffix in `tables`, and for "figure". One that cannot be written is refused now."""
    suffix = output.suffix[1:]
    stem = expand_home(output.with_suffix("") if suffix in ("csv", "json", *_FORMATS) else output)
    figure_format = figure_format or (suffix if suffix in _FORMATS else "png")
    require_choice("--format", figure_format, _FORMATS)
    files = {table: Path(f"{stem}.{table}") for table in tables}
    if plot:
        require_extra("plot", "The figure (or pass --no-plot)")
        files["figure"] = Path(f"{stem}.{figure_format}")
    for file in files.values():
        check_output_file(file, inputs)
    return files
