"""What a run of `build_index` did."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.console import printable


@dataclass(kw_only=True)
class Report:
    """What a run did. Counts are of files.

    Attributes:
        indexed: Embedded by this run, because they are new, have changed or had rows by a retired method.
        reused: Moved, renamed or copied, and given the rows that their content already had.
        unchanged: Those whose content and path are as they were.
        removed: Those whose rows were dropped, because they are excluded or pruned.
        outdated: Those that still have rows by a retired method, because they could not be read.
        ignored: Those of other types.
        passed_over: The same, by suffix.
        missing: The paths that have rows and cannot be found.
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
    outdated: int = 0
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
                f"{len(self.missing):,} missing file(s) at {os.path.commonpath(self.missing)} keep their rows. "
                "To erase the rows of those that are gone for good, run again on their folder with --prune."
            )
        if self.outdated:
            lines.append(f"{self.outdated:,} file(s) keep rows by an earlier release's method until they can be read.")
        if self.damaged_parts:
            aside = f" What did not verify is in {self.set_aside[0].parent}." if self.set_aside else ""
            lines.append(f"Mended the damaged {', '.join(self.damaged_parts)}.{aside}")
        return "\n".join(map(printable, lines))
