"""benchmark."""

import re
from datetime import timedelta
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from moonvit3d._utils.checks import require_choice, require_extra, require_number
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import check_output_file
from moonvit3d._utils.memory import available_bytes
from moonvit3d.cli.options import Device, FramesApart, ModelOrArchitecture
from moonvit3d.config import DEFAULT_MODEL

if TYPE_CHECKING:
    from moonvit3d.benchmark.workload import Workload

_FRAMES, _VIDEO_FRAMES, _SIZE, _LIMIT_SECONDS = "1,2,3,4,16,64", "1,4,64,2000", "224x224", 60
_FORMATS = "png", "pdf", "svg"

FigureFormat = Annotated[str | None, Option("--format", help="png, pdf or svg. Default: png.")]
Plot = Annotated[bool, Option(help="The figure needs matplotlib.")]


class OutputFiles(NamedTuple):
    csv: Path | None
    json: Path | None
    figure: Path | None


def benchmark(
    saved: Annotated[
        list[Path] | None, Argument(metavar="[JSON]", help="Draw these results together, and measure nothing.")
    ] = None,
    model: ModelOrArchitecture = DEFAULT_MODEL,
    layers: Annotated[int | None, Option(help="Run only the tower's first blocks, without the projector.")] = None,
    frames: Annotated[
        str | None, Option(help=f"The frame counts. Default: {_FRAMES}, or with --video {_VIDEO_FRAMES}.")
    ] = None,
    size: Annotated[str | None, Option(help=f"Width x height; a list. Default: {_SIZE}.")] = None,
    attention: Annotated[str | None, Option(help="frame, group or full; a list. Default: group.")] = None,
    peer: Annotated[str | None, Option(help="transformers: add its series, where it has the model.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The files' name, less its suffix.")] = Path("benchmark"),
    figure_format: FigureFormat = None,
    plot: Plot = True,
    keep_output: Annotated[bool, Option("--keep-output", help="Measure encode instead of stream.")] = False,
    time_limit_seconds: Annotated[
        float | None, Option(help=f"Predict a point that would take longer. Default: {_LIMIT_SECONDS}.")
    ] = None,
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
    if video is None and (fps is not None or frames_apart is not None):
        raise ValueError("--fps and --frames-apart need --video.")
    for_noise = size, attention, peer, keep_output or None, time_limit_seconds, memory_limit_gb
    if video is not None and any(each is not None for each in for_noise):
        raise ValueError("--size, --attention, --peer, --keep-output and the limits do not apply to --video.")
    if saved and any(each is not None for each in (*for_noise, frames, layers, video)):
        raise ValueError(f"{saved[0]} is drawn as it was measured. Drop the options, or the file.")
    require_choice("--peer", peer, (None, "transformers"))
    counts = parse_counts("--frames", frames if frames is not None else _FRAMES if video is None else _VIDEO_FRAMES)
    files = output_files(output, figure_format, plot, with_csv=video is None, with_json=not saved)
    for file in filter(None, files):
        check_output_file(file, [model, *([video] if video else []), *(saved or [])])

    settings = [
        {"model": model, "layers": layers, "device": device, "backend": each, **precision}
        for each, precision in product(_split(backend), _precisions(dtype, quantize))
    ]
    if saved:
        from moonvit3d.benchmark.results import read_rows

        _write_scaling(files, [read_rows(path) for path in saved])
    elif video is not None:
        _measure_video(settings, counts, video, fps, frames_apart, files)
    else:
        seconds = _LIMIT_SECONDS if time_limit_seconds is None else time_limit_seconds
        limit_bytes = (
            available_bytes() if memory_limit_gb is None else 1e9 * require_number("--memory-limit-gb", memory_limit_gb)
        )
        limits = require_number("--time-limit-seconds", seconds), limit_bytes
        sizes, kinds = _parse_sizes(_SIZE if size is None else size), _split(attention or "group")
        _measure_noise(_workloads(settings, sizes, kinds, keep_output, bool(peer)), counts, limits, files)
    print(f"Wrote {', '.join(str(file) for file in files if file)}")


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
    output: Path, figure_format: str | None, plot: bool, *, with_csv: bool, with_json: bool
) -> OutputFiles:
    suffix = output.suffix[1:]
    stem = output.with_suffix("") if suffix in ("csv", "json", *_FORMATS) else output
    figure_format = figure_format or (suffix if suffix in _FORMATS else "png")
    require_choice("--format", figure_format, _FORMATS)
    if plot:
        require_extra("plot", "The figure (or pass --no-plot)")
    wanted = ("csv", with_csv), ("json", with_json), (figure_format, plot)
    return OutputFiles(*(Path(f"{stem}.{each}") if is_wanted else None for each, is_wanted in wanted))


