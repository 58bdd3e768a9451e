"""Builds an index, or brings one up to date.

Rows go only when their file is known to be gone or excluded, or has changed and its new rows are committed.
"""

import errno
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d._utils.checks import require_extra, require_int
from moonvit3d._utils.console import printable, progress_bar
from moonvit3d._utils.files import StrPath
from moonvit3d._utils.text import is_unicode
from moonvit3d.errors import MediaError, MediaWarning
from moonvit3d.index.changes import Changes, find_changes, reuse_rows, sha256_of, stamp_of
from moonvit3d.index.locations import Exclusions, absolute, check_globs, check_paths, lies_under
from moonvit3d.index.model import IndexModel
from moonvit3d.index.parts import FORMAT_VERSION, Entry, IndexSettings, Record
from moonvit3d.index.store import IndexHeader, Store, read_header, require_header
from moonvit3d.media import Source, isolated_decoding, open_media
from moonvit3d.media.files import Found, find_media
from moonvit3d.sampling import Sampling, sampling_or_default, search_sampling

if TYPE_CHECKING:
    from moonvit3d.index.encoding import FileResult
    from moonvit3d.inference.encoder import Encoder


@dataclass(kw_only=True)
class Report:
    """What a run did. Counts are of files.

    Attributes:
        indexed: Embedded by this run, because they are new or have changed.
        reused: Moved, renamed or copied, and given the rows that their content already had.
        unchanged: Those whose content and path are as they were.
        removed: Those whose rows were dropped, because they are gone, excluded or pruned.
        ignored: Those of other types.
        passed_over: The same, by suffix.
        missing: The paths that keep their rows although they are absent, since their whole folder is.
        failures: Path to cause, for this run.
        warnings: Path to messages, for the files that this run embedded in spite of a problem.
        damaged_parts: The parts that this run has mended.
        set_aside: Where it put those that held rows which did not verify.
        rows: In the whole index.
        work_seconds: Encoding, summed over the workers.
        critical_path_seconds: The busiest worker's part of that.
    """

    indexed: int = 0
    reused: int = 0
    unchanged: int = 0
    removed: int = 0
    ignored: int = 0
    passed_over: dict[str, int] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    damaged_parts: list[str] = field(default_factory=list)
    set_aside: list[Path] = field(default_factory=list)
    rows: int = 0
    work_seconds: float = 0.0
    critical_path_seconds: float = 0.0

    def __str__(self) -> str:
        warned = f" ({len(self.warnings):,} with warnings)" if self.warnings else ""
        reused = f"{self.reused:,} moved or copied, " if self.reused else ""
        commonest = [f"{count:,} {suffix or 'without a suffix'}" for suffix, count in self.passed_over.items()][:5]
        suffixes = f" ({', '.join(commonest)})" if commonest else ""
        is_shared = self.critical_path_seconds < self.work_seconds
        busiest = f", {self.critical_path_seconds:,.1f} s on the busiest worker" if is_shared else ""
        lines = [
            f"{self.indexed:,} indexed{warned}, {reused}{self.unchanged:,} unchanged, {self.removed:,} removed, "
            f"{self.ignored:,} of other types{suffixes}, {len(self.failures):,} failed; {self.rows:,} rows. "
            f"{self.work_seconds:,.1f} s of work{busiest}."
        ]
        if self.missing:
            lines.append(
                f"Kept the rows of {len(self.missing):,} missing file(s) at {os.path.commonpath(self.missing)}, which "
                "may be an unplugged drive. If they are gone for good, run with --prune."
            )
        if self.damaged_parts:
            aside = f" What did not verify is in {self.set_aside[0].parent}." if self.set_aside else ""
            lines.append(f"Mended the damaged {', '.join(self.damaged_parts)}.{aside}")
        return "\n".join(map(printable, lines))


