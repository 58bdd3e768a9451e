"""Finds moments in an index."""

from moonvit3d._utils.files import StrPath
from moonvit3d.index.discovery import absolute
from moonvit3d.index.hits import Filters, Hit, select_hits
from moonvit3d.index.info import Info, read_info
from moonvit3d.index.models import LazyEncoder, LoadOptions
from moonvit3d.index.queries import Example, example_query, text_query
from moonvit3d.index.scan import scan
from moonvit3d.index.storage.header import require_header
from moonvit3d.inference.encoder import Encoder


class Index:
    """An open index. It loads its model for the first query that needs it, and keeps it.

    Every query sees the rows that are committed at that time, also while a build is running.

    Args:
        folder: The index.
        encoder: Its model, if that is loaded already, or has moved.

    Raises:
        ValueError: The folder holds no index.
    """

    def __init__(self, folder: StrPath, *, encoder: Encoder | LoadOptions | None = None) -> None:
        self.folder = absolute(folder)
        self._identity = require_header(self.folder).settings.model
        self._model = LazyEncoder(self.folder, self._identity, encoder)

    def search(
        self,
        text: str | None = None,
        *,
        like: "Example | None" = None,
        top: int = 10,
        under: StrPath | None = None,
        kind: str | None = None,
        min_score: float | None = None,
        per_file: int | None = None,
    ) -> list[Hit]:
        """Find the moments that best match a text or an example.

        Args:
            text: What to look for. It needs a model with a text encoder.
            like: Instead of a text, an image, a video, an `Embedding`, a `Hit` or a vector.
            top: The most hits to return.
            under: Only files in this folder, at any depth.
            kind: Only "image" or only "video".
            min_score: Only hits whose cosine is at least this.
            per_file: The most hits from any one file.

        Returns:
            The hits, best first.

        Raises:
            ValueError: An option is invalid, the model is not the index's own, or a part is damaged.
            MediaError: The example cannot be read.
        """
        if (text is None) == (like is None):
            raise ValueError("Search for either a text or an example (like=, --like), one of the two.")
        filters = Filters(top, None if under is None else str(absolute(under)), kind, min_score, per_file)
        header = require_header(self.folder)
        if header.settings.model.fingerprint != self._identity.fingerprint:
            raise ValueError(f"{self.folder}: has been built anew, by {header.settings.model}. Open it again.")

        if text is None:
            query = example_query(like, self.folder, header, self._model)
        else:
            query = text_query(text, self.folder, header, self._model)
        return select_hits(scan(self.folder, header, query), filters)

    def info(self) -> Info:
        """Check every part and look for every file. No model is loaded.

        Returns:
            The settings, counts and size, with the failures, warnings, missing files and damaged parts.

        Raises:
            ValueError: The folder no longer holds an index, or holds a part of another one.
        """
        return read_info(self.folder)

    def __repr__(self) -> str:
        return f"Index({str(self.folder)!r})"


def search(
    folder: StrPath,
    *,
    text: str | None = None,
    like: "Example | None" = None,
    top: int = 10,
    encoder: Encoder | None = None,
    under: StrPath | None = None,
    kind: str | None = None,
    min_score: float | None = None,
    per_file: int | None = None,
) -> list[Hit]:
    """Open an index for one query. For several, keep an `Index`, which loads its model once.

    Args:
        folder: The index.
        text: What to look for. It needs a model with a text encoder.
        like: Instead of a text, an image, a video, an `Embedding`, a `Hit` or a vector.
        top: The most hits to return.
        encoder: The index's model, if that is loaded already, or has moved.
        under: Only files in this folder, at any depth.
        kind: Only "image" or only "video".
        min_score: Only hits whose cosine is at least this.
        per_file: The most hits from any one file.

    Returns:
        The hits, best first.

    Raises:
        ValueError: There is no index, an option is invalid, the model is not the index's own, or a part is damaged.
        MediaError: The example cannot be read.
    """
    index = Index(folder, encoder=encoder)
    return index.search(text, like=like, top=top, under=under, kind=kind, min_score=min_score, per_file=per_file)
