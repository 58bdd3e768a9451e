"""Recognises by their content the files that need no embedding: those that were touched, moved or copied."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath

from moonvit3d._utils.console import progress_bar
from moonvit3d.index.changes import Changes
from moonvit3d.index.storage.entries import Entry, Record, Stamp, sha256_of
from moonvit3d.index.storage.store import Store


@dataclass
class Reuse:
    to_embed: dict[str, Record] = field(default_factory=dict)  # without a hash, if none was needed yet
    copies: dict[str, dict[str, Stamp]] = field(default_factory=dict)  # of the files in `to_embed`
    unchanged: int = 0
    reused: int = 0


def reuse_rows(store: Store, changes: Changes, *, progress: bool) -> Reuse:
    """Gives each file whose content the index knows the rows of that content. A file that moved is no longer `gone`.

    Only a file with the size of another is read here, so a first run starts to embed at once.
    """
    reuse, sources = Reuse(), _Sources(store, changes.gone)
    sizes = Counter(stamp.size for stamp in changes.to_check.values())
    sizes.update(record.stamp.size for record in store.catalog.records.values())
    total = sum(stamp.size for stamp in changes.to_check.values() if sizes[stamp.size] > 1)

    originals: dict[str, str] = {}  # hash -> the first new file that has it
    with progress_bar("Comparing", total, show=progress and total > 0) as advance:
        for path, stamp in changes.to_check.items():
            sha256 = sha256_of(path) if sizes[stamp.size] > 1 else None
            advance(stamp.size if sha256 else 0)
            if (source := sources.find(path, stamp, sha256)) is not None:
                old = store.get(source)
                entry = Entry(old.record._replace(stamp=stamp, sha256=sha256), old.rows)
                store.put(path, entry, renamed_from=source if source in changes.gone else None)
                changes.gone.discard(source)
                sources.add(path, sha256)
                reuse.unchanged += source == path
                reuse.reused += source != path
            elif sha256 and originals.setdefault(sha256, path) != path:
                reuse.copies.setdefault(originals[sha256], {})[path] = stamp
            else:
                reuse.to_embed[path] = Record(stamp, sha256)
    store.commit()
    return reuse


class _Sources:
    """Looks up the committed file that has some content."""

    def __init__(self, store: Store, gone: set[str]) -> None:
        self._records, self._gone = store.catalog.records, gone
        self._paths: dict[str | tuple[str, Stamp], list[str]] = defaultdict(list)
        for path, record in self._records.items():
            if record.sha256:
                self._paths[record.sha256].append(path)
            elif path in gone:  # version 1 has no hashes, but a move keeps the name, the size and the time
                self._paths[PurePath(path).name, record.stamp].append(path)

    def add(self, path: str, sha256: str | None) -> None:
        if sha256:
            self._paths[sha256].append(path)

    def find(self, path: str, stamp: Stamp, sha256: str | None) -> str | None:
        """The file itself comes first, and then one that is gone, which makes it a move rather than a copy."""
        own = self._records.get(path)
        if own and (own.sha256 == sha256 if own.sha256 else own.stamp == stamp):
            return path

        same_content = self._paths.get(sha256, []) if sha256 else []
        still_held = [
            other for other in same_content if other in self._records and self._records[other].sha256 == sha256
        ]
        if still_held:
            return next((other for other in still_held if other in self._gone), still_held[0])

        namesakes = self._paths.get((PurePath(path).name, stamp), [])
        return namesakes[0] if len(namesakes) == 1 and namesakes[0] in self._gone else None
