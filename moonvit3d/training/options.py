"""The options of `moonvit3d train`. `--help` imports this file, so it must not need torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moonvit3d._utils.checks import require_choice, require_int, require_number, require_template
from moonvit3d._utils.files import expand_home
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling

_HEADS = {"answers": "projector", "retrieval": "head"}
_LEARNING_RATES = {"answers": 5e-4, "retrieval": 2e-4}
_ONLY_FOR = {"answers": ("lm", "merge", "gradient_accumulation"), "retrieval": ("text_model", "template", "held_out")}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Annotated[Path, Argument(metavar="DATA", help="JSON lines of questions or messages. Retrieval: a CSV file.")]
    output: Annotated[Path, Option("--output", "-o", help="The folder for checkpoint, log and result.")]
    steps: Annotated[int, Option(help="Optimizer steps.")]
    objective: Annotated[str, Option(help="answers, through a language model; or retrieval, for search.")] = "answers"
    batch_size: Annotated[int, Option(help="Samples per step, over all ranks.")] = 64
    model: Annotated[str, Option(help="The tower; or, for answers without --lm, a VLM.")] = DEFAULT_MODEL
    lm: Annotated[str | None, Option(help="Answers: a causal language model to attach the tower to.")] = None
    text_model: Annotated[str | None, Option(help="Retrieval: a SigLIP, if the tower has no text encoder.")] = None
    template: Annotated[str | None, Option(help="Retrieval: a label's text. Default: 'a video of {}'.")] = None
    held_out: Annotated[
        str | None, Option(help="Retrieval: the split to score, or none. Default: val, test, or a tenth of the clips.")
    ] = None
    train: Annotated[str | None, Option(help="tower, to train it too. Default: only the projector or head.")] = None
    learning_rate: Annotated[float | None, Option(help="Default: 5e-4 for the projector, 2e-4 for the head.")] = None
    tower_learning_rate: Annotated[float | None, Option(help="With --train tower. Default: 2e-5.")] = None
    gradient_accumulation: Annotated[int, Option(help="Answers: micro-batches of each rank's batch.")] = 1
    merge: Annotated[int, Option(help="With --lm, a token is this many patches square.")] = 2
    toggle_tokens: Annotated[int | None, Option(help="Toggle: the tokens per input of a budgeted sample.")] = None
    toggle_every: Annotated[int | None, Option(help="Toggle: steps per phase. Every second one is budgeted.")] = None
    save_every: Annotated[int, Option(help="Steps between checkpoints, and between held-out scores.")] = 100
    seed: Annotated[int, Option(help="For a new projector or head, and the order of the data.")] = 0
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: a GPU if there is one.")] = None
    dtype: Annotated[str | None, Option(help="bfloat16 or float32. Default: bfloat16 on a GPU, else float32.")] = None
    workers: Annotated[int, Option(help="With --train tower, the processes that decode. 0 for none.")] = 2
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
        require_number("--tower-learning-rate", self.tower_rate)
        if self.template is not None:
            require_template(self.template)
        for objective, names in _ONLY_FOR.items():
            given = [name for name in names if getattr(self, name) != getattr(Options, name)]
            if given and objective != self.objective:
                raise ValueError(f"{_flag(given[0])} is only for --objective {objective}.")
        if self.toggle_tokens is not None or self.toggle_every is not None:
            self._check_toggle()

    def _check_toggle(self) -> None:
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
    def tower_rate(self) -> float:
        return 2e-5 if self.tower_learning_rate is None else self.tower_learning_rate
