"""embed, plan, extract and export."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import moonvit3d
from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.console import printable
from moonvit3d._utils.files import check_output_file
from moonvit3d._utils.memory import require_room_for_tokens
from moonvit3d.cli.options import (
    SOME_FILES_FAILED,
    AsJson,
    FramesApart,
    Loading,
    ModelOrArchitecture,
    with_option_groups,
)
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling

InputFile = Annotated[str, Argument(metavar="INPUT", help="An image or video file.")]
ModelSource = Annotated[str, Argument(metavar="SOURCE", help="A hub id or a folder.")]


@with_option_groups
def embed(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT", help="Images, videos and folders; or a CSV file with a path column.")
    ],
    output: Annotated[
        str, Option("--output", "-o", help="For one file, NAME.safetensors or NAME.npy. For a data set, a folder.")
    ],
    loading: Loading,
    sampling: Sampling,
    tokens: Annotated[bool, Option(help="With --no-tokens, only vectors are kept.")] = True,
) -> None:
    """Embed an image, a video, or a whole data set.

    A data set becomes a folder with an embedding for each file, vectors.npy and vectors.csv. A rerun embeds only
    what is new or has changed. Exits with 3 if some files failed.

    \b
    Examples:
      moonvit3d embed walk.mp4 -o walk.safetensors --fps 1
      moonvit3d embed clips/ -o embedded --no-tokens
    """
    from moonvit3d.inference import dataset

    if not dataset.is_dataset(inputs, output):
        _embed_file(inputs[0], Path(output), loading, sampling, tokens)
        return
    listing = dataset.list_inputs(inputs, output)  # bad inputs are refused before any weights are fetched
    report = dataset.embed_dataset(listing, output, loading.load(), sampling, tokens=tokens, progress=True)
    for cause in report.failures:
        print(f"failed: {printable(cause)}", file=sys.stderr)
    print(report)
    if report.failures:
        raise Exit(SOME_FILES_FAILED)


def _embed_file(media: str, output: Path, loading: Loading, sampling: Sampling, tokens: bool) -> None:
    check_output_file(output, inputs=[media, loading.model])
    import numpy as np

    from moonvit3d.inference.dataset import OTHER_FORMATS
    from moonvit3d.media import open_media

    if output.suffix.lower() in OTHER_FORMATS:
        raise ValueError(f"{output}: embed writes no {output.suffix} files. Name it NAME.safetensors or NAME.npy.")
    as_vector = output.suffix.lower() == ".npy"
    tokens = tokens and not as_vector
    with open_media(media, loading.decoder) as source:
        planned = moonvit3d.plan(source, loading.model, sampling)
        source.verify()  # a bad input is refused before any weights are fetched
        if tokens and not planned.is_upper_bound:
            needed = planned.output_bytes + planned.memory_bytes
            require_room_for_tokens(media, needed // 2 if loading.dtype in ("bfloat16", "float16") else needed)
        embedding = loading.load().encode(source, sampling, tokens=tokens, progress=True)
    if as_vector:
        with atomic_file(output) as staged, staged.open("wb") as file:
            np.save(file, embedding.vector.numpy())
    else:
        embedding.save(output)
    print(f"{output}: {f'a vector of {len(embedding.vector):,} values' if as_vector else embedding}")


@with_option_groups
def plan(
    media: InputFile, sampling: Sampling, model: ModelOrArchitecture = DEFAULT_MODEL, as_json: AsJson = False
) -> None:
    """Show what embedding an input would take.

    No weights are fetched.

    \b
    Example:
      moonvit3d plan walk.mp4 --model moonshotai/Kimi-K2.5 --max-tokens 8000
    """
    planned = moonvit3d.plan(media, model, sampling)
    if as_json:
        print(json.dumps(asdict(planned)))
        return
    bound = "at most " if planned.is_upper_bound else ""
    rate = f" at {planned.fps:.4g} fps" if planned.fps else ""
    print(f"frames  {planned.frames:,}{rate}")
    print(f"grid    {planned.grid_hw[0]}x{planned.grid_hw[1]} patches a frame (max_patches {planned.max_patches})")
    print(f"groups  {bound}{planned.groups:,}")
    print(f"tokens  {bound}{planned.tokens:,}")
    print(f"FLOPs   {bound}{planned.flops:.3g}")
    print(f"memory  about {planned.memory_bytes / 1e6:,.0f} MB to run, in float32")
    print(f"output  {bound}{planned.output_bytes / 1e6:,.1f} MB")


def extract(
    source: ModelSource, folder: Annotated[Path, Argument(metavar="FOLDER", help="The folder to write.")]
) -> None:
    """Save a model's vision encoder as a standalone folder.

    \b
    Example:
      moonvit3d extract moonshotai/Kimi-K2.5 k25-tower
    """
    from moonvit3d.export import extract_encoder

    extract_encoder(source, folder)
    print(f"Saved {source}'s vision encoder to {folder}")


def export(
    source: ModelSource,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    frames_apart: FramesApart = None,
) -> None:
    """Write a model's vision encoder as an ONNX graph.

    It also prints how to preprocess frames for that graph.

    \b
    Example:
      moonvit3d export google/siglip2-base-patch16-224 -o tower.onnx
    """
    from moonvit3d.export import check_onnx_output, describe_preprocessing, export_onnx

    check_onnx_output(output, inputs=(source,))
    model = moonvit3d.MoonViT3D.from_pretrained(source, device="cpu", backend="torch")
    files, config = export_onnx(model, output, frames_apart=frames_apart), model.config
    print(f"Wrote {' and '.join(map(str, files))}")
    print("input   pixel_values  (groups, frames, 3, height, width)")
    print(f"output  tokens        (groups, tokens, {config.token_size})")
    print(f"output  vectors       (groups, {config.vector_size})")
    print(f"To preprocess:\n{describe_preprocessing(config)}")
