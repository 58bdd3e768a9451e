"""Builds an index, or brings one up to date.

A file loses its rows only when the user prunes or excludes it, or when its new rows are committed.
"""

import errno
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d._utils.checks import require_extra, require_int
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import StrPath
from moonvit3d.errors import MediaError
from moonvit3d.index.changes import Changes, dated, described, reuse_rows, sha256_of, stamp_of
from moonvit3d.index.header import IndexHeader, read_header, require_header
from moonvit3d.index.locations import absolute, check_globs, under_any
from moonvit3d.index.model import IndexModel
from moonvit3d.index.parts import Entry, IndexSettings, Record
from moonvit3d.index.report import Report, prune_hints
from moonvit3d.index.store import Store
from moonvit3d.media import isolated_decoding, open_media
from moonvit3d.sampling import Sampling, sampling_or_default, search_sampling

if TYPE_CHECKING:
    from moonvit3d.index.encoding import FileResult
    from moonvit3d.inference.encoder import Encoder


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
        prune: Under `paths`, erase the rows of files that are missing, or that have changed and can no longer be
            decoded. A path may then be one that no longer exists.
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
    if both := [glob for glob in included if glob in excluded]:
        raise ValueError(f"{both[0]!r} cannot be both excluded and included.")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder}: is a file. An index is a folder; choose another name.")
    if workers is not None:
        workers = require_int("workers", workers)
    if scheduler is not None:
        require_extra("dask", "Indexing on a cluster")
    if paths is None:
        require_header(folder)
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    given = None if paths is None else [str(absolute(path)) for path in paths]
    absent = [path for path in given or () if not os.path.lexists(path)]
    if absent and not (prune and read_header(folder)):
        raise _no_such_path(absent[0])

    with ExitStack() as stack:
        refusal = _lock(folder, stack)
        stack.enter_context(isolated_decoding())
        header = read_header(folder)
        model = IndexModel(folder, header.settings.model if header else None, encoder, load_options)
        settings = _settings(header, model, sampling)
        store = Store(header or IndexHeader(folder, settings))
        store.header.settings = settings  # only now, so that the store sees a change to save
        for path in absent:  # it can be pruned only if the index knows it
            if not any(map(under_any([path]), (*store.header.roots, *store.records))):
                raise _no_such_path(path)

        changes = Changes(store, given, excluded, included, prune)
        report = Report(unchanged=len(store.records.keys() - changes.excluded - changes.missing))
        if refusal:
            changes.require_nothing_to_do(refusal)
        else:
            _Run(store, changes, model, report, progress, workers, scheduler).update()

    report.failures, report.damaged_parts = changes.failures, store.damaged
    report.ignored, report.passed_over = changes.passed_over.total(), dict(changes.passed_over.most_common())
    report.missing, report.rows = sorted(changes.missing), sum(store.rows.values())
    report.prune_hints = prune_hints(report.missing, store.header.roots, folder)
    report.outdated = sum(record.outdated_rows for record in store.records.values())
    return report


def _no_such_path(path: str) -> ValueError:
    return ValueError(f"{path}: no such file or folder. Check the path; the index was not changed.")


def _lock(folder: Path, stack: ExitStack) -> OSError | None:
    """A read-only index cannot be locked. For one, this gives the error to raise if there is anything to write."""
    try:
        stack.enter_context(exclusive_folder(folder))
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        refusal = PermissionError(f"{folder}: cannot be written ({error.strerror}), and there is work to do.")
        if read_header(folder) is None:
            raise refusal from error
        return refusal
    return None


def _settings(header: IndexHeader | None, model: IndexModel, sampling: Sampling) -> IndexSettings:
    """The settings for a new index, or those of the existing one. A model or sampling that disagrees is refused."""
    if header is None:
        identity, config = replace(model.encoder.model.identity, quantize=None), model.encoder.config
        return IndexSettings(identity, search_sampling(sampling, config), config.vector_size)
    settings = header.settings
    if model.needs_checking and (identity := model.encoder.model.identity).source:  # the model may have moved
        settings = replace(settings, model=replace(identity, quantize=None))
    if settings.outdated:  # everything is embedded again, so options that were left unset can still be chosen
        settings = replace(settings, sampling=settings.sampling.over(sampling))
    model.check_sampling(sampling, settings.sampling)
    return settings


