"""What a training run is told."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.paths import expand_home
from moonvit3d._utils.validation import require_choice, require_int, require_number
from moonvit3d.sampling import Sampling

_WARMUP_SHARE, _FINAL_RATE_SHARE = 0.03, 0.1


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Path
    output: Path
    model: str
    lm: str | None  # None: `model` is a VLM, whose training goes on
    steps: int
    batch_size: int  # over all ranks
    train: str = "projector"
    learning_rate: float = 5e-4
    tower_learning_rate: float = 2e-5
    gradient_accumulation: int = 1
    merge: int = 2
    save_every: int = 100
    seed: int = 0
    device: str | None = None
    sampling: Sampling = field(default_factory=Sampling)

    def __post_init__(self) -> None:
        for name in ("data", "output"):  # a shell leaves --output=~/run as it is
            object.__setattr__(self, name, expand_home(getattr(self, name)))
        require_choice("--train", self.train, ("projector", "tower"))
        for name in ("steps", "batch_size", "gradient_accumulation", "merge", "save_every"):
            require_int(f"--{name.replace('_', '-')}", getattr(self, name))
        for name in ("learning_rate", "tower_learning_rate"):
            require_number(f"--{name.replace('_', '-')}", getattr(self, name))

    def learning_rate_factor(self, step: int) -> float:
        """A short linear warm-up, then a cosine down to a tenth."""
        warmup = min(1.0, (step + 1) / math.ceil(_WARMUP_SHARE * self.steps))
        cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
        return warmup * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * cosine)
