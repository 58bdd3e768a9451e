"""What a run of `build_index` did."""

import os
import shlex
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.console import printable
from moonvit3d.index.locations import folders_of

_LISTED_ROOTS = 10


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
    missing: list[str] = field(default_factory=list)  # they have rows, and are absent or have another size
    prune_hints: list[str] = field(default_factory=list)  # the commands that erase those rows
    failures: dict[str, str] = field(default_factory=dict)  # path -> cause, for this run
    warnings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for files embedded in spite of a problem
    damaged_parts: list[str] = field(default_factory=list)  # those that this run has mended
    set_aside: list[Path] = field(default_factory=list)  # copies of the parts that held rows which did not verify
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
                f"{len(self.missing):,} missing file(s) keep their rows. If they are gone for good, erase the rows:"
            )
            lines += [f"  {hint}" for hint in self.prune_hints[:_LISTED_ROOTS]]
            if more := self.prune_hints[_LISTED_ROOTS:]:
                lines.append(f"  and those under {len(more):,} more path(s), which `moonvit3d info` lists")
        if self.outdated:
            lines.append(f"{self.outdated:,} file(s) keep rows by an earlier release's method until a run reads them.")
        if self.damaged_parts:
            aside = f" What did not verify is in {self.set_aside[0].parent}." if self.set_aside else ""
            lines.append(f"Mended the damaged {', '.join(self.damaged_parts)}.{aside}")
        return "\n".join(map(printable, lines))


def prune_hints(missing: list[str], roots: list[str], folder: Path) -> list[str]:
    """The commands that erase these files' rows, with a count for each. They name each file's innermost root."""
    known, named, counts = set(roots), set[str](), Counter[str]()
    for path in missing:
        places = [place for place in (path, *folders_of(path)) if place in known] or [path]  # it may have no root
        named.add(places[0])
        counts.update(places)
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return [
        f"{count:,} file(s): {join(['moonvit3d', 'index', root, '-o', str(folder), '--prune'])}"
        for root, count in counts.most_common()
        if root in named
    ]