@dataclass
class _Run:
    """Carries out the changes, and counts them in the report."""

    store: Store
    changes: Changes
    model: IndexModel
    report: Report
    progress: bool
    workers: int | None
    scheduler: str | None

    def update(self) -> None:
        store, changes, report, known = self.store, self.changes, self.report, set(self.store.records)
        self._busy_seconds = defaultdict[str, float](float)  # by worker
        report.set_aside = store.repair()
        try:
            self._remove(changes.excluded)
            reused, new = reuse_rows(store, changes, progress=self.progress)
            self._remove(changes.moved_into_excluded())
            old = {path: store.records[path] for path in changes.to_check if path not in new}
            if old := {path: record for path, record in old.items() if record.outdated_rows}:
                warnings.warn(
                    f"{store.folder}: {len(old):,} file(s) were embedded by an earlier release's method. They are "
                    "embedded again after any new files, and stay searchable meanwhile.",
                    stacklevel=3,
                )
            report.reused = len(reused - old.keys())
            report.unchanged -= len(known & {*reused, *new, *old})
            self._embed(new, "Indexing")
            self._embed(old, "Upgrading")
            self._remove(changes.to_prune())
        finally:  # also after Ctrl-C
            store.commit()
            changes.update_header()
            store.save_header()
        report.work_seconds = sum(self._busy_seconds.values(), 0.0)
        report.critical_path_seconds = max(self._busy_seconds.values(), default=0.0)

    def _remove(self, paths: set[str]) -> None:
        for path in paths:
            self.store.remove(path)
        self.store.commit()
        self.report.removed += len(paths)
        self.changes.missing -= paths

    def _embed(self, files: dict[str, Record], title: str) -> None:
        """Each content is embedded once, for the first file that has it."""
        if not files:
            return
        from moonvit3d.index import encoding
        from moonvit3d.inference.encoder import Encoder

        loaded, header = self.model.encoder, self.store.header
        encoder = Encoder(loaded.model, decoder=loaded.decoder, workers=self.workers or loaded.workers)
        if header.settings.outdated:
            sampling = search_sampling(header.settings.sampling, encoder.config)
            header.settings = replace(header.settings, sampling=sampling, outdated=False)
            self.store.save_header()
        sampling, by_content = header.settings.sampling, defaultdict[str, dict[str, Record]](dict)
        for path, record in files.items():
            by_content[record.sha256 or path][path] = Record(record.stamp, record.sha256, captured=record.captured)
        copies, estimates = {next(iter(same)): same for same in by_content.values()}, {}

        with progress_bar("Planning", len(copies), show=self.progress) as advance:
            for path, same in copies.items():
                try:
                    with open_media(path, quiet=True) as source:  # its warnings come when it is embedded
                        estimates[path] = each = encoding.estimate(source, encoder.config, sampling)
                        same[path] = described(same[path]._replace(middle_seconds=each.middle_seconds), source)
                except MediaError as error:
                    self._store_result(same, encoding.FileResult(path, failure=str(error)))
                advance(1)

        total, start = sum(each.flops for each in estimates.values()), time.perf_counter()
        with progress_bar(title, total, show=self.progress and bool(estimates)) as advance:
            if self.scheduler is None or not estimates:
                results = encoding.encode_pieces(encoder, list(map(encoding.Piece, estimates)), sampling, advance)
            else:
                from moonvit3d.index.cluster import encode_on_cluster

                precision, busy = self.model.asked_precision(), self._busy_seconds
                results = encode_on_cluster(self.scheduler, encoder, precision, estimates, sampling, advance, busy)
            with closing(results):
                for result in results:
                    self._store_result(copies[result.path], result)
            advance(total)  # fills the bar, also if failures left some of the work undone
        if self.scheduler is None:
            self._busy_seconds["local"] += time.perf_counter() - start
        self.store.commit()

    def _store_result(self, files: dict[str, Record], result: "FileResult") -> None:
        """The first of these files is the one that was embedded, and the others are copies of it."""
        report, ((original, record), *copies) = self.report, files.items()
        if result.rows is None:
            self.changes.failures |= {path: result.failure.replace(original, path) for path in files}
            return

        sha256, is_unchanged = record.sha256 or sha256_of(original), False
        with suppress(OSError):
            is_unchanged = stamp_of(original) == record.stamp
        messages = tuple(message.removeprefix(f"{original}: ") for message in result.warnings)
        # A file that changed while it was read gets no hash, since its rows are of no known content.
        record = record._replace(sha256=sha256 if is_unchanged else None, warnings=messages)
        self.store.put(original, Entry(record, result.rows))
        report.indexed += 1
        if messages:
            report.warnings[original] = messages
        for path, copy in copies if record.sha256 else ():
            self.store.put(path, Entry(dated(record._replace(stamp=copy.stamp), path), result.rows))
            report.reused += 1