def build_index(
    paths: StrPath | Iterable[StrPath] | None,
    folder: StrPath,
    encoder: "Encoder | StrPath | None" = None,
    sampling: Sampling | None = None,
    *,
    exclude: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    prune: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    load_options: Mapping[str, Any] | None = None,
) -> Report:
    """Embed images and videos into Parquet parts, doing only what is new or has changed.

    Args:
        paths: Files and folders. None stands for those of earlier runs.
        folder: The index. It is created if need be.
        encoder: The model, or its hub id or folder. An index that exists loads its own, and only if there is work
            for it. A new one takes SigLIP 2.
        sampling: For a new index. One that exists keeps its own, which these options must agree with.
        exclude: Globs of files and folders to leave out, in this run and later ones. Their rows are removed.
        include: Globs that were excluded before, and no longer are.
        prune: Also drop the rows of files that are missing, or that have changed and can no longer be decoded.
        workers: Files that are decoded at once, here or on each Dask worker. By default, the encoder's.
        scheduler: The address of a Dask cluster to run on.
        progress: Show progress bars on stderr.
        load_options: For `Encoder.from_pretrained`, if the model has to be loaded.

    Returns:
        What was done. A file that cannot be read is listed in `failures`, and keeps any rows that it had.

    Raises:
        ValueError: A path does not exist, the index has another model or sampling, or another run is writing to it.
        OSError: The index cannot be written, or the cluster was lost. What was finished is kept.
    """
    sampling, folder = sampling_or_default(sampling), absolute(folder)
    excluded, included = check_globs("exclude", exclude), check_globs("include", include)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder}: is a file. An index is a folder; choose another name.")
    if workers is not None:
        workers = require_int("workers", workers)
    if scheduler is not None:
        require_extra("dask", "Indexing on a cluster")
    if paths is None:
        require_header(folder)
    given = None if paths is None else check_paths(paths)

    with ExitStack() as stack:
        refusal = stack.enter_context(_locked_if_writable(folder))
        stack.enter_context(isolated_decoding())
        header, model = _settle(folder, encoder, sampling, load_options)
        run = _Run(Store(folder, header), model, prune, progress)
        run.survey(given, excluded, included)
        if refusal:
            run.require_nothing_to_do(refusal)
        else:
            run.update(workers, scheduler)
    return run.finish()


@contextmanager
def _locked_if_writable(folder: Path) -> Iterator[OSError | None]:
    """Yields the error to raise if a read-only index turns out to need writing."""
    with ExitStack() as stack:
        refusal = None
        try:
            stack.enter_context(exclusive_folder(folder))
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            refusal = PermissionError(f"{folder}: cannot be written ({error.strerror}), and there is work to do.")
            if read_header(folder) is None:
                raise refusal from error
        yield refusal


def _settle(
    folder: Path, encoder: "Encoder | StrPath | None", sampling: Sampling, load_options: Mapping[str, Any] | None
) -> tuple[IndexHeader, IndexModel]:
    """The header of a new index, or that of the index that is there, if what was given agrees with it."""
    header = read_header(folder)
    model = IndexModel(folder, header.settings.model if header else None, encoder, load_options)
    if header is None:
        network = model.encoder.model
        identity = replace(network.identity, quantize=None)
        settings = IndexSettings(identity, search_sampling(sampling, network.config), network.config.vector_size)
        return IndexHeader(settings), model
    if model.needs_checking and (identity := model.encoder.model.identity).source:  # the model may have moved
        header.settings = replace(header.settings, model=replace(identity, quantize=None))
    model.check_sampling(sampling, header.settings.sampling)
    return header, model


@contextmanager
def _probing(path: str) -> Iterator[Source]:
    """Its warnings come again when the file is embedded."""
    with warnings.catch_warnings(action="ignore", category=MediaWarning), open_media(path) as source:
        yield source


def _described(record: Record, source: Source) -> Record:
    return record._replace(duration=source.duration, captured=source.captured.isoformat() if source.captured else "")


