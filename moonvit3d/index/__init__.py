"""Embed whole collections into Parquet, and search them. Only embedding imports torch."""

from moonvit3d._utils.checks import require_extra

require_extra("index", "moonvit3d.index")

from moonvit3d.index.build import build_index  # noqa: E402
from moonvit3d.index.hits import Hit  # noqa: E402
from moonvit3d.index.outputs import draw_sheet, write_clips  # noqa: E402
from moonvit3d.index.searching import Index, search  # noqa: E402

__all__ = ["Hit", "Index", "build_index", "draw_sheet", "search", "write_clips"]
