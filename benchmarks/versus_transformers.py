"""Frame-count scaling beside transformers' K2.5 processor, tower and projector: the same frames, under a memory cap.

`time` runs the full-size model at 224x224. `memory` runs up to 2,000 frames of 360p on a REDUCED tower (1 layer of
width 64, with K2.5's real output width), since the full one would take a day on a CPU. Each point has a fresh
process and random weights. About 10 minutes on two cores.

Usage: python benchmarks/versus_transformers.py [time] [memory] [plot]
"""

import json
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from material import footage, write_video
from measuring import RESULTS, publish
from moonvit3d import Encoder, MoonViT3D, MoonViT3DConfig, Sampling, plan, read_frames
from moonvit3d.benchmark import report
from moonvit3d.benchmark.isolation import run_isolated
from moonvit3d.benchmark.scaling import Timing, describe, time_repeatedly

MEMORY_CAP_BYTES = 12 * 10**9
REDUCED = MoonViT3DConfig(hidden_size=64, intermediate_size=256, num_hidden_layers=1, num_attention_heads=1)
CPU = torch.device("cpu")


def first(frames: int) -> Sampling:
    return Sampling(fps=2, end_seconds=frames / 2)


def ours(config: MoonViT3DConfig, video: Path, frames: int, keep_output: bool) -> Timing:
    encoder = Encoder(MoonViT3D(config))
    encoder.encode(video, first(1))
    if keep_output:
        return time_repeatedly(lambda: encoder.encode(video, first(frames)), CPU)
    return time_repeatedly(lambda: sum(1 for _ in encoder.stream(video, first(frames))), CPU)


def theirs(config: MoonViT3DConfig, video: Path, frames: int) -> Timing:
    import transformers
    from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25MultimodalProjection

    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    host = transformers.Kimi_K25Config(
        vision_config={name: getattr(config, name) for name in sizes}, projection_hidden_size=config.hidden_size
    )
    tower, projector = transformers.Kimi_K25VisionModel(host.vision_config).eval(), Kimi_K25MultimodalProjection(host)
    tower.set_attn_implementation("sdpa")
    processor = transformers.Kimi_K25VideoProcessor()

    @torch.no_grad()
    def work(count: int) -> None:
        pixels = np.stack([frame.pixels for frame in read_frames(video, first(count))])
        inputs = processor(videos=[pixels], do_sample_frames=False, return_tensors="pt")
        projector(tower(inputs["pixel_values_videos"], inputs["video_grid_thw"]).pooler_output)

    work(1)
    return time_repeatedly(partial(work, frames), CPU)


def compare(config: MoonViT3DConfig, size: tuple[int, int], counts: list[int], names: list[str]) -> dict[str, Any]:
    contenders = {
        "stream": partial(ours, keep_output=False),
        "encode": partial(ours, keep_output=True),
        "transformers": theirs,
    }
    series: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    scenes = [np.asarray(Image.fromarray(frame.pixels).resize(size)) for frame in read_frames(footage("bikes.mp4"))]
    with tempfile.TemporaryDirectory() as folder:
        frames = islice(cycle(scenes), max(counts))
        video = write_video(Path(folder) / "looped.mp4", frames, fps=2, options={"preset": "veryfast"})
        for count in counts:
            for name in names if count >= 4 else names[:1]:  # the comparison begins at one whole group
                timing = run_isolated(partial(contenders[name], config, video, count), MEMORY_CAP_BYTES)
                series[name].append(describe(plan(video, config, first(count)), timing))
                print(f"{name:>13}{report.table_row(series[name][-1])}", flush=True)
    return {"size": size, "memory_cap_bytes": MEMORY_CAP_BYTES, "series": series}


def plot() -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = (
        ("time", "seconds", 1, "seconds", "Full-size K2.5, 224x224, two CPU cores"),
        ("memory", "peak_memory_bytes", 1e9, "peak memory, GB", "Reduced tower, 640x360, 12 GB cap"),
    )
    for axes, (part, key, unit, label, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for name, rows in json.loads((RESULTS / f"versus-{part}.json").read_text())["series"].items():
            report.draw_series(axes, rows, key, unit, name if name == "transformers" else f"moonvit3d {name}")
        axes.set(xlabel="frames", ylabel=label, title=title, ylim=(0, None))
        axes.legend()
    figure.savefig(RESULTS / "versus.png", dpi=100)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["time", "memory", "plot"]
    if "time" in parts:
        publish("versus-time", compare(MoonViT3DConfig(), (224, 224), [1, 4, 16], ["stream", "transformers"]))
    if "memory" in parts:
        results = compare(REDUCED, (640, 360), [200, 500, 2000], ["stream", "transformers", "encode"])
        kept = ("frames", "tokens", "out_of_memory", "peak_memory_bytes")  # a reduced tower's times say nothing
        for rows in results["series"].values():
            rows[:] = [{key: row[key] for key in kept if key in row} for row in rows]
        publish("versus-memory", results)
    if "plot" in parts:
        plot()
