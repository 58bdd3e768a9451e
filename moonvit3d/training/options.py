"""The options of a training run."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.paths import expand_home
from moonvit3d._utils.validation import require_choice, require_int, require_number
from moonvit3d.sampling import Sampling

_WARMUP_RATIO, _MIN_LR_RATIO = 0.03, 0.1


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `moonvit3d train`.

    Attributes:
        data: The training file.
        output: The folder for the checkpoint, the log and the result.
        model: The tower; or, without `lm`, a VLM to train further.
        lm: A causal language model to attach the tower to.
        steps: Optimizer steps.
        batch_size: Over all ranks.
        train: "projector", or "tower" for both.
        learning_rate: For the projector and the time table.
        tower_learning_rate: For the rest of the tower.
        gradient_accumulation: Micro-batches per rank and step.
        merge: With `lm`, a token is this many patches square.
        save_every: Steps between checkpoints.
        seed: For the new projector and the order of the data.
        device: By default a GPU if there is one.
        sampling: Applies to all media.

    Raises:
        ValueError: A value is out of range.
    """

    data: Path
    output: Path
    model: str
    lm: str | None
    steps: int
    batch_size: int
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
        """A short linear warm-up, then a cosine down to a tenth.

        Args:
            step: Counted from 0.

        Returns:
            The factor on the peak learning rate.
        """
        warmup = min(1.0, (step + 1) / math.ceil(_WARMUP_RATIO * self.steps))
        cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
        return warmup * (_MIN_LR_RATIO + (1 - _MIN_LR_RATIO) * cosine)
