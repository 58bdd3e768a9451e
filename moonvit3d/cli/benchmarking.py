"""benchmark."""

import re
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Option

from moonvit3d._utils.extras import require_extra
from moonvit3d._utils.memory import available_bytes
from moonvit3d._utils.paths import check_output_file
from moonvit3d._utils.progress import progress_bar
from moonvit3d._utils.validation import require_number
from moonvit3d.checkpoints.families.architectures import ARCHITECTURES
from moonvit3d.cli.options import DEFAULT_MODEL, Backend, Device, Dtype, Quantize

_MODEL_HELP = f"A hub id or a folder; or, with random weights and no download, one of: {', '.join(ARCHITECTURES)}."


def benchmark(
    model: Annotated[str, Option(help=_MODEL_HELP)] = DEFAULT_MODEL,
    frames: Annotated[str, Option(help="The frame counts to measure.")] = "1,2,3,4,16,64",
    size: Annotated[str, Option(help="Width x height of the frames.")] = "224x224",
    output: Annotated[Path, Option("--output", "-o", help="Writes OUTPUT.json and OUTPUT.png.")] = Path("benchmark"),
    keep_output: Annotated[bool, Option("--keep-output", help="Measure encode instead of stream.")] = False,
    memory_limit_gb: Annotated[float | None, Option(help="Stop a point at this much. Default: what is free.")] = None,
    plot: Annotated[bool, Option(help="The plot needs matplotlib.")] = True,
    device: Device = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    quantize: Quantize = None,
) -> None:
    """Measure time and memory against the number of frames, each point in a fresh process."""
    if not re.fullmatch(r" *[1-9]\d* *(, *[1-9]\d* *)*", frames):
        raise ValueError(f"--frames takes whole numbers above 0, such as 1,4,16, not {frames!r}.")
    if not (sides := re.fullmatch(r"(\d+)[xX](\d+)", size)):
        raise ValueError(f"--size takes width x height, such as 640x360, not {size!r}.")
    limit = (
        available_bytes()
        if memory_limit_gb is None
        else int(1e9 * require_number("--memory-limit-gb", memory_limit_gb))
    )
    stem = output.with_suffix("") if output.suffix in (".json", ".png") else output
    json_path, plot_path = Path(f"{stem}.json"), Path(f"{stem}.png")
    check_output_file(json_path, inputs=[model])
    if plot:
        require_extra("plot", "The plot (or pass --no-plot)")
        check_output_file(plot_path, inputs=[model])

    from moonvit3d.benchmark import report, scaling
    from moonvit3d.inference.speed import matmul_rate

    counts = [int(count) for count in frames.split(",")]
    workload = scaling.Workload(
        model=model,
        width=int(sides[1]),
        height=int(sides[2]),
        device=device,
        dtype=dtype,
        backend=backend,
        quantize=quantize,
        keep_output=keep_output,
    )
    rate = matmul_rate(*workload.placement)
    expected, hardware = scaling.expected_seconds(workload, counts, rate), report.hardware(workload.placement[0])
    title = f"{model}{' (random weights)' if workload.random_weights else ''}, {size}, {hardware['device']}"
    print(f"Expect about {timedelta(seconds=round(sum(expected)))}, plus any download.")
    print(f"{title}, where a matrix product reaches {rate / 1e9:,.0f} GFLOP/s\n{report.TABLE_HEADER}", flush=True)
    rows = []
    with progress_bar("Measuring", sum(expected), show=True) as advance:
        for row, seconds in zip(scaling.measure_points(workload, counts, limit), expected, strict=True):
            rows.append(row)
            print(report.table_row(row), flush=True)
            advance(seconds)
    setting = asdict(workload) | {"dtype": str(workload.placement[1]), "random_weights": workload.random_weights}
    report.write_json(
        json_path, {"workload": setting, "hardware": hardware, "matmul_flops_per_second": rate, "rows": rows}
    )
    if plot:
        report.write_plot(plot_path, title, {"moonvit3d": rows})
    print(f"Wrote {json_path}{f' and {plot_path}' if plot else ''}")
