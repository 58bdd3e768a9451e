"""benchmark."""

import re
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moonvit3d._utils.checks import require_extra, require_number
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import check_output_file
from moonvit3d._utils.memory import available_bytes
from moonvit3d.cli.options import Backend, Device, Dtype, Quantize
from moonvit3d.config import DEFAULT_MODEL

if TYPE_CHECKING:
    from moonvit3d.benchmark.scaling import Workload

ARCHITECTURES = "k2.5", "k3", "kimi-vl", "siglip-base", "siglip-so400m"  # their own module imports torch
_MODEL_HELP = f"A hub id or a folder; or, with random weights and no download, one of: {', '.join(ARCHITECTURES)}."
_FRAMES, _VIDEO_FRAMES, _SIZE = "1,2,3,4,16,64", "1,4,64,2000", "224x224"


@dataclass(frozen=True)
class _Files:
    json: Path
    plot: Path | None

    def __str__(self) -> str:
        return f"{self.json} and {self.plot}" if self.plot else str(self.json)


def benchmark(
    model: Annotated[str, Option(help=_MODEL_HELP)] = DEFAULT_MODEL,
    frames: Annotated[
        str | None, Option(help=f"The frame counts. Default: {_FRAMES}, or with --video {_VIDEO_FRAMES}.")
    ] = None,
    size: Annotated[str | None, Option(help=f"Width x height of the frames. Default: {_SIZE}.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="Writes OUTPUT.json and OUTPUT.png.")] = Path("benchmark"),
    keep_output: Annotated[bool, Option("--keep-output", help="Measure encode instead of stream.")] = False,
    memory_limit_gb: Annotated[float | None, Option(help="Stop a point at this much. Default: what is free.")] = None,
    plot: Annotated[bool, Option(help="The plot needs matplotlib.")] = True,
    video: Annotated[str | None, Option(metavar="FILE", help="Measure this video instead of noise.")] = None,
    fps: Annotated[float | None, Option(help="With --video, samples per second. Default: the model's.")] = None,
    frames_apart: Annotated[
        bool, Option("--frames-apart", help="With --video, let each frame attend only to itself.")
    ] = False,
    device: Device = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    quantize: Quantize = None,
) -> None:
    """Measure time and memory against the number of frames.

    Each point runs in a fresh process. With --video, it measures that file's cost over the cost of one frame,
    decoding included: exactly, and with --skip-unchanged and --reuse-patches.

    \b
    Examples:
      moonvit3d benchmark --frames 1,4,16 --size 640x360
      moonvit3d benchmark --video lecture.mp4
    """
    if video is None and (fps is not None or frames_apart):
        raise ValueError("--fps and --frames-apart need --video.")
    if video is not None and (size is not None or keep_output or memory_limit_gb is not None):
        raise ValueError("--size, --keep-output and --memory-limit-gb do not apply to --video. Drop them.")
    counts = _parse_counts(frames if frames is not None else _FRAMES if video is None else _VIDEO_FRAMES)
    files = _output_files(output, plot, inputs=[model, *([video] if video else [])])
    loading = {"model": model, "device": device, "dtype": dtype, "backend": backend, "quantize": quantize}
    if video is None:
        _measure_noise(
            loading | {"keep_output": keep_output}, counts, _SIZE if size is None else size, memory_limit_gb, files
        )
    else:
        _measure_video(loading, counts, video, fps, frames_apart, files)
    print(f"Wrote {files}")


def _parse_counts(frames: str) -> list[int]:
    if not re.fullmatch(r" *[1-9]\d* *(, *[1-9]\d* *)*", frames):
        raise ValueError(f"--frames takes whole numbers above 0, such as 1,4,16, not {frames!r}.")
    return [int(count) for count in frames.split(",")]


def _output_files(output: Path, plot: bool, inputs: list[str]) -> _Files:
    stem = output.with_suffix("") if output.suffix in (".json", ".png") else output
    files = _Files(Path(f"{stem}.json"), Path(f"{stem}.png") if plot else None)
    check_output_file(files.json, inputs)
    if files.plot:
        require_extra("plot", "The plot (or pass --no-plot)")
        check_output_file(files.plot, inputs)
    return files


def _measure_noise(
    options: dict[str, Any], counts: list[int], size: str, memory_limit_gb: float | None, files: _Files
) -> None:
    if not (sides := re.fullmatch(r"(\d+)[xX](\d+)", size)):
        raise ValueError(f"--size takes width x height, such as 640x360, not {size!r}.")
    limit = available_bytes() if memory_limit_gb is None else 1e9 * require_number("--memory-limit-gb", memory_limit_gb)
    from moonvit3d.benchmark import report, scaling
    from moonvit3d.inference.speed import matmul_rate

    workload = scaling.Workload(width=int(sides[1]), height=int(sides[2]), **options)
    rate = matmul_rate(*workload.placement)
    expected, (title, setting) = scaling.expected_seconds(workload, counts, rate), _describe(workload, size)
    print(f"Expect about {timedelta(seconds=round(sum(expected)))}, plus any download.")
    print(f"{title}, where a matrix product reaches {rate / 1e9:,.0f} GFLOP/s\n{report.TABLE_HEADER}", flush=True)

    rows = []
    with progress_bar("Measuring", sum(expected), show=True) as advance:
        for row, seconds in zip(scaling.measure_points(workload, counts, int(limit)), expected, strict=True):
            rows.append(row)
            print(report.table_row(row), flush=True)
            advance(seconds)

    report.write_json(files.json, setting | {"matmul_flops_per_second": rate, "rows": rows})
    if files.plot:
        report.write_plot(files.plot, title, {"moonvit3d": rows})


def _measure_video(
    options: dict[str, Any], counts: list[int], path: str, fps: float | None, frames_apart: bool, files: _Files
) -> None:
    from moonvit3d.benchmark import report, scaling, video
    from moonvit3d.inference.speed import TYPICAL_EFFICIENCY, matmul_rate
    from moonvit3d.media import open_media

    with open_media(path) as source:
        workload = scaling.Workload(width=source.width, height=source.height, **options)
        excerpts = video.choose_excerpts(source, workload.config, counts, fps=fps, frames_apart=frames_apart)
    longest, rate = excerpts[-1].plan, TYPICAL_EFFICIENCY * matmul_rate(*workload.placement)
    expected = [2 * scaling.repeated_seconds(excerpt.plan.flops / rate) for excerpt in excerpts]
    title, setting = _describe(workload, f"{Path(path).name} at {longest.fps:.4g} fps")
    print(f"Expect up to {timedelta(seconds=round(sum(expected)))}, plus decoding and any download.")
    if longest.frames < max(counts):
        print(f"The video has only {longest.frames:,} frames at this rate. A higher --fps takes more.")
    encoder = workload.load()
    print(f"{title}\n{video.TABLE_HEADER}", flush=True)

    rows = []
    with progress_bar("Measuring", sum(expected), show=True) as advance:
        for row, seconds in zip(video.measure_excerpts(encoder, path, excerpts), expected, strict=True):
            rows.append(row)
            print(video.table_row(row), flush=True)
            advance(seconds)

    about = {"name": Path(path).name, "fps": longest.fps, "grid_hw": longest.grid_hw, "frames_apart": frames_apart}
    report.write_json(files.json, setting | {"video": about, "rows": rows})
    if files.plot:
        report.write_video_plot(files.plot, title, rows)


def _describe(workload: "Workload", material: str) -> tuple[str, dict[str, Any]]:
    """A title for the table and the plot, and the setting for the JSON file."""
    from moonvit3d.benchmark.report import hardware

    (device, dtype), is_random = workload.placement, workload.random_weights
    machine, setting = hardware(device), asdict(workload) | {"dtype": str(dtype), "random_weights": is_random}
    title = f"{workload.model}{' (random weights)' if is_random else ''}, {material}, {machine['device']}"
    return title, {"workload": setting, "hardware": machine}
