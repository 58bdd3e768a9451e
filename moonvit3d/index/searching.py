"""Finds moments in an index."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from moonvit3d._utils.paths import StrPath, expand_home
from moonvit3d._utils.validation import require_int
from moonvit3d.checkpoints.identity import ModelIdentity
from moonvit3d.index.parts import Floats, Part, Settings, list_parts
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import Media

# A neighbouring group joins a hit if it falls short of the hit's score by less than this share of the way to the
# median score. Text and picture queries score on very different scales, so no fixed margin serves both.
_MERGE_SHARE = 0.25
_MERGE_AT_LEAST = 0.01  # for an index that shows one thing throughout


@dataclass(frozen=True)
class Hit:
    path: str
    start_seconds: float
    end_seconds: float
    score: float  # the cosine of its best group


def search(
    folder: StrPath, *, text: str | None = None, like: Media = None, top: int = 10, encoder: Encoder | None = None
) -> list[Hit]:
    """The best moments for a text, or for an example image, clip or Embedding, best first.

    The index's own model is loaded, unless it is passed as `encoder`: for many queries, or if it has moved.
    """
    if (text is None) == (like is None):
        raise ValueError("Search for either a text or an example (like=, --like), one of the two.")
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise ValueError(f"The text to search for is {text!r}. Describe what to find.")
    top, parts = require_int("top", top), list_parts(expand_home(folder))
    if not parts:
        raise ValueError(f"{folder}: holds no index. Build one with `moonvit3d index`.")
    with parts[0].open("rb") as file:
        settings = Part(file).settings
    if isinstance(like, Embedding):
        _check_model(folder, settings, like.model)
        return scan(parts, settings, like.vector.numpy(), top)
    encoder = _own_encoder(folder, settings, encoder)
    if text is None:
        whole = replace(settings.sampling, start_seconds=None, end_seconds=None)
        (example,) = encoder.encode([like], whole, tokens=False)
        query = example.vector
    elif encoder.model.text_encoder_files is None:
        raise ValueError(f"{folder}: its model, {settings.model}, has no text encoder. Search by example with --like.")
    else:
        query = encoder.encode_text(text)[0]
    return scan(parts, settings, query.numpy(), top)


def _own_encoder(folder: StrPath, settings: Settings, encoder: Encoder | None) -> Encoder:
    model = settings.model
    if encoder is None:
        if model.source is None:
            raise ValueError(f"{folder}: was built by a model that is saved nowhere. Pass that model as encoder=.")
        encoder = Encoder.from_pretrained(model.source, revision=model.revision)
    _check_model(folder, settings, encoder.model.identity)
    return encoder


def _check_model(folder: StrPath, settings: Settings, used: ModelIdentity) -> None:
    if used.fingerprint != settings.model.fingerprint:
        raise ValueError(f"{folder}: was built by {settings.model}, not by {used}. Use that model, or index again.")


def _score_part(path: Path, settings: Settings, query: Floats) -> tuple[Floats, pa.Table]:
    with path.open("rb") as file:
        part = Part(file)
        if not part.settings.match(settings):
            raise ValueError(f"{path}: was built by {part.settings}, unlike the other parts. Move it out.")
        return part.score(query), part.read(["path", "group", "start_seconds", "end_seconds"])


def scan(parts: list[Path], settings: Settings, query: Floats, top: int) -> list[Hit]:
    """Exact: every row is scored. Embeddings pass through a small buffer, and only the scores are kept."""
    with ThreadPoolExecutor(4) as pool:
        per_part, tables = zip(*pool.map(partial(_score_part, settings=settings, query=query), parts), strict=True)
    scores, rows = np.concatenate(per_part), pa.concat_tables(tables)
    if not len(scores):
        return []
    begins_file, median = np.append(rows["group"].to_numpy() == 0, True), np.median(scores)
    taken, hits = np.zeros(len(scores), bool), list[Hit]()
    for peak in np.argsort(-scores):
        if len(hits) == top:
            break
        if taken[peak]:
            continue
        floor = scores[peak] - max(_MERGE_SHARE * (scores[peak] - median), _MERGE_AT_LEAST)
        first = last = int(peak)
        while not begins_file[first] and not taken[first - 1] and scores[first - 1] >= floor:
            first -= 1
        while not begins_file[last + 1] and not taken[last + 1] and scores[last + 1] >= floor:
            last += 1
        taken[first : last + 1] = True
        span = rows["start_seconds"][first].as_py(), rows["end_seconds"][last].as_py()
        hits.append(Hit(rows["path"][first].as_py(), *span, float(scores[peak])))
    return hits
