"""Embeds the files whose content an index lacks, and stores their rows or their failures."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

from moonvit3d._utils.console import progress_bar
from moonvit3d.index.crashes import Journal, find_crashes, open_journal, read_suspects
from moonvit3d.index.report import Report
from moonvit3d.index.reuse import Reuse
from moonvit3d.index.storage.entries import Entry, Record, sha256_of, stamp_of
from moonvit3d.index.storage.store import Store
from moonvit3d.index.work import Encoded, Estimate, Outcome, encode_here, estimate
from moonvit3d.inference.encoder import Encoder


@dataclass(frozen=True)
class Embedder:
    store: Store
    encoder: Encoder
    reuse: Reuse
    report: Report
    scheduler: str | None
    progress: bool

    def run(self) -> None:
        crashes = self._screen()
        busy_seconds, sampling = dict[str, float](), self.store.header.settings.sampling
        with open_journal(self.store.folder) as journal:
            estimates = self._estimate([path for path in self.reuse.to_embed if path not in crashes], journal)
            total = sum(each.flops for each in estimates.values())
            with progress_bar("Indexing", total, show=self.progress and bool(estimates)) as advance:
                if self.scheduler is None or not estimates:
                    outcomes = encode_here(self.encoder, estimates, sampling, advance, busy_seconds, journal)
                else:
                    from moonvit3d.index.cluster.dispatch import encode_on_cluster

                    outcomes = encode_on_cluster(
                        self.scheduler, self.encoder, estimates, sampling, advance, busy_seconds
                    )
                with closing(outcomes):
                    for path, outcome in outcomes:
                        self._record(path, outcome, estimates[path].duration)

        self.report.work_seconds = sum(busy_seconds.values())
        self.report.critical_path_seconds = max(busy_seconds.values(), default=0.0)

    def _screen(self) -> set[str]:
        """Tries in a child process the files that may crash the decoder. If one does, others may, so all are tried."""
        header, waiting = self.store.header, self.reuse.to_embed
        suspects = {*read_suspects(self.store.folder), *header.crashed} & waiting.keys()
        crashes = self._find_crashes(sorted(suspects))
        if crashes.keys() - header.crashed and self.scheduler is None:
            crashes |= self._find_crashes(path for path in waiting if path not in suspects)

        for path, cause in crashes.items():
            self._record(path, cause)
        header.crashed = sorted({*header.crashed} - suspects | crashes.keys())
        if crashes:
            self.store.save_header()
        return set(crashes)

    def _find_crashes(self, paths: Iterable[str]) -> dict[str, str]:
        return find_crashes(paths, self.encoder, self.store.header.settings.sampling, progress=self.progress)

    def _estimate(self, paths: list[str], journal: Journal) -> dict[str, Estimate]:
        estimates = {}
        with progress_bar("Planning", len(paths), show=self.progress and bool(paths)) as advance:
            for path in paths:
                journal.begin(path)
                estimates[path] = estimate(path, self.encoder.config, self.store.header.settings.sampling)
                journal.end(path)
                advance(1)
        return estimates

    def _record(self, original: str, outcome: Outcome, duration: float | None = None) -> None:
        """For a file and for its copies. The old rows of a file that failed are of other content, so they go."""
        copies = self.reuse.copies.get(original, {})
        if isinstance(outcome, str):
            for path in (original, *copies):
                self.report.failures[path] = self.store.header.failures[path] = outcome.replace(original, path)
                self.store.remove(path)
            return

        record = self._describe(original, outcome, duration)
        self.store.put(original, Entry(record, outcome.rows))
        self.report.indexed += 1
        if record.warnings:
            self.report.warnings[original] = record.warnings
        for path, stamp in copies.items() if record.sha256 else ():
            self.store.put(path, Entry(record._replace(stamp=stamp), outcome.rows))
            self.report.reused += 1

    def _describe(self, path: str, encoded: Encoded, duration: float | None) -> Record:
        """A file that changed while it was read gets no hash, since its rows are of no known content."""
        record = self.reuse.to_embed[path]
        sha256 = record.sha256 or sha256_of(path)
        try:
            is_unchanged = stamp_of(path) == record.stamp
        except OSError:
            is_unchanged = False
        warnings = tuple(message.removeprefix(f"{path}: ") for message in encoded.warnings)
        return Record(record.stamp, sha256 if is_unchanged else None, duration, warnings)
