"""timeline."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.console import printable, printable_json
from moonvit3d._utils.files import check_output_file
from moonvit3d.cli.options import Json, Loading, media_or_embedding, with_option_groups
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling


@dataclass(frozen=True)
class TimelineLoading(Loading):
    model: Annotated[
        str | None, Option(help=f"A hub id or a folder. Default: an embedding's own, or else {DEFAULT_MODEL}.")
    ] = None  # type: ignore[assignment]


@with_option_groups
def timeline(
    video: Annotated[str, Argument(metavar="VIDEO", help="A video, or its saved embedding.")],
    labels: Annotated[list[str], Argument(metavar="TEXT", help="What it may show.")],
    loading: TimelineLoading,
    sampling: Sampling,
    min_score: Annotated[
        float | None, Option(help="The probability below which no text fits. With 0, the best always does.")
    ] = None,
    smoothing: Annotated[float | None, Option(help="The cost of a change of label. 0 turns it off.")] = None,
    plot: Annotated[Path | None, Option(metavar="PNG", help="Also draw it, with thumbnails, into this file.")] = None,
    as_json: Json = False,
) -> None:
    """Label a video over time by text.

    \b
    Example:
      moonvit3d timeline walk.mp4 "a bird" "a street" --plot walk.png
    """
    from moonvit3d.media.schedule import clock
    from moonvit3d.timeline import label_timeline, plot_timeline
    from moonvit3d.timeline.labelling import check_options
    from moonvit3d.timeline.plot import NO_LABEL

    if plot:
        require_extra("plot", "--plot")
        check_output_file(plot, inputs=[video])
    media = media_or_embedding(video)
    given = {name: value for name, value in (("min_score", min_score), ("smoothing", smoothing)) if value is not None}
    check_options(media, labels, sampling, **given)

    own_model = None if isinstance(media, str) else media.model.source
    encoder = replace(loading, model=loading.model or own_model or DEFAULT_MODEL).load(fastest=True)
    segments = label_timeline(media, labels, encoder, sampling, progress=True, **given)
    if as_json:
        print(printable_json([asdict(segment) for segment in segments]))
    else:
        for segment in segments:
            times = f"{clock(segment.start_seconds)} - {clock(segment.end_seconds)}"
            print(f"{times}  {segment.score:.4f}  {printable(segment.label or NO_LABEL)}")

    if plot:
        plot_timeline(segments, plot, video=media if isinstance(media, str) else None)
