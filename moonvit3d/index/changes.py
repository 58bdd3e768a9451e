"""Compares the files on disk with the records of an index: by size and modification time, and then by content."""

import hashlib
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from pathlib import Path, PurePath

from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.text import is_unicode
from moonvit3d.errors import MediaError
from moonvit3d.index.locations import Exclusions, lies_under, under_any
from moonvit3d.index.parts import Entry, Record, Stamp
from moonvit3d.index.store import Store
from moonvit3d.media import Source, open_media
from moonvit3d.media.files import Found, find_media


def stamp_of(path: str) -> Stamp:
    status = os.stat(path)  # noqa: PTH116 (pathlib is slow)
    return Stamp(status.st_size, status.st_mtime_ns)


def sha256_of(path: str) -> str | None:
    """None for a file that cannot be read. Embedding it will report why."""
    with suppress(OSError):
        if Path(path).is_file():  # a pipe would block
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def described(record: Record, source: Source) -> Record:
    """Adds the file's duration and date. If the file gives no date, the record keeps the one that it has."""
    captured = source.captured.isoformat() if source.captured else record.captured
    if source.captured and source.captured.tzinfo is UTC:  # Z marks that the camera's own clock is unknown
        captured = captured.replace("+00:00", "Z")
    return record._replace(duration=source.duration, captured=captured, outdated_date=False)


def dated(record: Record, path: str, *, is_copy: bool = True) -> Record:
    """The record for a file with this content. A move or a copy that left its sidecar behind keeps the date."""
    with suppress(MediaError), open_media(path, quiet=True) as source:
        return described(record if is_copy else record._replace(captured=""), source)
    return record


