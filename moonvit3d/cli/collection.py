"""index, search, info and timeline."""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.console import printable, printable_json
from moonvit3d._utils.files import check_output_file, check_png_output, expand_home
from moonvit3d.cli.options import (
    SOME_FILES_FAILED,
    AsJson,
    Device,
    Dtype,
    Loading,
    media_or_embedding,
    with_option_groups,
)
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling

_LISTED = 20  # of each kind of problem, by `info`

Folder = Annotated[Path, Argument(metavar="DIR", help="The index's folder.")]


@with_option_groups
def index(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The index's folder.")],
    loading: Loading,
    sampling: Sampling,
    paths: Annotated[
        list[Path] | None, Argument(metavar="PATH", help="Files and folders. Default: those of earlier runs.")
    ] = None,
    model: Annotated[
        str | None, Option(help=f"A hub id or a folder. Default: the index's own, or for a new one {DEFAULT_MODEL}.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave out what matches, from now on, and remove its rows.")
    ] = None,
    include: Annotated[list[str] | None, Option(metavar="GLOB", help="Lift an earlier --exclude.")] = None,
    prune: Annotated[bool, Option("--prune", help="Erase the rows of missing files under these paths.")] = False,
    scheduler: Annotated[str | None, Option(help="The address of a Dask cluster to run on.")] = None,
) -> None:
    """Embed a library of images and videos for search.

    A rerun does only what changed, with the index's own model and sampling. Exits with 3 if some files failed.

    \b
    Example:
      moonvit3d index ~/Videos -o ~/Videos/index --exclude drafts
    """
    from moonvit3d.index import build_index

    report = build_index(
        paths or None,
        output,
        model,
        sampling,
        exclude=exclude or (),
        include=include or (),
        prune=prune,
        workers=loading.workers,
        scheduler=scheduler,
        progress=True,
        load_options=loading.fastest_options,
    )
    for cause in report.failures.values():
        print(f"failed: {printable(cause)}", file=sys.stderr)
    print(report)
    if report.failures:
        raise Exit(SOME_FILES_FAILED)


@dataclass(frozen=True)
class _Filters:
    """The options of `Index.search` that choose among the hits."""

    top: Annotated[int, Option(help="How many moments to list.")] = 10
    under: Annotated[Path | None, Option(metavar="DIR", help="Only files in this folder.")] = None
    kind: Annotated[str | None, Option(metavar="image|video", help="Only files of this kind.")] = None
    min_score: Annotated[float | None, Option(help="Only hits with at least this cosine.")] = None
    per_file: Annotated[int | None, Option(help="At most this many hits from one file.")] = None
    after: Annotated[str | None, Option(metavar="DATE", help="Only files captured from then on, as 2024-06-30.")] = None
    before: Annotated[str | None, Option(metavar="DATE", help="Only files captured before then.")] = None
    missing: Annotated[bool, Option("--missing", help="Also list absent and changed files, marked.")] = False


