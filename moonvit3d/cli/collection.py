"""index and search."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import moonvit3d
from moonvit3d._utils.paths import check_output_file
from moonvit3d.cli.options import Json, Loading, media_or_embedding, with_option_groups
from moonvit3d.sampling import Sampling

SOME_FILES_FAILED = 3


@with_option_groups
def index(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files and folders.")],
    output: Annotated[Path, Option("--output", "-o", help="The index's folder.")],
    loading: Loading,
    sampling: Sampling,
    scheduler: Annotated[str | None, Option(help="The address of a Dask cluster to run on.")] = None,
) -> None:
    """Embed images and videos into Parquet. A rerun does only what changed. Exits with 3 if some files failed."""
    from moonvit3d.index import build_index

    report = build_index(paths, output, loading.load(), sampling, scheduler=scheduler, progress=True)
    for cause in report.failures.values():
        print(f"failed: {cause}", file=sys.stderr)
    print(report)
    if report.failures:
        raise Exit(SOME_FILES_FAILED)


def search(
    folder: Annotated[Path, Argument(metavar="DIR", help="The index's folder.")],
    text: Annotated[str | None, Argument(help="What to look for.")] = None,
    like: Annotated[str | None, Option(help="Instead of a text, an example: an image, a clip or an embedding.")] = None,
    top: Annotated[int, Option(help="How many moments to list.")] = 10,
    sheet: Annotated[Path | None, Option(help="Also draw the hits into this PNG.")] = None,
    model: Annotated[str | None, Option(help="Where the index's model is now, if it has moved.")] = None,
    as_json: Json = False,
) -> None:
    """List the moments in an index that match a text or an example."""
    from moonvit3d.index import search as search_index
    from moonvit3d.index.sheet import draw_sheet, time_range

    if sheet:
        check_output_file(sheet, inputs=[like] if like else [])
    encoder = moonvit3d.Encoder.from_pretrained(model) if model else None
    hits = search_index(folder, text=text, like=like and media_or_embedding(like), top=top, encoder=encoder)
    if as_json:
        print(json.dumps([asdict(hit) for hit in hits], ensure_ascii=False))
    else:
        for hit in hits:
            print(f"{hit.score:6.3f}  {time_range(hit):<27}  {hit.path}")
    if sheet:
        draw_sheet(hits, sheet)
