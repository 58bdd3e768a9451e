"""What a real video costs when only its changes are computed, in units of one frame."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from moonvit3d._utils.console import progress_bar
from moonvit3d.benchmark import results
from moonvit3d.benchmark.scaling import expected_seconds, time_repeatedly
from moonvit3d.benchmark.workload import Workload
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.planning import plan
from moonvit3d.media import open_media
from moonvit3d.sampling import Sampling, resolve_sampling

_TABLE_HEADER = (
    f"{'':8}{'exact':>22}{'skipping unchanged':>22}{'groups':>14}{'cosine to exact':>18}\n"
    f"{'frames':>8}{'seconds':>10}{'x 1 frame':>12}{'seconds':>10}{'x 1 frame':>12}"
    f"{'encoded':>14}{'mean':>9}{'lowest':>9}"
)
_TABLE_ROW = (
    "{frames:>8,}{exact_seconds:>10.3f}{exact_over_one_frame:>12,.1f}{seconds:>10.3f}{over_one_frame:>12,.1f}"
    "{encoded:>14}{mean_cosine:>9.4f}{lowest_cosine:>9.4f}"
)


def measure_video(
    path: str, options: dict[str, Any], frame_counts: Sequence[int], sampling: Sampling
) -> tuple[str, dict[str, Any]]:
    """Prints a row for each count of the video's first frames. Gives a title, and the results for the JSON file."""
    with open_media(path) as source:
        if source.is_image:
            raise ValueError(f"{source.name}: is an image. --video takes a video.")
        workload = Workload(width=source.width, height=source.height, **options)
        config = workload.config
        sampling = resolve_sampling(replace(sampling, frames_per_group=workload.own_config.frames_per_group), config)
        rate = sampling.fps or source.own_fps or config.fps
        excerpts = [replace(sampling, end_seconds=frames / rate) for frames in sorted({1, *frame_counts})]
        plans = {plan(source, config, each): each for each in excerpts}  # counts beyond the video's end become one

    longest, machine = list(plans)[-1], results.hardware(workload.placement[0])
    expected = {each: 2 * expected_seconds(workload, each.flops) for each in plans}
    model = results.describe_setting(workload.setting, (*results.MODEL_SETTING, "precision"))
    title = f"{model}, {Path(path).name} at {longest.fps:.4g} fps, {results.hardware_name(machine)}"
    print(f"Expect up to {timedelta(seconds=round(sum(expected.values())))}, plus decoding and any download.")
    if longest.frames < max(frame_counts):
        print(f"The video has only {longest.frames:,} frames at this rate. A higher --fps takes more.")
    print(f"{title}\n{_TABLE_HEADER}", flush=True)

    encoder, rows = Encoder(workload.load()), list[results.Row]()
    encoder.encode(path, excerpts[0], tokens=False)  # warms up
    with progress_bar("Measuring", sum(expected.values()), show=True) as advance:
        for planned, excerpt in plans.items():
            rows.append(row := {"frames": planned.frames} | _compare(encoder, path, excerpt))
            row["exact_over_one_frame"] = row["exact_seconds"] / rows[0]["exact_seconds"]
            row["over_one_frame"] = row["seconds"] / rows[0]["exact_seconds"]
            print(_TABLE_ROW.format(**row, encoded=f"{row['groups_encoded']:,} of {row['groups']:,}"), flush=True)
            advance(expected[planned])
    about = {"name": Path(path).name, "fps": longest.fps, "grid_hw": longest.grid_hw}
    about["frames_apart"] = sampling.frames_apart
    return title, {"workload": workload.setting, "hardware": machine, "video": about, "rows": rows}


def _compare(encoder: Encoder, path: str, sampling: Sampling) -> results.Row:
    """The time from the file to its vectors, exactly and with `skip_unchanged`, and how far the vectors differ."""
    exact, exact_seconds = _time(encoder, path, sampling)
    cheap, seconds = _time(encoder, path, replace(sampling, skip_unchanged=True))
    # A skipped group is represented by the last one that was encoded.
    standing_in = torch.searchsorted(cheap.start_seconds, exact.start_seconds, right=True) - 1
    cosines = torch.linalg.vecdot(exact.vectors, cheap.vectors[standing_in])
    return {
        "exact_seconds": exact_seconds,
        "seconds": seconds,
        "groups": len(exact.vectors),
        "groups_encoded": len(cheap.vectors),
        "mean_cosine": cosines.mean().item(),
        "lowest_cosine": cosines.min().item(),
    }


def _time(encoder: Encoder, path: str, sampling: Sampling) -> tuple[Embedding, float]:
    made: list[Embedding] = []
    timing = time_repeatedly(lambda: made.append(encoder.encode(path, sampling, tokens=False)), encoder.model.device)
    return made[-1], timing["seconds"]