@with_option_groups
def search(
    folder: Folder,
    filters: _Filters,
    text: Annotated[str | None, Argument(metavar="TEXT", help="What to look for.")] = None,
    like: Annotated[
        str | None,
        Option(metavar="FILE", help="Instead of a text: an image, a clip, a saved embedding or a .npy vector."),
    ] = None,
    at: Annotated[
        float | None, Option(metavar="SECONDS", help="With --like, use this moment of an indexed file, such as a hit.")
    ] = None,
    sheet: Annotated[Path | None, Option(metavar="PNG", help="Also draw the hits, up to 200, into this file.")] = None,
    clips: Annotated[Path | None, Option(metavar="DIR", help="Also write each hit as a clip or a picture.")] = None,
    model: Annotated[str | None, Option(help="Where the index's model is now, if it has moved.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    as_json: AsJson = False,
) -> None:
    """Find moments in an index by text or by example.

    \b
    Example:
      moonvit3d search ~/Videos/index "a dog on a beach" --clips hits
    """
    from moonvit3d.index import Index, draw_sheet, write_clips
    from moonvit3d.index.outputs import time_range

    if at is not None and like is None:
        raise BadParameter("it needs --like, the file that the moment is in", param_hint="--at")
    if sheet:
        check_png_output(sheet, inputs=[like] if like else [])
    if clips:
        check_output_file(clips / "001.mp4")

    example = None if like is None else _example(like, at)
    opened = Index(folder, encoder=model, load_options={"device": device, "dtype": dtype, "quantize": "auto"})
    hits = opened.search(text, like=example, **vars(filters))
    if as_json:
        print(printable_json([{name: value for name, value in vars(hit).items() if value is not None} for hit in hits]))
    else:
        for hit in hits:
            probability = "" if hit.probability is None else f"p={hit.probability:.3f}  "
            mark = "  (missing)" if hit.missing else ""
            print(f"{hit.score:6.3f}  {probability}{time_range(hit):<27}  {printable(hit.path)}{mark}")
        if not hits:
            print("Nothing was found.", file=sys.stderr)

    if sheet:
        draw_sheet(hits, sheet)
    if clips:
        write_clips(hits, clips)


def _example(path: str, at_seconds: float | None) -> Any:
    """What --like names: a moment of an indexed file, a NumPy vector, a saved embedding, or media."""
    import numpy as np

    from moonvit3d.index import Hit

    if at_seconds is not None:
        return Hit(path, at_seconds, at_seconds, score=1.0)
    if not path.lower().endswith(".npy"):
        return media_or_embedding(path)
    try:
        return np.load(expand_home(path))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path}: is not an array of numbers. Write a vector with numpy.save.") from error


def info(folder: Folder, as_json: AsJson = False) -> None:
    """Show an index's settings, size and problems.

    \b
    Example:
      moonvit3d info ~/Videos/index
    """
    from moonvit3d.index import Index

    about = Index(folder).info()
    if as_json:
        print(printable_json(asdict(about) | {"sampling": about.sampling.to_dict()}))
        return

    print(f"format    version {about.format_version}")
    print(f"model     {printable(str(about.model))}")
    options = [f"{name}={value}" for name, value in about.sampling.to_dict().items()]
    print(f"sampling  {', '.join(options) or 'the defaults of the model'}")
    outdated = f", of which {about.outdated:,} by an earlier release's method" if about.outdated else ""
    print(f"files     {about.files:,}{outdated}")
    print(f"rows      {about.rows:,}")
    print(f"size      {about.size_bytes / 1e6:,.1f} MB")
    _print_list("paths", about.paths)
    _print_list("excluded", about.exclusions)
    _print_list("failed", list(about.failures.values()))
    _print_list("warnings", [f"{path}: {' '.join(messages)}" for path, messages in about.warnings.items()])
    _print_list("missing", about.missing)
    _print_list("damaged", about.damaged_parts)


def _print_list(title: str, lines: list[str]) -> None:
    print(f"{title:<10}{len(lines):,}")
    for line in lines[:_LISTED]:
        print(f"  {printable(line)}")
    if len(lines) > _LISTED:
        print(f"  and {len(lines) - _LISTED:,} more, which --json lists")


@with_option_groups
def timeline(
    video: Annotated[str, Argument(metavar="VIDEO", help="A video, or its saved embedding.")],
    labels: Annotated[list[str], Argument(metavar="TEXT", help="What it may show.")],
    loading: Loading,
    sampling: Sampling,
    model: Annotated[
        str | None, Option(help=f"A hub id or a folder. Default: an embedding's own, or else {DEFAULT_MODEL}.")
    ] = None,
    min_score: Annotated[
        float | None, Option(help="The probability below which no text fits. With 0, the best always does.")
    ] = None,
    smoothing: Annotated[float | None, Option(help="The cost of a change of label. 0 turns it off.")] = None,
    plot: Annotated[Path | None, Option(metavar="PNG", help="Also draw it, with thumbnails, into this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Label a video over time by text.

    \b
    Example:
      moonvit3d timeline walk.mp4 "a bird" "a street" --plot walk.png
    """
    from moonvit3d.media.schedule import clock
    from moonvit3d.timeline import NO_LABEL, check_options, label_timeline, plot_timeline

    if plot:
        require_extra("plot", "--plot")
        check_png_output(plot, inputs=[video])
    media = media_or_embedding(video)
    given = {name: value for name, value in (("min_score", min_score), ("smoothing", smoothing)) if value is not None}
    check_options(media, labels, sampling, **given)

    own_model = None if isinstance(media, str) else media.model.source
    encoder = replace(loading, model=model or own_model or DEFAULT_MODEL).load(fastest=True)
    segments = label_timeline(media, labels, encoder, sampling, progress=True, **given)
    if as_json:
        print(printable_json([asdict(segment) for segment in segments]))
    else:
        for segment in segments:
            times = f"{clock(segment.start_seconds)} - {clock(segment.end_seconds)}"
            print(f"{times}  {segment.score:.4f}  {printable(segment.label or NO_LABEL)}")

    if plot:
        plot_timeline(segments, plot, video=media if isinstance(media, str) else None)