class Changes:
    """What a run has to do. Finding that out writes nothing. `given` is None for the paths of earlier runs."""

    def __init__(
        self, store: Store, given: list[str] | None, excluded: list[str], included: list[str], prune: bool
    ) -> None:
        header, self._store, self._prune, self._new_globs = store.header, store, prune, excluded
        self._is_given = (lambda path: True) if given is None else under_any(given)
        present = list(filter(os.path.lexists, given or ()))
        header.roots = list(dict.fromkeys([*header.roots, *present]))
        self._has_new_rules = _change_exclusions(store, excluded, included)
        self._is_left_out = Exclusions(header.exclusions, header.roots)

        # A damaged part may not be able to name its files, so then the paths of earlier runs are searched too.
        earlier = header.roots if given is None or store.damaged or included else []
        self._roots = list(dict.fromkeys([*present, *filter(os.path.exists, earlier)]))
        found = self._discover()
        self.passed_over, self.failures = found.passed_over, found.failures
        for path in store.lost:
            if not (os.path.lexists(path) or self._is_pruned(path)):
                self.failures[path] = f"{path}: its rows were damaged. They are made again once it can be read."

        is_removed = Exclusions([glob for glob, removes in header.exclusions.items() if removes], header.roots)
        self.excluded = {
            path
            for path in store.records
            if is_removed(path)
            or (self._is_pruned(path) and (self._is_left_out(path) or lies_under(path, found.system_folders)))
        }
        self.missing: set[str] = set()
        # Stamps are taken before reading, so a file that changes meanwhile is done again by the next run.
        self.to_check: dict[str, Stamp] = {}  # new or changed, or with a record that lacks something
        self._compare({path: own for path, own in store.records.items() if path not in self.excluded}, found.files)

    def _is_pruned(self, path: str) -> bool:
        return self._prune and self._is_given(path)

    def _discover(self) -> Found:
        own = os.path.realpath(self._store.folder)
        for root in filter(self._is_left_out, self._roots):
            warnings.warn(f"{root}: is excluded. To index it, lift the exclusion with --include.", stacklevel=4)

        def is_left_out(path: str, real: str) -> bool:
            is_part = real.endswith(".parquet") and real.startswith((f"{own}{os.sep}part-", f"{own}.damaged{os.sep}"))
            return is_part or self._is_left_out(path, real)

        found = find_media([*self._roots, *filter(os.path.isfile, self._store.lost)], is_left_out)
        for path in [path for path in found.files if not is_unicode(path)]:
            name = os.fsencode(path).decode(errors="backslashreplace")
            found.failures[name] = f"{name}: the name is not UTF-8, which Parquet needs. Rename it."
        found.files = list(filter(is_unicode, found.files))
        return found

    def _compare(self, records: Mapping[str, Record], found: list[str]) -> None:
        present = []
        for path, record in records.items():
            try:
                stamp = stamp_of(path)
            except OSError as error:
                if isinstance(error, FileNotFoundError | NotADirectoryError):  # no other error shows that it is absent
                    self.missing.add(path)
                continue
            present.append(path)
            has_changed = stamp != record.stamp
            if has_changed and record.size is not None and not any(map(self._is_given, (path, os.path.realpath(path)))):
                if stamp.size != record.size:  # it keeps its rows, since another volume may be mounted there
                    self.missing.add(path)
            elif has_changed or not record.sha256 or record.outdated_rows or record.outdated_date:
                self.to_check[path] = stamp

        new = [path for path in found if path not in records]
        known = set(map(os.path.realpath, present)) if new else set()
        for path in new:
            try:
                if os.path.realpath(path) not in known:  # otherwise it is a link to a file that has rows
                    self.to_check[path] = stamp_of(path)
            except OSError as error:
                self.failures[path] = f"{path}: cannot be opened ({error.strerror}). Check that it is no dead link."

    def require_nothing_to_do(self, refusal: OSError) -> None:
        """For a read-only index. A file that failed in an earlier run counts as a failure again, not as work."""
        records, failed = self._store.records, self._store.header.failures
        new = {path for path, stamp in self.to_check.items() if path not in records or records[path].stamp != stamp}
        removes = self.excluded or any(map(self._is_pruned, self.missing))
        if new - failed.keys() or removes or self._store.damaged or self._has_new_rules:
            raise refusal
        self.failures |= {path: failed[path] for path in new}

    def moved_into_excluded(self) -> set[str]:
        """The missing files whose content is in a file that this run's new globs exclude."""
        records, roots = {path: self._store.records[path] for path in self.missing}, self._store.header.roots
        files = find_media(roots).files if self._new_globs and records else []
        sizes, contents = {record.size for record in records.values()}, set[object]()
        for path in filter(Exclusions(self._new_globs, roots), files):
            with suppress(OSError):
                if (stamp := stamp_of(path)).size in sizes:
                    contents |= {sha256_of(path), (PurePath(path).name, stamp)}
        return {path for path, record in records.items() if _content(path, record) in contents}

    def to_prune(self) -> set[str]:
        """The missing files, and those that failed and whose rows are known to be of other content."""
        records = self._store.records
        failed = filter(self._is_pruned, self.failures.keys() & records.keys())
        changed = {path for path in failed if sha256_of(path) not in (None, records[path].sha256)}
        return changed | set(filter(self._is_pruned, self.missing))

    def update_header(self) -> None:
        """Forget the earlier failures that this run has tried again or left out, and the paths that it has pruned."""
        header, searched = self._store.header, set(self._roots)

        def is_settled(path: str) -> bool:
            was_tried = path in self.to_check or lies_under(path, searched)
            return was_tried or self._is_pruned(path) or self._is_left_out(path)

        header.failures = {path: cause for path, cause in header.failures.items() if not is_settled(path)}
        header.failures |= self.failures
        header.roots = [root for root in header.roots if os.path.exists(root) or not self._is_pruned(root)]  # noqa: PTH110


def _change_exclusions(store: Store, excluded: list[str], included: list[str]) -> bool:
    """Gives whether they have changed."""
    header, before = store.header, store.header.exclusions
    if unknown := [glob for glob in included if glob not in before]:
        warnings.warn(f"{unknown[0]!r} was not excluded. The exclusions are {[*before]}.", stacklevel=4)
    if header.is_lost:
        warnings.warn(
            f"{store.folder}: its list of paths and exclusions was damaged. What could be recovered is "
            f"{header.roots} and {[*before]}. Give any others again.",
            stacklevel=4,
        )
    header.exclusions = {glob: removes for glob, removes in before.items() if glob not in included}
    header.exclusions |= dict.fromkeys(excluded, True)
    return header.exclusions != before


