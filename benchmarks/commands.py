"""Whole commands, beside simple peers and an earlier release. About 8 minutes.

indexing: `index` on 40 s of a fixed camera from FOOTAGE/still, enlarged to 1080p at 30 fps with sensor noise, in H.264
  with a key frame every 2 s. The time of `index` on one frame is taken off as its start-up.
asking: `ask` on the sample video, from the start of the process to its first word.
photos: 12-megapixel JPEGs through `encode`, with a model so small that only the reading counts.
starting: short commands beside importing torch.

Usage: python benchmarks/commands.py FOOTAGE --inputs FOLDER [--baseline CHECKOUT] [--only PART...]
"""

import subprocess
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from material import THINGS, photo, write_video
from measuring import ROOT, SIGLIP2, interleave, publish, ratio, spread, start_python, timing_options
from moonvit3d import Encoder, MoonViT3D, Sampling, plan, read_frames
from moonvit3d.index import Index

SAMPLE = ROOT / "examples/sample.mp4"


def python(*arguments: object, checkout: Path = ROOT) -> None:
    with start_python(*arguments, checkout=checkout, stderr=subprocess.STDOUT) as child:
        output = child.communicate()[0]
    assert child.returncode == 0, output.decode()


def write_camera(source: Path, path: Path) -> Path:
    grain = np.random.default_rng(0).integers(0, 9, (7, 1080, 1920, 1), np.uint8)
    frames = (
        np.minimum(np.asarray(Image.fromarray(frame.pixels).resize((1920, 1080), Image.Resampling.BILINEAR)), 247)
        + grain[number % 7]
        for number, frame in enumerate(read_frames(source, Sampling(fps=30, end_seconds=40)))
    )
    return write_video(path, frames, fps=30, options={"g": "60", "preset": "veryfast", "crf": "21"})


def make_inputs(footage: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "camera.mp4").exists():
        write_camera(footage / "still/room.mp4", folder / "unfinished.mp4").rename(folder / "camera.mp4")
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)  # makes them as large as a phone's
    for name, file in THINGS.items():
        if not (path := folder / f"{name}.jpg").exists():
            pixels = np.asarray(photo(file).resize((4000, 3000))) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def indexing(options: Namespace, scratch: Path) -> dict[str, Any]:
    video, indexes = options.inputs.resolve() / "camera.mp4", {}

    def decode() -> None:
        with av.open(video) as container:
            container.streams.video[0].thread_type = "AUTO"
            for _ in container.decode(video=0):
                pass

    def index(name: str, *flags: object, checkout: Path = ROOT) -> None:
        indexes[name] = tempfile.mkdtemp(dir=scratch)
        python("-m", "moonvit3d", "index", video, "-o", indexes[name], *flags, checkout=checkout)

    @torch.no_grad()
    def encode_rows() -> None:
        for grids in torch.tensor([[1, 14, 14]] * Index(indexes["default"]).info().rows).split(len(frames)):
            model.forward_vectors(frames[: len(grids)].flatten(0, 1), grids)

    model, frames = MoonViT3D.from_pretrained(SIGLIP2, device="cpu", quantize="auto"), torch.randn(5, 196, 3, 16, 16)
    flags = {"default": (), "keyframes_only": ("--keyframes-only",), "start-up": ("--end-seconds", 0.1)}
    runs = {name: partial(index, name, *each) for name, each in flags.items()}
    for name in ("default", "start-up") if options.baseline else ():
        runs[f"baseline {name}"] = partial(index, f"baseline {name}", *flags[name], checkout=options.baseline)
    for name in runs.keys() & {"start-up", "baseline start-up"}:
        runs[name]()  # reads the code and the weights from the disk
    seconds = interleave(runs | {"decoding": decode, "model": encode_rows}, options.rounds)

    def working(name: str, start: str = "start-up") -> list[float]:
        return np.subtract(seconds[name], seconds[start]).tolist()

    results = {"seconds": {name: spread(each) for name, each in seconds.items()}}
    for name in ("default", "keyframes_only"):
        rows = Index(indexes[name]).info().rows
        results[name] = {"rows": rows, "over_decoding": ratio(working(name), seconds["decoding"])}
    both = np.add(seconds["decoding"], seconds["model"]).tolist()
    results["default"]["over_decoding_plus_model"] = ratio(working("default"), both)
    if options.baseline:
        results["default"]["speedup"] = ratio(working("baseline default", "baseline start-up"), working("default"))
    return results | {"megabits_per_second": video.stat().st_size * 8 / 40e6}


def asking(options: Namespace, scratch: Path) -> dict[str, Any]:
    def first_word(checkout: Path, *flags: object) -> None:
        command = "-m", "moonvit3d", "ask", SAMPLE, "What is in this video?", *flags
        with start_python(*command, checkout=checkout, stderr=subprocess.DEVNULL) as child:
            assert child.stdout.read(1), "`ask` failed"
            child.kill()

    checkouts = {"default": ROOT} | ({"baseline": options.baseline} if options.baseline else {})
    for checkout in checkouts.values():
        first_word(checkout, "--end-seconds", 0.1)  # reads the code and the weights from the disk
    seconds = interleave({name: partial(first_word, each) for name, each in checkouts.items()}, options.rounds)
    results = {"seconds": {name: spread(each) for name, each in seconds.items()}}
    return results | ({"speedup": ratio(seconds["baseline"], seconds["default"])} if options.baseline else {})


def photos(options: Namespace, scratch: Path) -> dict[str, Any]:
    encoder = Encoder.from_pretrained(ROOT / "tests/data/checkpoints/kimi-k25-tiny", device="cpu")
    paths = sorted(options.inputs.glob("*.jpg")) * 3
    size = [side * encoder.config.patch_size for side in reversed(plan(paths[0], encoder.config).grid_hw)]
    contenders = {
        "pillow": lambda: [Image.open(path).resize(size, Image.Resampling.BICUBIC) for path in paths],
        "encode": partial(encoder.encode, paths),
    }
    encoder.encode(paths[:2])
    seconds = interleave(contenders, options.rounds)
    results = {"photos": len(paths), "seconds": {name: spread(each) for name, each in seconds.items()}}
    return results | {"speedup": ratio(seconds["pillow"], seconds["encode"])}


def starting(options: Namespace, scratch: Path) -> dict[str, Any]:
    command, index = partial(python, "-m", "moonvit3d"), scratch / "small"
    again = partial(command, "index", SAMPLE, "-o", index)
    again()
    commands = {"search": partial(command, "search", index, "a cat"), "info": partial(command, "info", index)}
    seconds = interleave(
        commands | {"index, with nothing to do": again, "torch": partial(python, "-c", "import torch")}, options.rounds
    )
    return {
        name: {"seconds": spread(each), "over_importing_torch": ratio(each, seconds["torch"])}
        for name, each in seconds.items()
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (indexing, asking, photos, starting)}
    parser = timing_options(__doc__, parts)
    parser.add_argument("footage", type=Path)
    arguments = parser.parse_args()
    make_inputs(arguments.footage, arguments.inputs)
    for part in [] if arguments.prepare else arguments.only:
        with tempfile.TemporaryDirectory() as temporary:
            publish(f"commands-{part}", parts[part](arguments, Path(temporary)), per_cpu=part == "indexing")
