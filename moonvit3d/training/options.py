"""The options of a training run."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from moonvit3d._utils.checks import require_choice, require_int, require_number, require_template
from moonvit3d._utils.files import expand_home
from moonvit3d.sampling import Sampling

_WARMUP_RATIO, _MIN_LR_RATIO = 0.03, 0.1
_HEADS = {"answers": "projector", "retrieval": "head"}
_LEARNING_RATES = {"answers": 5e-4, "retrieval": 2e-4}
_ONLY_FOR = {
    "answers": ("lm", "merge", "gradient_accumulation"),
    "retrieval": ("text_model", "template", "held_out"),
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `moonvit3d train`, whose help describes them."""

    data: Path
    output: Path
    model: str
    objective: str = "answers"
    lm: str | None = None
    text_model: str | None = None
    template: str | None = None
    held_out: str | None = None
    steps: int
    batch_size: int
    train: str | None = None
    learning_rate: float | None = None
    tower_learning_rate: float = 2e-5
    gradient_accumulation: int = 1
    merge: int = 2
    toggle_tokens: int | None = None
    toggle_every: int | None = None
    save_every: int = 100
    seed: int = 0
    device: str | None = None
    dtype: str | None = None
    workers: int = 2
    sampling: Sampling = field(default_factory=Sampling)

    def __post_init__(self) -> None:
        for name in ("data", "output"):  # a shell leaves --output=~/run as it is
            object.__setattr__(self, name, expand_home(getattr(self, name)))
        require_choice("--objective", self.objective, _HEADS)
        require_choice("--train", self.trained_part, (_HEADS[self.objective], "tower"))
        require_choice("--dtype", self.dtype or "float32", ("bfloat16", "float32"))
        for name in ("steps", "batch_size", "gradient_accumulation", "merge", "save_every"):
            require_int(_flag(name), getattr(self, name))
        require_int("--workers", self.workers, low=0)
        require_number("--learning-rate", self.head_learning_rate)
        require_number("--tower-learning-rate", self.tower_learning_rate)
        if self.template is not None:
            require_template(self.template)
        for objective, names in _ONLY_FOR.items():
            given = [name for name in names if getattr(self, name) != getattr(Options, name)]
            if given and objective != self.objective:
                raise ValueError(f"{_flag(given[0])} is only for --objective {objective}.")
        self._check_toggle()

    def _check_toggle(self) -> None:
        if self.toggle_tokens is None and self.toggle_every is None:
            return
        if self.toggle_tokens is None or self.toggle_every is None:
            raise ValueError("Toggle needs both --toggle-tokens and --toggle-every.")
        require_int("--toggle-tokens", self.toggle_tokens)
        require_int("--toggle-every", self.toggle_every)
        if self.sampling.splits_groups:
            raise ValueError("--toggle-tokens cannot be combined with --split-at-cuts or --split-at-motion.")
        if self.sampling.max_tokens is not None and self.toggle_tokens >= self.sampling.max_tokens:
            raise ValueError("--toggle-tokens must be less than --max-tokens, which holds in the free phase.")

    @property
    def trained_part(self) -> str:
        return _HEADS[self.objective] if self.train is None else self.train

    @property
    def head_learning_rate(self) -> float:
        return _LEARNING_RATES[self.objective] if self.learning_rate is None else self.learning_rate

    @property
    def cache(self) -> Path:
        """The folder for the frozen tower's output."""
        return self.output / "cache"

    def learning_rate_factor(self, step: int) -> float:
        """A short linear warm-up from step 0, then a cosine down to a tenth."""
        warmup = min(1.0, (step + 1) / math.ceil(_WARMUP_RATIO * self.steps))
        cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
        return warmup * (_MIN_LR_RATIO + (1 - _MIN_LR_RATIO) * cosine)
