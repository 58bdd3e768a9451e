"""Builds an index, or brings one up to date.

A file loses its rows only when the user prunes or excludes it, or when its new rows are committed.
"""

import errno
import os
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
from moonvit3d._utils.text import is_unicode
from moonvit3d.errors import MediaError
from moonvit3d.index.changes import dated, described, find_changes, reuse_rows, sha256_of, stamp_of, with_content_of
from moonvit3d.index.header import IndexHeader, read_header, require_header
from moonvit3d.index.locations import Exclusions, absolute, absolute_paths, check_globs, composed, lies_under
from moonvit3d.index.model import IndexModel
from moonvit3d.index.records import Entry, IndexSettings, Record
from moonvit3d.index.report import Report, prune_hints
from moonvit3d.index.store import Store
from moonvit3d.media import isolated_decoding, open_media
from moonvit3d.media.files import Found, find_media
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
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder}: is a file. An index is a folder; choose another name.")
    if workers is not None:
        workers = require_int("workers", workers)
    if scheduler is not None:
        require_extra("dask", "Indexing on a cluster")
    if paths is None:
        require_header(folder)
    given = None if paths is None else absolute_paths(paths)
    absent = [path for path in given or () if not os.path.lexists(path)]
    if absent and not (prune and read_header(folder)):
        raise _no_such_path(absent[0])

    with ExitStack() as stack:
        refusal = _lock(folder, stack)
        stack.enter_context(isolated_decoding())
        header = read_header(folder)
        model = IndexModel(folder, header.settings.model if header else None, encoder, load_options)
        settings = _settings(header, model, sampling)
        store = Store(folder, header or IndexHeader(settings))
        store.header.settings = settings  # only now, so that the store sees a change to save

        run = _Run(store, model, given, prune, progress, workers, scheduler)
        run.survey(excluded, included)
        if refusal:
            run.require_nothing_to_do(refusal)
        else:
            run.update(excluded)
    return run.finish()


def _no_such_path(path: str) -> ValueError:
    return ValueError(f"{path}: no such file or folder. Check the path; the index was not changed.")


