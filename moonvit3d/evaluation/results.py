"""What an evaluation found: as a printed table, as JSON and as CSV."""

from dataclasses import asdict, dataclass
from typing import Any

from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.spreadsheets import write_spreadsheet
from moonvit3d.evaluation.scores import Accuracy
from moonvit3d.sampling import Sampling

SWEPT_OPTIONS = "num_frames", "max_patches", "frames_per_group"
COSTS = "frames_per_clip", "tokens_per_clip", "seconds_per_clip"


@dataclass(frozen=True)
class MethodResult:
    name: str
    sampling: Sampling
    scores: dict[str, Accuracy]
    seconds: float  # from files to vectors, for the scored clips and those that a probe was fitted on
    seconds_per_clip: float
    frames_per_clip: float  # that were encoded, on average
    tokens_per_clip: float


@dataclass(frozen=True)
class Evaluation:
    kind: str  # "label" or "caption"
    split: str | None
    clips: int  # that were scored
    texts: int
    methods: list[MethodResult]  # those under test, then the baselines
    problems: list[str]  # one for each row or clip that was left out
    model: str
    probe: str | None  # None is zero-shot
    training_clips: int  # that the probe was fitted on; 0 if it left one out

    @property
    def protocol(self) -> str:
        """What was scored, and how."""
        where = f" of the {self.split} split" if self.split else ""
        fitted = f"fitted on {self.training_clips:,} clips" if self.training_clips else "leaving one out"
        how = {None: "zero-shot", "knn": f"k-NN {fitted}", "linear": f"linear probe {fitted}"}[self.probe]
        return f"{self.clips:,} clips{where}, {self.texts:,} {self.kind}s, {how}"

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        values = asdict(self)
        for plain, method in zip(values["methods"], self.methods, strict=True):
            plain["sampling"] = method.sampling.to_dict()
            plain["scores"] = {name: score._asdict() for name, score in method.scores.items()}
        return values

    def write_csv(self, path: StrPath) -> None:
        """Write a row for each method, with its options, its cost, and its scores from 0 to 1.

        Args:
            path: The file.
        """
        rows = []
        for method in self.methods:
            row: dict[str, object] = {"method": method.name, "model": self.model, "probe": self.probe or "zero-shot"}
            row |= {"split": self.split or "all", "clips": self.clips}
            row |= {name: getattr(method.sampling, name) for name in ("fps", *SWEPT_OPTIONS)}
            row |= {name: value for name, value in vars(method).items() if name.endswith("_per_clip")}
            for name, score in method.scores.items():
                row |= {name: score.value, f"{name}_low": score.low, f"{name}_high": score.high}
            rows.append(row)
        write_spreadsheet(expand_home(path), [rows[0], *(row.values() for row in rows)])

    def __str__(self) -> str:
        width = max(len(method.name) for method in self.methods) + 3
        titles = "".join(f"{name:20}" for name in self.methods[0].scores)
        lines = [
            f"{self.protocol}. Percent, with 95% intervals; frames and tokens are per clip.",
            f"{'':{width}}{titles}{'frames':>6}{'tokens':>9}{'seconds':>9}",
        ]
        for method in self.methods:
            cells = "".join(f"{score!s:20}" for score in method.scores.values())
            cost = f"{method.frames_per_clip:6.1f}{method.tokens_per_clip:9,.0f}{method.seconds:9.1f}"
            lines.append(f"{method.name:{width}}{cells}{cost}")
        return "\n".join(lines)
