"""What an index's defaults lose, against every frame encoded exactly. About 30 minutes on two cores.

The defaults are SigLIP 2 in the fastest precision, scaled by the decoder, with a row for each frame that changed.
FOOTAGE holds actions/, captions/ and workouts/, each with a labels.csv, and videos in still/. docs/quality.md says
where they come from.

Usage: python benchmarks/quality.py FOOTAGE [labelled] [still] [needles]
"""

import random
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from material import THINGS, photo, write_video
from measuring import SIGLIP2, publish
from moonvit3d import Embedding, Encoder, Sampling, read_frames
from moonvit3d.evaluation import read_labels, score_vectors
from moonvit3d.inference.jobs import search_job
from moonvit3d.inference.pipeline import embed_each
from moonvit3d.sampling import search_sampling

WORDINGS = ("{}", "a video of {}", "a photo of {}")
NEEDLE_AREAS, HAYSTACK_FRAMES = (1, 0.1, 0.025), 32


@cache
def encoder(quantize: str | None = None) -> Encoder:
    return Encoder.from_pretrained(SIGLIP2, device="cpu", quantize=quantize)


def by_default(paths: list[Path]) -> list[Embedding]:
    model = encoder("auto").model
    jobs = [search_job(path, search_sampling(None, model.config), model.config) for path in paths]
    return [result.embedding for result in embed_each(model, jobs)]


def every_frame(paths: list[Path]) -> list[Embedding]:
    return encoder().encode(paths, Sampling(frames_per_group=1), tokens=False)


def cosines_to_rows(exact: Embedding, rows: Embedding) -> torch.Tensor:
    """Of each frame's exact vector and the row that stands for it."""
    standing_in = torch.searchsorted(rows.start_seconds, exact.start_seconds, right=True) - 1
    return torch.linalg.vecdot(exact.vectors, rows.vectors[standing_in])


def labelled(folder: Path) -> dict[str, Any]:
    results = {}
    for name in ("actions", "captions", "workouts"):
        labels = read_labels(folder / name / "labels.csv")
        examples = labels.of_split(None)[1]
        paths, texts = (list(dict.fromkeys(getattr(each, field) for each in examples)) for field in ("path", "text"))
        matches = [(paths.index(each.path), texts.index(each.text)) for each in examples]
        exact, rows = every_frame(paths), by_default(paths)
        vectors = {
            "default": torch.stack([each.vector for each in rows]),
            "every frame": torch.stack([each.vector for each in exact]),
            "half of the frames": F.normalize(torch.stack([each.vectors[::2].mean(0) for each in exact])),
        }
        pairs = zip(exact, rows, strict=True)
        encoded = torch.cat([cosines_to_rows(a, b)[torch.isin(a.start_seconds, b.start_seconds)] for a, b in pairs])
        results[name] = {
            "clips": len(paths),
            "row_cosine": {"mean": encoded.mean().item(), "min": encoded.min().item()},
        }
        for wording in WORDINGS:
            queries = encoder().encode_text(texts, template=wording)
            scores = {method: score_vectors(labels.kind, each, queries, matches) for method, each in vectors.items()}
            results[name][wording] = {method: str(next(iter(each.values()))) for method, each in scores.items()}
    return results


def still(folder: Path) -> dict[str, Any]:
    paths, results = sorted((folder / "still").glob("*.mp4")), {}
    for path, exact, rows in zip(paths, every_frame(paths), by_default(paths), strict=True):
        cosines = cosines_to_rows(exact, rows)
        results[path.stem] = {"frames": len(cosines), "rows": len(rows.vectors)}
        results[path.stem]["cosine"] = {"mean": cosines.mean().item(), "min": cosines.min().item()}
    return results


def hide_photos(haystack: Path, area: float, path: Path) -> list[float]:
    """Writes the video with each of eight photos in one frame, and gives their times."""
    rng = random.Random(f"{haystack.name} {area}")
    frames = [Image.fromarray(each.pixels) for each in read_frames(haystack, Sampling(end_seconds=HAYSTACK_FRAMES / 2))]
    places = rng.sample(range(len(frames)), len(THINGS))
    for place, file in zip(places, THINGS.values(), strict=True):
        size = [round(side * area**0.5) for side in frames[place].size]
        corner = [rng.randint(0, whole - part) for whole, part in zip(frames[place].size, size, strict=True)]
        frames[place].paste(ImageOps.fit(photo(file), size), corner)
    write_video(path, map(np.asarray, frames), fps=2, options={"preset": "veryfast"})
    return [place / 2 for place in places]


def needles(folder: Path) -> dict[str, Any]:
    """A needle is found if it is the first hit for its name."""
    results: dict[str, Any] = {}
    haystacks = sorted((folder / "still").glob("*.mp4"))
    with tempfile.TemporaryDirectory() as scratch:
        for area in NEEDLE_AREAS:
            paths = [Path(scratch) / each.name for each in haystacks]
            times = [hide_photos(haystack, area, path) for haystack, path in zip(haystacks, paths, strict=True)]
            found = results[f"{area} of the frame"] = {"hidden": len(paths) * len(THINGS)}
            for method, videos in (("default", by_default(paths)), ("every frame", every_frame(paths))):
                found[method] = {}
                for wording in WORDINGS:
                    queries = encoder().encode_text(list(THINGS), template=wording)
                    best = torch.stack([each.start_seconds[(each.vectors @ queries.T).argmax(0)] for each in videos])
                    found[method][wording] = int((best == torch.tensor(times)).sum())
    return results


if __name__ == "__main__":
    for part in (still, needles, labelled):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            publish(f"quality-{part.__name__}", {"encoder": repr(encoder("auto")), **part(Path(sys.argv[1]))})
