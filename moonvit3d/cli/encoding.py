"""embed, plan and extract."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import moonvit3d
from moonvit3d._utils.memory import require_room_for_tokens
from moonvit3d._utils.paths import check_output_file
from moonvit3d.cli.options import DEFAULT_MODEL, Json, Loading, Model, with_option_groups
from moonvit3d.sampling import Sampling

Input = Annotated[str, Argument(metavar="INPUT", help="An image or video file.")]


@with_option_groups
def embed(
    media: Input,
    output: Annotated[Path, Option("--output", "-o", help="The safetensors file to write.")],
    loading: Loading,
    sampling: Sampling,
    tokens: Annotated[bool, Option(help="With --no-tokens, only vectors are kept.")] = True,
) -> None:
    """Embed an image or a video into a safetensors file."""
    check_output_file(output, inputs=[media, loading.model])
    planned = moonvit3d.plan(media, loading.model, sampling)  # a bad input is refused before any weights are fetched
    if tokens and not planned.is_upper_bound:
        half_precision = loading.dtype in ("bfloat16", "float16")
        require_room_for_tokens(media, (planned.output_bytes + planned.memory_bytes) // (2 if half_precision else 1))
    embedding = loading.load().encode(media, sampling, tokens=tokens, progress=True)
    embedding.save(output)
    print(f"{output}: {embedding}")


@with_option_groups
def plan(media: Input, sampling: Sampling, model: Model = DEFAULT_MODEL, as_json: Json = False) -> None:
    """Show what embedding an input would take, without fetching weights."""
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
    source: Annotated[str, Argument(help="A hub id or a folder.")],
    folder: Annotated[Path, Argument(help="The folder to write.")],
) -> None:
    """Save a model's vision encoder as a standalone folder."""
    from moonvit3d.model.extraction import extract_encoder

    extract_encoder(source, folder)
    print(f"Saved {source}'s vision encoder to {folder}")
