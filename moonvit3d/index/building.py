"""Builds an index, or brings one up to date."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from moonvit3d._utils.atomic import exclusive_folder
from moonvit3d._utils.checks import require_extra, require_int
from moonvit3d._utils.files import StrPath
from moonvit3d.index.changes import Changes, find_changes, is_available, is_deleted
from moonvit3d.index.crashes import clear_journal
from moonvit3d.index.discovery import absolute, check_globs, check_paths, discover, lies_under
from moonvit3d.index.embedding import Embedder
from moonvit3d.index.models import LazyEncoder, LoadOptions
from moonvit3d.index.report import Report
from moonvit3d.index.reuse import reuse_rows
from moonvit3d.index.settings import Settings, check_given_sampling, sampling_of_new_index
from moonvit3d.index.storage.header import Header, read_header, require_header
from moonvit3d.index.storage.parts import salvage_paths
from moonvit3d.index.storage.store import Store
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media.files import Found
from moonvit3d.sampling import Sampling, sampling_or_default

Roots = dict[str, list[str]]  # paths to look under, each with the globs to exclude


def build_index(
    paths: StrPath | Iterable[StrPath] | None,
    folder: StrPath,
    encoder: Encoder | LoadOptions | None = None,
    sampling: Sampling | None = None,
    *,
    exclude: str | Iterable[str] = (),
    prune: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Report:
    """Embed images and videos into Parquet parts, doing only what is new or has changed.

    Args:
        paths: Files and folders. None stands for those of earlier runs, with their exclusions.
        folder: The index. It is created if need be.
        encoder: The model. An index that exists loads its own by default, and only if there is work for it.
        sampling: For a new index. One that exists keeps its own, which these options must agree with.
        exclude: Globs of files and folders to pass over, matched against the end of a path, in any case.
        prune: Also drop the rows of excluded files, and of files on drives that seem to be unplugged.
        workers: Threads that decode, here or on each Dask worker. By default, the encoder's.
        scheduler: The address of a Dask cluster to run on.
        progress: Show progress bars on stderr.

    Returns:
        What was done. A file that cannot be read adds no rows, and is listed in `failures`.

    Raises:
        ValueError: A path does not exist, the index has another model or sampling, or another run is writing to it.
        OSError: The index cannot be written, or the cluster was lost. What was finished is kept.
    """
    sampling, folder, globs = sampling_or_default(sampling), absolute(folder), check_globs(exclude)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder}: is a file. An index is a folder; choose another name.")
    if workers is not None:
        workers = require_int("workers", workers)
    if scheduler is not None:
        require_extra("dask", "Indexing on a cluster")
    if paths is None:
        require_header(folder)
    given = None if paths is None else check_paths(paths)

    with exclusive_folder(folder):
        header, model = _settle(folder, encoder, sampling)
        store = Store(folder, header)
        roots = _earlier_roots(header, globs) if given is None else dict.fromkeys(given, globs)
        found = discover(roots, folder)
        changes = find_changes(store.catalog.records, [*found.files, *_files_of_damaged_parts(store)])
        report = Report(ignored=found.passed_over.total(), failures=found.failures | changes.failures)
        header.roots |= roots
        store.repair()

        try:
            reuse = reuse_rows(store, changes, progress=progress)
            report.unchanged, report.reused = changes.unchanged + reuse.unchanged, reuse.reused
            if reuse.to_embed:
                loaded = model.encoder
                feeding = Encoder(loaded.model, decoder=loaded.decoder, workers=workers or loaded.workers)
                Embedder(store, feeding, reuse, report, scheduler, progress).run()
            clear_journal(folder)
            store.commit()
            _drop_files(store, changes, found, roots, report, prune=prune)
        finally:  # also after Ctrl-C
            store.commit()
            store.save_header()

        _update_failures(store, roots, report, prune=prune)
        store.save_header(damage_is_redone=True)

    report.rows, report.damaged_parts = sum(store.catalog.rows.values()), store.catalog.damaged
    return report


def _settle(folder: Path, encoder: Encoder | LoadOptions | None, sampling: Sampling) -> tuple[Header, LazyEncoder]:
    """The settings of a new index, or those of the index that is there, if what was given agrees with them."""
    header = read_header(folder)
    model = LazyEncoder(folder, header.settings.model if header else None, encoder)
    if header is None:
        network = model.encoder.model
        settings = Settings(network.identity, sampling_of_new_index(sampling, network), network.config.vector_size)
        return Header(settings), model

    check_given_sampling(folder, sampling, header.settings.sampling, model.config)
    if model.is_given:
        given = replace(header.settings, model=model.encoder.model.identity)
        if not given.match(header.settings):
            raise ValueError(
                f"{folder}: was built by {header.settings}, and this run has {given}. "
                "Use the same settings, or another folder."
            )
        if given.model.source:  # the model may have moved
            header.settings = given
    return header, model


def _earlier_roots(header: Header, exclude: Iterable[str] = ()) -> Roots:
    return {root: sorted({*own, *exclude}) for root, own in header.roots.items() if is_available(Path(root))}


def _files_of_damaged_parts(store: Store) -> list[str]:
    """A damaged part may not be able to name its files, so the paths of earlier runs are searched too."""
    if not store.catalog.damaged:
        return []
    named = [path for name in store.catalog.damaged for path in salvage_paths(store.folder / name)]
    return [*filter(os.path.isfile, named), *discover(_earlier_roots(store.header), store.folder).files]


def _drop_files(store: Store, changes: Changes, found: Found, roots: Roots, report: Report, *, prune: bool) -> None:
    dropped = {path for path in changes.gone if prune or is_deleted(path, roots)}
    if prune and found.excluded:
        excluded = {path for path in store.catalog.records if lies_under(path, found.excluded)} - {*found.files}
        report.unchanged -= len(excluded - changes.gone - changes.to_check.keys())
        dropped |= excluded
    for path in dropped:
        store.remove(path)
    report.removed = len(dropped)


def _update_failures(store: Store, roots: Roots, report: Report, *, prune: bool) -> None:
    """An earlier failure is kept until its file has been tried again, or is known to be gone."""
    header = store.header

    def is_settled(path: str) -> bool:
        return path in store.catalog.records or lies_under(path, roots) or (prune and not os.path.lexists(path))

    header.failures = {path: cause for path, cause in header.failures.items() if not is_settled(path)} | report.failures
    header.crashed = [path for path in header.crashed if path in header.failures]
    if prune:
        header.roots = {root: exclude for root, exclude in header.roots.items() if Path(root).exists()}