def reuse_rows(store: Store, changes: Changes, *, progress: bool) -> tuple[set[str], dict[str, Record]]:
    """Give each touched, moved or copied file the rows of its content. A missing file's rows move to the new name.

    Returns the files that got another file's rows, and a bare record for each file that has to be embedded.
    """
    records, hashes = dict(store.records), _hashes(store.records, changes.to_check, progress)
    sources, takers = _find_sources(records, changes, hashes), defaultdict(list)
    for path, source in sources.items():
        takers[source].append(path)
    reused, unknown = set[str](), {path: Record(stamp, hashes.get(path)) for path, stamp in changes.to_check.items()}

    # A file that is about to get other rows gives its own away first. Otherwise the order is by part, so that
    # each part is read and written about once.
    for source in sorted(takers, key=lambda path: (sources.get(path, path) == path, store.part_of[path])):
        if store.records[source].sha256 != records[source].sha256:  # it has been given other rows already
            continue
        (record, rows), paths = store.get(source), takers[source]
        for path in paths:
            own = record._replace(stamp=changes.to_check[path], sha256=hashes.get(path))
            is_rename = source in changes.missing and path not in records and path == paths[-1]
            if path != source or own != record or own.outdated_date:
                entry = Entry(dated(own, path, is_copy=path != source), rows)
                store.put(path, entry, renamed_from=source if is_rename else None)
            del unknown[path]
        reused.update(path for path in paths if path != source)
    store.commit()

    handed_over = changes.missing & {sources[path] for path in reused}
    changes.missing -= handed_over
    for path in handed_over & store.records.keys():  # renamed onto a known path, so the rows are in another part now
        store.remove(path)
    store.commit()
    return reused, unknown


def _content(path: str, record: Record) -> object:
    """A file without a hash is known by its name, size and time, which a move keeps."""
    return record.sha256 or (PurePath(path).name, record.stamp)


def _hashes(records: Mapping[str, Record], stamps: Mapping[str, Stamp], progress: bool) -> dict[str, str | None]:
    """A file is hashed here only if another has the same size, so that a first run starts to embed at once."""
    hashes = {path: own.sha256 for path, stamp in stamps.items() if (own := records.get(path)) and own.stamp == stamp}
    sizes = Counter(stamp.size for stamp in (*stamps.values(), *(record.stamp for record in records.values())))
    to_read = {path: stamp.size for path, stamp in stamps.items() if sizes[stamp.size] > 1 and not hashes.get(path)}
    with progress_bar("Comparing", sum(to_read.values()), show=progress and bool(to_read)) as advance:
        for path, size in to_read.items():
            hashes[path] = sha256_of(path)
            advance(size)
    return hashes


def _find_sources(records: Mapping[str, Record], changes: Changes, hashes: Mapping[str, str | None]) -> dict[str, str]:
    """For each file to check, an indexed file with the same content: itself, else a missing one, else any."""
    current = {record.sha256 for record in records.values() if record.sha256 and not record.outdated_rows}
    usable = {path: own for path, own in records.items() if not (own.outdated_rows and own.sha256 in current)}
    by_hash, missing = {record.sha256: path for path, record in usable.items() if record.sha256}, defaultdict(list)
    for path in sorted(changes.missing & usable.keys()):
        missing[_content(path, usable[path])].append(path)

    sources = {}
    for path, stamp in changes.to_check.items():
        own, sha256 = usable.get(path), hashes.get(path)
        if own and (own.sha256 == sha256 if own.sha256 else own.stamp == stamp):
            sources[path] = path
        elif sha256 and missing.get(sha256):
            sources[path] = missing[sha256].pop()
        elif sha256 in by_hash:
            sources[path] = by_hash[sha256]
        elif len(namesakes := missing.get((PurePath(path).name, stamp), [])) == 1:
            sources[path] = namesakes[0]
    return sources