def _lock(folder: Path, stack: ExitStack) -> OSError | None:
    """For a read-only index, gives the error to raise if it turns out to need writing."""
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
    """Those of a new index, or those of the index that is there, if what was given agrees with them."""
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
    _store: Store
    _model: IndexModel
    _given: list[str] | None
    _prune: bool
    _progress: bool
    _workers: int | None
    _scheduler: str | None

    def __post_init__(self) -> None:
        self._header, self._report = self._store.header, Report(damaged_parts=self._store.damaged)
        self._given_names = {composed(name) for path in self._given or () for name in (path, os.path.realpath(path))}
        self._busy_seconds: dict[str, float] = {}  # by worker

    def _is_given(self, path: str) -> bool:
        return self._given is None or lies_under(composed(path), self._given_names)

    def _is_pruned(self, path: str) -> bool:
        return self._prune and self._is_given(path)

    def survey(self, excluded: list[str], included: list[str]) -> None:
        """Find what there is to do, and write nothing."""
        store, header, given = self._store, self._header, self._given or []
        for path in (path for path in given if not os.path.lexists(path)):
            if not any(lies_under(composed(known), {composed(path)}) for known in (*header.roots, *store.records)):
                raise _no_such_path(path)
        header.roots = list(dict.fromkeys([*header.roots, *filter(os.path.lexists, given)]))
        self._has_new_rules = self._change_exclusions(excluded, included)

        # A damaged part may not be able to name its files, so then the paths of earlier runs are searched too.
        earlier = header.roots if self._given is None or store.damaged or included else []
        self._roots = list(dict.fromkeys([*filter(os.path.lexists, given), *filter(os.path.exists, earlier)]))
        found = self._discover([*self._roots, *filter(os.path.isfile, store.lost)])

        is_removed = Exclusions([glob for glob, removes in header.exclusions.items() if removes], header.roots)
        self._excluded = {
            path
            for path in store.records
            if is_removed(path)
            or (self._is_pruned(path) and (self._is_left_out(path) or lies_under(path, found.system_folders)))
        }
        records = {path: record for path, record in store.records.items() if path not in self._excluded}
        self._changes = find_changes(
            records, found.files, lambda path: self._is_given(path) or self._is_given(os.path.realpath(path))
        )

        lost = {path: f"{path}: its rows were damaged. They are made again once it can be read." for path in store.lost}
        lost = {path: cause for path, cause in lost.items() if not (os.path.lexists(path) or self._is_pruned(path))}
        self._report.failures = lost | found.failures | self._changes.failures
        self._report.unchanged = len(records.keys() - self._changes.missing)
        self._report.ignored = found.passed_over.total()
        self._report.passed_over = dict(found.passed_over.most_common())

    def _change_exclusions(self, excluded: list[str], included: list[str]) -> bool:
        header, before = self._header, self._header.exclusions
        if both := [glob for glob in included if glob in excluded]:
            raise ValueError(f"{both[0]!r} cannot be both excluded and included.")
        if unknown := [glob for glob in included if glob not in before]:
            warnings.warn(f"{unknown[0]!r} was not excluded. The exclusions are {[*before]}.", stacklevel=4)
        if header.is_lost:
            warnings.warn(
                f"{self._store.folder}: its list of paths and exclusions was damaged. What could be recovered is "
                f"{header.roots} and {[*before]}. Give any others again.",
                stacklevel=4,
            )
        header.exclusions = {glob: removes for glob, removes in before.items() if glob not in included}
        header.exclusions |= dict.fromkeys(excluded, True)
        self._is_left_out = Exclusions(header.exclusions, header.roots)
        return header.exclusions != before

    def _discover(self, roots: list[str]) -> Found:
        own = os.path.realpath(self._store.folder)
        for root in filter(self._is_left_out, self._roots):
            warnings.warn(f"{root}: is excluded. To index it, lift the exclusion with --include.", stacklevel=4)

        def is_left_out(path: str, real: str) -> bool:
            is_part = real.endswith(".parquet") and real.startswith((f"{own}{os.sep}part-", f"{own}.damaged{os.sep}"))
            return is_part or self._is_left_out(path, real)

        found = find_media(roots, is_left_out)
        for path in [path for path in found.files if not is_unicode(path)]:
            name = os.fsencode(path).decode(errors="backslashreplace")
            found.failures[name] = f"{name}: the name is not UTF-8, which Parquet needs. Rename it."
        found.files = list(filter(is_unicode, found.files))
        return found

    def require_nothing_to_do(self, refusal: OSError) -> None:
        changes, records, failures = self._changes, self._store.records, self._header.failures
        new = {path for path, stamp in changes.to_check.items() if path not in records or records[path].stamp != stamp}
        removes = self._excluded or any(map(self._is_pruned, changes.missing))
        if new - failures.keys() or removes or self._store.damaged or self._has_new_rules:
            raise refusal
        self._report.failures |= {path: failures[path] for path in new}

    def update(self, excluded: list[str]) -> None:
        store, changes, report, known = self._store, self._changes, self._report, set(self._store.records)
        report.set_aside = store.repair()
        try:
            self._remove(self._excluded)
            reused, new = reuse_rows(store, changes, progress=self._progress)
            self._remove(self._moved_into(excluded))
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
            self._remove(self._to_prune())
        finally:  # also after Ctrl-C
            store.commit()
            self._settle_failures()
            store.save_header()

    def finish(self) -> Report:
        report, records = self._report, self._store.records
        report.missing, report.rows = sorted(self._changes.missing), sum(self._store.rows.values())
        report.prune_hints = prune_hints(report.missing, self._header.roots, self._store.folder)
        report.outdated = sum(record.outdated_rows for record in records.values())
        report.work_seconds = sum(self._busy_seconds.values(), 0.0)
        report.critical_path_seconds = max(self._busy_seconds.values(), default=0.0)
        return report

    def _remove(self, paths: set[str]) -> None:
        for path in paths:
            self._store.remove(path)
        self._store.commit()
        self._report.removed += len(paths)
        self._changes.missing -= paths

    def _moved_into(self, excluded: list[str]) -> set[str]:
        """The missing files whose content is in a file that these globs exclude."""
        missing, roots = {path: self._store.records[path] for path in self._changes.missing}, self._header.roots
        files = find_media(roots).files if excluded and missing else []
        return with_content_of(filter(Exclusions(excluded, roots), files), missing)

    def _to_prune(self) -> set[str]:
        """The missing files, and those that failed and whose rows are known to be of other content."""
        records = self._store.records
        failed = filter(self._is_pruned, self._report.failures.keys() & records.keys())
        changed = {path for path in failed if sha256_of(path) not in (None, records[path].sha256)}
        return changed | set(filter(self._is_pruned, self._changes.missing))

    def _settle_failures(self) -> None:
        """Forget the earlier failures that this run has tried again or left out, and the paths that it has pruned."""
        header, searched = self._header, set(self._roots)

        def is_settled(path: str) -> bool:
            was_tried = path in self._changes.to_check or lies_under(path, searched)
            return was_tried or self._is_pruned(path) or self._is_left_out(path)

        header.failures = {path: cause for path, cause in header.failures.items() if not is_settled(path)}
        header.failures |= self._report.failures
        there = set(filter(os.path.exists, header.roots))
        header.roots = [root for root in header.roots if root in there or not self._is_pruned(root)]

    def _embed(self, files: dict[str, Record], title: str) -> None:
        """Each content is embedded once, for the first file that has it."""
        if not files:
            return
        from moonvit3d.index import encoding
        from moonvit3d.inference.encoder import Encoder

        loaded, settings = self._model.encoder, self._header.settings
        encoder = Encoder(loaded.model, decoder=loaded.decoder, workers=self._workers or loaded.workers)
        if settings.outdated:
            sampling = search_sampling(settings.sampling, encoder.config)
            self._header.settings = replace(settings, sampling=sampling, outdated=False)
            self._store.save_header()
        sampling, by_content = self._header.settings.sampling, defaultdict[str, dict[str, Record]](dict)
        for path, record in files.items():
            by_content[record.sha256 or path][path] = Record(record.stamp, record.sha256, captured=record.captured)
        copies, estimates = {next(iter(same)): same for same in by_content.values()}, {}

        with progress_bar("Planning", len(copies), show=self._progress) as advance:
            for path, same in copies.items():
                try:
                    with open_media(path, quiet=True) as source:  # its warnings come when it is embedded
                        estimates[path] = each = encoding.estimate(source, encoder.config, sampling)
                        record = same[path]._replace(middle_seconds=each.middle_seconds)
                        same[path] = described(record, source, record.captured)
                except MediaError as error:
                    self._store_result(same, encoding.FileResult(failure=str(error)))
                advance(1)

        total = sum(each.flops for each in estimates.values())
        with progress_bar(title, total, show=self._progress and bool(estimates)) as advance:
            work = estimates, sampling, advance, self._busy_seconds
            if self._scheduler is None or not estimates:
                results = encoding.encode_here(encoder, *work)
            else:
                from moonvit3d.index.cluster import encode_on_cluster

                results = encode_on_cluster(self._scheduler, encoder, self._model.asked_precision(), *work)
            with closing(results):
                for path, result in results:
                    self._store_result(copies[path], result)
        self._store.commit()

    def _store_result(self, files: dict[str, Record], result: "FileResult") -> None:
        """The first of these files is the one that was embedded, and the others are copies of it."""
        report, ((original, record), *copies) = self._report, files.items()
        if result.rows is None:
            report.failures |= {path: result.failure.replace(original, path) for path in files}
            return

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
        for path, copy in copies if record.sha256 else ():
            self._store.put(path, Entry(dated(record._replace(stamp=copy.stamp), path), result.rows))
            report.reused += 1
