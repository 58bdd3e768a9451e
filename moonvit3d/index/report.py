"""What a run did."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Report:
    """Counts are of files.

    Attributes:
        indexed: Embedded by this run, because they are new or have changed.
        reused: Moved, renamed or copied, and given the rows that their content already had.
        unchanged: Those whose content and path are as they were.
        removed: Those whose rows were dropped, because they are gone or were pruned.
        ignored: Those of other types.
        failures: Path to cause, for this run.
        warnings: Path to messages, for the files that this run embedded in spite of a problem.
        damaged_parts: The parts whose files this run has redone.
        rows: In the whole index.
        work_seconds: Encoding, summed over the workers.
        critical_path_seconds: The busiest worker's part of that.
    """

    indexed: int = 0
    reused: int = 0
    unchanged: int = 0
    removed: int = 0
    ignored: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    warnings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    damaged_parts: list[str] = field(default_factory=list)
    rows: int = 0
    work_seconds: float = 0.0
    critical_path_seconds: float = 0.0

    def __str__(self) -> str:
        warned = f" ({len(self.warnings):,} with warnings)" if self.warnings else ""
        reused = f"{self.reused:,} moved or copied, " if self.reused else ""
        damaged = f" Redid the damaged {', '.join(self.damaged_parts)}." if self.damaged_parts else ""
        is_shared = self.critical_path_seconds < self.work_seconds
        busiest = f", {self.critical_path_seconds:,.1f} s on the busiest worker" if is_shared else ""
        return (
            f"{self.indexed:,} indexed{warned}, {reused}{self.unchanged:,} unchanged, {self.removed:,} removed, "
            f"{self.ignored:,} of other types, {len(self.failures):,} failed; {self.rows:,} rows. "
            f"{self.work_seconds:,.1f} s of work{busiest}.{damaged}"
        )
