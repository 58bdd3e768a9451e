"""How well the feed keeps up: photos beside a plain Pillow loop, overlap with the model, and memory. About 2 minutes.

Usage: python benchmarks/feed.py
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
from PIL import Image

from material import THINGS, photo
from measuring import interleave, publish, ratio, seconds_of, spread
from moonvit3d import Encoder, plan
from moonvit3d.benchmark.isolation import peak_memory_bytes, reset_peak_memory, run_isolated
from moonvit3d.preprocess import grouping

TINY = Path(__file__).parents[1] / "tests/data/checkpoints/kimi-k25-tiny"  # so small that only the feed counts


def write_photos(folder: Path) -> list[Path]:
    """12 megapixels each, with sensor noise so that they are as large as a phone's."""
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for name, file in THINGS.items():
        pixels = np.asarray(photo(file).resize((4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{name}.jpg", quality=90)
    return sorted(folder.glob("*.jpg"))


def photos(paths: list[Path]) -> dict[str, Any]:
    encoder = Encoder.from_pretrained(TINY, device="cpu")
    rows, columns = plan(paths[0], encoder.config).grid_hw
    size = columns * encoder.config.patch_size, rows * encoder.config.patch_size
    contenders = {
        "pillow": lambda: [Image.open(path).resize(size, Image.Resampling.BICUBIC) for path in paths],
        "encode": partial(encoder.encode, paths),
        "one_worker": partial(Encoder(encoder.model, workers=1).encode, paths),
    }
    seconds = interleave(contenders, 5)
    return {f"{name}_speedup": ratio(seconds["pillow"], seconds[name]) for name in ("encode", "one_worker")}


def overlap() -> dict[str, float]:
    """30 images, each a whole batch, with 0.1 s of sleep in the feed and 0.1 s in the model. One worker."""
    encoder, cut_patches = Encoder.from_pretrained(TINY, device="cpu", workers=1), grouping.cut_patches
    encoder.model.tower.register_forward_pre_hook(lambda _, inputs: time.sleep(0.1 * len(inputs[1])))
    with (
        mock.patch.object(grouping, "cut_patches", lambda *arguments: time.sleep(0.1) or cut_patches(*arguments)),
        mock.patch("moonvit3d.preprocess.cost.batch_patches", return_value=4),
    ):
        return spread([seconds_of(partial(encoder.encode, [np.zeros((28, 28, 3), np.uint8)] * 30)) for _ in range(3)])


def _extra_memory(paths: list[Path]) -> dict[str, int]:
    encoder = Encoder.from_pretrained(TINY, device="cpu")
    before = psutil.Process().memory_info().rss
    reset_peak_memory()
    encoder.encode(paths, tokens=False)
    return {"extra_bytes": peak_memory_bytes() - before}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files = write_photos(Path(folder))
        memory = {len(files) * n: run_isolated(partial(_extra_memory, files * n), 10**10) for n in (2, 20)}
        publish("feed", {"photos": photos(files * 3), "overlap_seconds": overlap(), "memory_by_photos": memory})
