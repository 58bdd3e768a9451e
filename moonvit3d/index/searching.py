"""An open index: what it holds, and the moments in it that match a text or an example."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from moonvit3d._utils.files import StrPath
from moonvit3d.config import ModelIdentity
from moonvit3d.index.header import IndexHeader, require_header, was_merged_away
from moonvit3d.index.hits import Filters, Hit, When, find_hits
from moonvit3d.index.locations import absolute, composed
from moonvit3d.index.model import IndexModel
from moonvit3d.index.parts import DamagedPartError, Floats
from moonvit3d.index.store import Store
from moonvit3d.media import Media, open_media
from moonvit3d.sampling import Sampling

if TYPE_CHECKING:
    from moonvit3d.inference.embedding import Embedding
    from moonvit3d.inference.encoder import Encoder

Like: TypeAlias = "Media | Embedding | Hit | Floats | Sequence[float]"
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Info:
    format_version: int
    model: ModelIdentity
    sampling: Sampling
    paths: list[str]  # those that runs were given
    exclusions: list[str]
    files: int
    outdated: int  # of those files, the ones whose rows are by a retired method
    rows: int
    parts: int
    size_bytes: int
    failures: dict[str, str]  # path -> cause, from all runs
    warnings: dict[str, tuple[str, ...]]
    missing: list[str]  # files that have rows, and are absent or have another size
    damaged_parts: list[str]


class Index:
    """An open index. It loads its model for the first query that needs it, and keeps it.

    Every query sees the rows that are committed at that time, also while a build is running.

    Args:
        folder: The index.
        encoder: Its model, if that is loaded already, or its folder, if it has moved.
        load_options: For `Encoder.from_pretrained`, if the model has to be loaded.

    Raises:
        ValueError: The folder holds no index.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        encoder: "Encoder | StrPath | None" = None,
        load_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = absolute(folder)
        self._identity = require_header(self.folder).settings.model
        self._model = IndexModel(self.folder, self._identity, encoder, load_options)

    def search(
        self,
        text: str | None = None,
        *,
        like: "Like | None" = None,
        top: int = 10,
        under: StrPath | None = None,
        kind: str | None = None,
        min_score: float | None = None,
        per_file: int | None = None,
        after: When | None = None,
        before: When | None = None,
        missing: bool = False,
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
            after: Only files from this date or time on, by their capture date or else their modification time.
                Without a time zone, it is read on the camera's clock.
            before: Only files from before this date or time.
            missing: Include files that are absent, or have another size than when they were indexed. Otherwise a
                warning says when they hold some of the best hits.

        Returns:
            The hits, best first.

        Raises:
            ValueError: An option is invalid, the model is not the index's own, or a part is damaged.
            MediaError: The example cannot be read.
        """
        if (text is None) == (like is None):
            raise ValueError("Search for either a text or an example (like=, --like), one of the two.")
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise ValueError(f"The text to search for is {text!r}. Describe what to find.")
        filters = Filters(top, under, kind, min_score, per_file, after, before, missing)
        query = self._example_vector(like) if text is None else self._model.encode_text(text)

        present, every = self._read(find_hits, query, filters)
        if under is not None and not every and not os.path.lexists(absolute(under)):
            _, any_hits = self._read(find_hits, query, Filters(1, under, missing=True))
            if not any_hits:  # so it is a typing error, and not an unplugged drive
                raise ValueError(f"{under}: no such folder, and the index has no files there. Check `under`.")
        if not missing and (left_out := [hit.path for hit in every if hit.missing]):
            warnings.warn(
                f"Left out {len(left_out)} of the best {len(every)} hit(s), which are in missing files such as "
                f"{left_out[0]}. To see them, use --missing or missing=True.",
                stacklevel=2,
            )
        hits = every if missing else present
        if text is None or self._model.scale_and_bias is None:
            return hits
        scale, bias = self._model.scale_and_bias
        return [replace(hit, probability=(1 + math.tanh((scale * hit.score + bias) / 2)) / 2) for hit in hits]

    def _read(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read` with the present header, and start again if a running build takes a part away meanwhile."""
        while True:
            header = require_header(self.folder)
            if header.settings.model.fingerprint != self._identity.fingerprint:
                raise ValueError(f"{self.folder}: has been built anew, by {header.settings.model}. Open it again.")
            try:
                return read(header, *arguments)
            except FileNotFoundError as error:
                if not was_merged_away(path := Path(error.filename)):
                    raise DamagedPartError(path, "is missing") from None

    def _example_vector(self, like: Any) -> Floats:
        """Only an image or a video needs the model."""
        if isinstance(like, Hit):
            return self._read(_stored_vector, str(absolute(like.path)), like.best_seconds)
        settings = self._read(lambda header: header.settings)
        if _is_vector(like):
            return _unit_vector(like, settings.width)
        if isinstance(like, str | Path):
            with open_media(like, quiet=True):  # a bad file is refused before the model loads
                pass

        from moonvit3d.inference.embedding import Embedding

        if isinstance(like, Embedding):
            self._model.check(like.model)
            return like.vector.numpy()
        whole = replace(settings.sampling, start_seconds=None, end_seconds=None)
        return self._model.encoder.encode([like], whole, tokens=False)[0].vector.numpy()

    def info(self) -> Info:
        """Check every part and look for every file. No model is loaded.

        Returns:
            The settings, counts and size, with the failures, warnings, missing files and damaged parts.

        Raises:
            ValueError: The folder no longer holds an index, or holds a part of another one.
        """
        return self._read(self._info)

    def _info(self, header: IndexHeader) -> Info:
        store = Store(header)
        return Info(
            format_version=store.version,
            model=header.settings.model,
            sampling=header.settings.sampling,
            paths=header.roots,
            exclusions=list(header.exclusions),
            files=len(store.records),
            outdated=sum(record.outdated_rows for record in store.records.values()),
            rows=sum(store.rows.values()),
            parts=len(store.rows),
            size_bytes=sum(path.stat().st_size for path in self.folder.glob("part-*.parquet")),
            failures=header.failures,
            warnings={path: record.warnings for path, record in store.records.items() if record.warnings},
            missing=[path for path, record in store.records.items() if record.is_missing(path)],
            damaged_parts=store.damaged,
        )

    def __repr__(self) -> str:
        return f"Index({str(self.folder)!r})"


def search(
    folder: StrPath,
    *,
    text: str | None = None,
    like: "Like | None" = None,
    top: int = 10,
    encoder: "Encoder | StrPath | None" = None,
    **filters: Any,
) -> list[Hit]:
    """Open an index for one query. For several, keep an `Index`, which loads its model once.

    `folder` and `encoder` are as for `Index`. The other arguments, the result and the errors are `Index.search`'s.
    """
    return Index(folder, encoder=encoder).search(text, like=like, top=top, **filters)


def _stored_vector(header: IndexHeader, path: str, seconds: float) -> Floats:
    """The vector of the row of this file that is on screen at that time."""
    for part in map(header.open_part, header.part_paths()):
        for stored, (record, _) in (part.records() if part.is_intact else part.read_all(header.settings)).items():
            if composed(part.relocation.locate(stored, size=record.size)) == composed(path):
                starts, ends, vectors = part.read_all(header.settings)[stored].rows
                row = np.searchsorted(starts, seconds + 0.0005, "right") - 1  # printed times are rounded to 1 ms
                if row < 0 or not seconds <= ends[-1]:
                    raise ValueError(f"{path}: is indexed from {starts[0]:g} to {ends[-1]:g} s, not at {seconds:g} s.")
                return np.array(vectors[row])
    raise ValueError(f"{path}: is not in the index {header.folder}. Index it, or pass the file itself as the example.")


def _is_vector(like: Any) -> bool:
    """An array of pixels has three or four dimensions."""
    if isinstance(like, list | tuple):
        return all(isinstance(value, Real) for value in like)
    return getattr(like, "ndim", None) in (1, 2)


def _unit_vector(values: Any, width: int) -> Floats:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    if np.ndim(values) == 2 and len(values) != 1:
        raise ValueError(f"The example holds {len(values):,} vectors. Search with one of them at a time.")
    vector = np.asarray(values, np.float64).ravel()
    if len(vector) != width:
        raise ValueError(f"The vector has {len(vector)} values, and those of the index have {width}.")
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise ValueError("The vector is zero or is not finite, so it has no direction to search in.")
    return (vector / length).astype(np.float32)