class _Run:
    def __init__(self, store: Store, model: IndexModel, prune: bool, progress: bool) -> None:
        self._store, self._header, self._model = store, store.header, model
        self._prune, self._progress = prune, progress
        self._report, self._changes = Report(damaged_parts=store.damaged), Changes()

    def survey(self, given: list[str] | None, excluded: list[str], included: list[str]) -> None:
        """Finds what there is to do, and writes nothing."""
        store, header = self._store, self._header
        if unknown := [glob for glob in included if glob in excluded]:
            raise ValueError(f"{unknown[0]!r} cannot be both excluded and included.")
        if unknown := [glob for glob in included if glob not in header.exclusions]:
            warnings.warn(f"{unknown[0]!r} was not excluded. The exclusions are {[*header.exclusions]}.", stacklevel=3)
        if header.is_lost:
            warnings.warn(
                f"{store.folder}: its list of paths and exclusions was damaged. What could be recovered is "
                f"{header.roots} and {[*header.exclusions]}. Give any others again.",
                stacklevel=3,
            )
        kept = {glob: removes for glob, removes in header.exclusions.items() if glob not in included}
        self._has_new_rules = header.exclusions != (exclusions := kept | dict.fromkeys(excluded, True))
        header.exclusions, header.roots = exclusions, list(dict.fromkeys([*header.roots, *(given or ())]))

        # A damaged part may not be able to name its files, so then the paths of earlier runs are searched too.
        earlier = [root for root in header.roots if given is None or store.damaged or included]
        self._roots = list(dict.fromkeys([*(given or ()), *filter(os.path.exists, earlier)]))
        found = self._discover([*self._roots, *filter(os.path.isfile, store.lost)])
        is_removed = Exclusions([glob for glob, removes in exclusions.items() if removes or self._prune], header.roots)
        self._is_excluded, system_folders = is_removed, found.system_folders if self._prune else set()
        self._excluded = {
            path for path in store.records if is_removed(path) or (system_folders and lies_under(path, system_folders))
        }
        records = {path: record for path, record in store.records.items() if path not in self._excluded}
        self._changes = find_changes(records, found.files, header.missing)

        self._report.failures = found.failures | self._changes.failures
        self._report.ignored = found.passed_over.total()
        self._report.passed_over = dict(found.passed_over.most_common())
        for path in store.lost:
            header.failures[path] = f"{path}: its rows were damaged. They are made again once it can be read."

    def _discover(self, roots: list[str]) -> Found:
        is_excluded = Exclusions(self._header.exclusions, self._header.roots)
        own = os.path.realpath(self._store.folder)
        for root in filter(is_excluded, self._roots):
            warnings.warn(f"{root}: is excluded. To index it, lift the exclusion with --include.", stacklevel=4)

        def is_left_out(path: str, real: str) -> bool:
            is_part = real.endswith(".parquet") and real.startswith((f"{own}/part-", f"{own}.damaged/"))
            return is_part or is_excluded(path, real)

        found = find_media(roots, is_left_out)
        for path in [path for path in found.files if not is_unicode(path)]:
            name = os.fsencode(path).decode(errors="backslashreplace")
            found.failures[name] = f"{name}: the name is not UTF-8, which Parquet needs. Rename it."
        found.files = list(filter(is_unicode, found.files))
        return found

    def require_nothing_to_do(self, refusal: OSError) -> None:
        changes, records, failures = self._changes, self._store.records, self._header.failures
        new = {path for path, stamp in changes.to_check.items() if path not in records or records[path].stamp != stamp}
        drops = changes.gone or self._excluded or (self._prune and changes.missing)
        if new - failures.keys() or drops or self._store.damaged or self._has_new_rules:
            raise refusal
        changes.unchanged += len(changes.to_check) - len(new)
        self._report.failures |= {path: failures[path] for path in new}

    def update(self, workers: int | None, scheduler: str | None) -> None:
        store, header, changes = self._store, self._header, self._changes
        if header.version < FORMAT_VERSION and (advice := self._model.advice(header.settings.sampling)):
            warnings.warn(advice, stacklevel=3)
        header.missing = sorted(changes.missing)
        self._report.set_aside = store.repair()
        try:
            self._remove(self._excluded)
            reuse_rows(store, changes, progress=self._progress)
            self._describe_old_records()
            if changes.to_embed:
                self._embed(workers, scheduler)
            store.commit()
            self._remove(changes.gone | (changes.missing | self._outdated() if self._prune else set()))
        finally:  # also after Ctrl-C
            store.commit()
            store.save_header()
        self._settle_failures()
        store.save_header()

    def finish(self) -> Report:
        report, changes = self._report, self._changes
        report.unchanged, report.reused, report.rows = changes.unchanged, changes.reused, sum(self._store.rows.values())
        report.missing = sorted(changes.missing & self._store.records.keys())
        return report

    def _remove(self, paths: set[str]) -> None:
        for path in paths:
            self._store.remove(path)
        self._store.commit()
        self._report.removed += len(paths)

    def _outdated(self) -> set[str]:
        """The files that failed, and whose rows are known to be of other content."""
        records = self._store.records
        failed = [path for path in self._report.failures if path in records]
        return {path for path in failed if sha256_of(path) not in (None, records[path].sha256)}

    def _describe_old_records(self) -> None:
        """Earlier format versions lack the capture date, and version 1 the duration."""
        store, changes = self._store, self._changes
        unavailable = {*changes.gone, *changes.missing, *changes.to_embed}
        paths = [path for path, record in store.records.items() if record.captured is None and path not in unavailable]
        with progress_bar("Reading dates", len(paths), show=self._progress and bool(paths)) as advance:
            for path in sorted(paths, key=store.part_of.__getitem__):
                with suppress(MediaError), _probing(path) as source:
                    record, rows = store.get(path)
                    store.put(path, Entry(_described(record, source), rows))
                advance(1)

    def _embed(self, workers: int | None, scheduler: str | None) -> None:
        from moonvit3d.index import encoding
        from moonvit3d.inference.encoder import Encoder

        loaded, sampling, to_embed = self._model.encoder, self._header.settings.sampling, self._changes.to_embed
        encoder = Encoder(loaded.model, decoder=loaded.decoder, workers=workers or loaded.workers)
        estimates, busy_seconds = {}, dict[str, float]()
        with progress_bar("Planning", len(to_embed), show=self._progress) as advance:
            for path, record in to_embed.items():
                try:
                    with _probing(path) as source:
                        estimates[path] = encoding.estimate(source, encoder.config, sampling)
                        to_embed[path] = _described(record, source)
                except MediaError as error:
                    self._record(path, encoding.FileResult(failure=str(error)))
                advance(1)

        total = sum(each.flops for each in estimates.values())
        with progress_bar("Indexing", total, show=self._progress and bool(estimates)) as advance:
            if scheduler is None or not estimates:
                results = encoding.encode_here(encoder, estimates, sampling, advance, busy_seconds)
            else:
                from moonvit3d.index.cluster import encode_on_cluster

                results = encode_on_cluster(scheduler, encoder, estimates, sampling, advance, busy_seconds)
            with closing(results):
                for path, result in results:
                    self._record(path, result)
        self._report.work_seconds = sum(busy_seconds.values())
        self._report.critical_path_seconds = max(busy_seconds.values(), default=0.0)

    def _record(self, original: str, result: "FileResult") -> None:
        """For a file and for its copies."""
        report, copies = self._report, self._changes.copies.get(original, {})
        if result.rows is None:
            for path in (original, *copies):
                report.failures[path] = self._header.failures[path] = result.failure.replace(original, path)
            return

        record = self._changes.to_embed[original]
        sha256, is_unchanged = record.sha256 or sha256_of(original), False
        with suppress(OSError):
            is_unchanged = stamp_of(original) == record.stamp
        messages = tuple(message.removeprefix(f"{original}: ") for message in result.warnings)
        # A file that changed while it was read gets no hash, since its rows are of no known content.
        record = record._replace(sha256=sha256 if is_unchanged else None, warnings=messages)
        self._store.put(original, Entry(record, result.rows))
        report.indexed += 1
        if messages:
            report.warnings[original] = messages
        for path, stamp in copies.items() if record.sha256 else ():
            self._store.put(path, Entry(record._replace(stamp=stamp), result.rows))
            self._changes.reused += 1

    def _settle_failures(self) -> None:
        """An earlier failure is kept until its file has been tried again, or its folder is there without it."""
        header, records = self._header, self._store.records
        folders = {path.rpartition("/")[0] for path in records.keys() - self._changes.missing}

        def is_settled(path: str) -> bool:
            if os.path.lexists(path):
                return path in records or lies_under(path, self._roots) or self._is_excluded(path)
            is_lost = header.failures[path].endswith("once it can be read.")
            is_known_gone = path.rpartition("/")[0] in folders or (lies_under(path, self._roots) and not is_lost)
            return self._prune or is_known_gone or self._is_excluded(path)

        lost = {path: header.failures[path] for path in self._store.lost if not is_settled(path)}
        self._report.failures = lost | self._report.failures
        header.failures = {path: cause for path, cause in header.failures.items() if not is_settled(path)}
        header.failures |= self._report.failures
        header.missing = sorted(self._changes.missing & records.keys())
        if self._prune:
            header.roots = list(filter(os.path.exists, header.roots))
