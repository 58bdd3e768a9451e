"""Embed whole collections into Parquet, and search them."""

from moonvit3d._utils.extras import require_extra

require_extra("index", "moonvit3d.index")

from moonvit3d.index.building import build_index  # noqa: E402
from moonvit3d.index.searching import search  # noqa: E402

__all__ = ["build_index", "search"]
