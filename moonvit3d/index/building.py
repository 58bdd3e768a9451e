"""Builds an index, or brings one up to date."""

import os
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from moonvit3d._utils.extras import require_extra
from moonvit3d._utils.locking import exclusive_folder
from moonvit3d._utils.paths import StrPath, expand_home
from moonvit3d._utils.progress import Advance, progress_bar
from moonvit3d.index.discovery import discover
from moonvit3d.index.parts import Settings, Stamp
from moonvit3d.index.store import Store, stamp_of
from moonvit3d.index.work import Estimate, Job, Outcome, encode_jobs, estimate
from moonvit3d.inference.encoder import Encoder
from moonvit3d.sampling import Sampling, sampling_or_default


@dataclass(frozen=True, kw_only=True)
class Report:
    indexed: int  # files embedded by this run, new or changed
    unchanged: int
    removed: int  # files that are gone
    ignored: int  # files of other types
    failures: dict[str, str]  # path -> cause
    rows: int  # in the whole index
    work_seconds: float  # encoding, summed over the workers
    critical_path_seconds: float  # the busiest worker's part of that

    def __str__(self) -> str:
        return (
            f"{self.indexed:,} indexed, {self.unchanged:,} unchanged, {self.removed:,} removed, "
            f"{self.ignored:,} of other types, {len(self.failures):,} failed; {self.rows:,} rows. "
            f"{self.work_seconds:,.1f} s of work, {self.critical_path_seconds:,.1f} s on the busiest worker."
        )


def build_index(
    paths: StrPath | Iterable[StrPath],
    folder: StrPath,
    encoder: Encoder,
    sampling: Sampling | None = None,
    *,
    scheduler: str | None = None,
    progress: bool = False,
) -> Report:
    """Embed the images and videos under `paths` into Parquet parts in `folder`, doing only what is new or changed.

    A bad file adds no rows and is listed in the report. `scheduler` is the address of a Dask cluster.
    """
    sampling, folder = sampling_or_default(sampling), expand_home(folder)
    if scheduler is not None:
        require_extra("dask", "Indexing on a cluster")
    found = discover([paths] if isinstance(paths, str | os.PathLike) else paths)
    failures, busy_seconds, indexed = dict(found.failures), dict[str, float](), 0

    with exclusive_folder(folder):
        store = Store(folder, Settings(encoder.model.identity, sampling, encoder.config.hidden_size))
        store.record_failures(failures)
        stale = store.drop_stale(found.roots)
        changed, unchanged = [path for path in stale if Path(path).exists()], store.files
        stamps = _stamp_new_files(changed + found.files, unchanged, failures)
        planned = progress or scheduler is not None
        estimates = {path: estimate(path, encoder.config, sampling) if planned else Estimate(1) for path in stamps}

        with progress_bar(
            "Indexing", sum(e.flops for e in estimates.values()), show=progress and bool(stamps)
        ) as advance:
            if scheduler is None or not stamps:
                outcomes = _encode_here(encoder, estimates, sampling, advance, busy_seconds)
            else:
                from moonvit3d.index.cluster import encode_on_cluster

                outcomes = encode_on_cluster(scheduler, encoder, estimates, sampling, advance, busy_seconds)
            try:
                with closing(outcomes):
                    for path, outcome in outcomes:
                        if isinstance(outcome, str):
                            failures[path] = outcome
                        else:
                            store.add(path, stamps[path], outcome)
                            indexed += 1
            finally:
                store.commit()  # also after Ctrl-C
        store.record_failures(failures)

    return Report(
        indexed=indexed,
        unchanged=len(unchanged),
        removed=len(stale) - len(changed),
        ignored=found.ignored,
        failures=failures,
        rows=store.rows,
        work_seconds=sum(busy_seconds.values()),
        critical_path_seconds=max(busy_seconds.values(), default=0.0),
    )


def _stamp_new_files(paths: list[str], known: list[str], failures: dict[str, str]) -> dict[str, Stamp]:
    """Stamps are taken before reading, so a file that changes meanwhile is done again by the next run."""
    seen, stamps = set(map(os.path.realpath, known)), {}
    for path in paths:
        if (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            try:
                stamps[path] = stamp_of(path)
            except OSError as error:
                failures[path] = f"{path}: cannot be opened ({error.strerror}). Check that it is no broken link."
    return stamps


def _encode_here(
    encoder: Encoder,
    estimates: Mapping[str, Estimate],
    sampling: Sampling,
    advance: Advance,
    busy_seconds: dict[str, float],
) -> Generator[tuple[str, Outcome], None, None]:
    start, in_this_file = time.perf_counter(), 0.0

    def advance_in_file(flops: float) -> None:
        nonlocal in_this_file
        in_this_file += flops
        advance(flops)

    with closing(encode_jobs(encoder, map(Job, estimates), sampling, advance_in_file)) as outcomes:
        for path, outcome in zip(estimates, outcomes, strict=True):
            advance(estimates[path].flops - in_this_file)  # what a failure left undone
            in_this_file, busy_seconds["local"] = 0.0, time.perf_counter() - start
            yield path, outcome
