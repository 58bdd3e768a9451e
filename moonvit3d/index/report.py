"""What a run of `build_index` did."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.console import printable


@dataclass(kw_only=True)
class Report:
    """What a run did. Counts are of files."""

    indexed: int = 0  # embedded, because they are new, have changed or had rows by a retired method
    reused: int = 0  # moved, renamed or copied, and given the rows that their content already had
    unchanged: int = 0
    removed: int = 0  # excluded or pruned
    outdated: int = 0  # still with rows by a retired method, because they could not be read
    ignored: int = 0  # of other types
    passed_over: dict[str, int] = field(default_factory=dict)  # the same, by suffix
    missing: list[str] = field(default_factory=list)  # they have rows, and cannot be found
    failures: dict[str, str] = field(default_factory=dict)  # path -> cause, for this run
    warnings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for files embedded in spite of a problem
    damaged_parts: list[str] = field(default_factory=list)  # those that this run has mended
    set_aside: list[Path] = field(default_factory=list)  # copies of those that held rows which did not verify
    rows: int = 0  # in the whole index
    work_seconds: float = 0.0  # of encoding, summed over the workers
    critical_path_seconds: float = 0.0  # the busiest worker's part of that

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