def _workloads(
    settings: list[dict[str, Any]], sizes: list[tuple[int, int]], kinds: list[str], keep_output: bool, with_peer: bool
) -> "list[Workload]":
    from moonvit3d.benchmark.workload import Workload

    ours = [
        Workload(width=width, height=height, attention=kind, keep_output=keep_output, **setting)
        for (width, height), setting, kind in product(sizes, settings, kinds)
    ]
    peers = {str(peer.setting): peer for each in ours if with_peer and (peer := each.in_peer())}
    if with_peer and not peers:
        print("transformers has no such series. It has K2.5 with --attention frame or group, and SigLIP with frame.")
    return [*ours, *peers.values()]


def _measure_noise(
    workloads: "list[Workload]", counts: list[int], limits: tuple[float, float], files: OutputFiles
) -> None:
    from moonvit3d.benchmark import results, scaling

    expected = [[scaling.expected_seconds(each, each.plan(n).flops, limits[0]) for n in counts] for each in workloads]
    machine, rows = results.hardware(workloads[0].placement[0]), []
    name = {"hardware": results.hardware_name(machine)}
    print(f"Expect about {timedelta(seconds=round(sum(map(sum, expected))))} on {name['hardware']}, plus loading.")
    with progress_bar("Measuring", sum(map(sum, expected)), show=True) as advance:
        for workload, seconds in zip(workloads, expected, strict=True):
            print(f"\n{results.describe_setting(workload.setting)}\n{results.TABLE_HEADER}", flush=True)
            for row, step in zip(scaling.measure_series(workload, counts, *limits), seconds, strict=True):
                rows.append(row)
                print(results.table_row(row), flush=True)
                advance(step)
                if files.json:  # so that a run that is cut short can still be drawn
                    results.write_json(files.json, {"hardware": machine, "rows": rows})
    _write_scaling(files, [[row | name for row in rows]])


def _write_scaling(files: OutputFiles, runs: list[list[dict[str, Any]]]) -> None:
    from moonvit3d.benchmark.results import write_csv

    if files.csv:
        write_csv(files.csv, [row for rows in runs for row in rows])
    if files.figure:
        from moonvit3d.benchmark.figure import draw_scaling

        draw_scaling(files.figure, runs)


def _measure_video(
    settings: list[dict[str, Any]],
    counts: list[int],
    path: str,
    fps: float | None,
    frames_apart: bool | None,
    files: OutputFiles,
) -> None:
    from moonvit3d.benchmark import results, scaling, video
    from moonvit3d.benchmark.workload import Workload
    from moonvit3d.media import open_media

    if len(settings) > 1:
        raise ValueError("--video takes one back end and one precision.")
    with open_media(path) as source:
        workload = Workload(width=source.width, height=source.height, **settings[0])
        excerpts = video.choose_excerpts(source, workload, counts, fps=fps, frames_apart=frames_apart)
    longest, machine = excerpts[-1].plan, results.hardware(workload.placement[0])
    expected = [2 * scaling.expected_seconds(workload, excerpt.plan.flops) for excerpt in excerpts]
    setting = results.describe_setting(
        workload.setting, ("model", "random_weights", "layers", "projector_dropped", "precision")
    )
    title = f"{setting}, {Path(path).name} at {longest.fps:.4g} fps, {results.hardware_name(machine)}"
    print(f"Expect up to {timedelta(seconds=round(sum(expected)))}, plus decoding and any download.")
    if longest.frames < max(counts):
        print(f"The video has only {longest.frames:,} frames at this rate. A higher --fps takes more.")
    print(f"{title}\n{video.TABLE_HEADER}", flush=True)

    rows = []
    with progress_bar("Measuring", sum(expected), show=True) as advance:
        for row, seconds in zip(video.measure_excerpts(workload, path, excerpts), expected, strict=True):
            rows.append(row)
            print(video.table_row(row), flush=True)
            advance(seconds)

    about = {"name": Path(path).name, "fps": longest.fps, "grid_hw": longest.grid_hw}
    about["frames_apart"] = excerpts[-1].sampling.frames_apart
    if files.json:
        results.write_json(
            files.json, {"workload": workload.setting, "hardware": machine, "video": about, "rows": rows}
        )
    if files.figure:
        from moonvit3d.benchmark.figure import draw_video

        draw_video(files.figure, title, rows)
