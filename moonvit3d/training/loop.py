"""The training loop, which both objectives share, with its log and its token budgets."""

import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moonvit3d._utils.atomic import atomic_file, exclusive_folder, naming_write_errors
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import expand_home
from moonvit3d.checkpoints import check_save_folder
from moonvit3d.evaluation import Accuracy
from moonvit3d.training.checkpoint import SavedState, save_state
from moonvit3d.training.data import batch_for, read_pairs
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks, join_torchrun
from moonvit3d.training.retrieval import RetrievalObjective
from moonvit3d.training.stages import Forward, Minibatch, make_batch

if TYPE_CHECKING:
    from moonvit3d.training.answers import AnswerObjective

CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
_MAX_GRADIENT_NORM = 1.0
_NEW_PARAMETERS = ("projector.", "vector_head.projection.")


def train(options: Options, *, progress: bool = False) -> bool:
    """Trains and saves, resuming from the output folder's checkpoint if it has one. True on the rank that saved."""
    check_save_folder(options.output, for_vlm=options.objective == "answers")
    resuming = (options.output / CHECKPOINT).exists()
    if not resuming and any((options.output / name).exists() for name in ("config.json", "model.safetensors")):
        raise ValueError(f"{options.output}: holds a model, which training would overwrite. Choose a new folder.")
    if options.output.resolve() == expand_home(options.model).resolve():
        raise ValueError(f"{options.output}: is the model that training starts from. Choose a new folder.")

    build: Callable[..., AnswerObjective | RetrievalObjective]
    if options.objective == "retrieval":
        build = partial(RetrievalObjective, options, read_pairs(options.data, options.held_out))
    else:
        from moonvit3d.training import answers, conversations  # only these need transformers

        build = partial(answers.AnswerObjective, options, conversations.read_conversations_file(options.data))
    resumed = SavedState.read(options.output / CHECKPOINT).run if resuming else None
    with join_torchrun(options.device) as device:
        ranks = Ranks()
        trainer = Trainer(options, build(device, ranks, resumed), ranks, progress and ranks.rank == 0)
        with exclusive_folder(options.output) if ranks.rank == 0 else nullcontext():
            ranks.barrier()  # nobody reads the folder before rank 0 holds it
            trainer.run()
        return ranks.rank == 0


class Trainer:
    """Holds the optimizer of one rank."""

    def __init__(
        self, options: Options, objective: "AnswerObjective | RetrievalObjective", ranks: Ranks, progress: bool
    ) -> None:
        self._options, self._objective, self._ranks, self._progress = options, objective, ranks, progress
        self._parameters = objective.stage.parameters
        self._toggle = Toggle(len(objective.media), options.toggle_every)
        # One group per parameter, in order, so that the checkpoint can name each one's state.
        rates = {True: options.head_learning_rate, False: options.tower_learning_rate}
        groups = [
            {"params": [p], "peak_lr": rates[name.startswith(_NEW_PARAMETERS)]} for name, p in self._parameters.items()
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0)
        self._state = objective.run, self._parameters, self._optimizer, self._toggle.tensors
        self._checkpoint, self._saved_step = options.output / CHECKPOINT, 0

    def run(self) -> None:
        """Do the steps that are left, and save the model. It raises what `train` raises."""
        options, is_main_rank, metrics = self._options, self._ranks.rank == 0, self._options.output / METRICS
        before = after = self._score(0)  # of the model as it was given, also in a resumed run
        done = self._resume()
        if is_main_rank:
            _rewind_log(metrics, done)
            self._check_toggle_has_effect()
        if done and self._progress:
            print(f"Resuming: {done:,} of {options.steps:,} steps are done.", file=sys.stderr)

        with progress_bar("Training", options.steps - done, show=self._progress) as advance:
            start = time.perf_counter()
            for step, batch, forward in self._load_steps(done):
                record = self._step(step, batch, forward)
                seconds = time.perf_counter() - start
                rate = options.head_learning_rate * options.learning_rate_factor(step)
                is_saved = (step + 1) % options.save_every == 0 or step + 1 == options.steps
                after = self._score(step + 1) if is_saved else {}
                for key, scores in (("held_out_before", before if step == 0 else {}), ("held_out", after)):
                    record |= {key: {name: score.value for name, score in scores.items()}} if scores else {}
                if is_main_rank:
                    with naming_write_errors(metrics), metrics.open("a") as log:
                        log.write(
                            json.dumps({"step": step + 1, **record, "learning_rate": rate, "seconds": seconds}) + "\n"
                        )
                if is_saved:
                    self._saved_step = step + 1
                    if is_main_rank:
                        save_state(self._checkpoint, step + 1, *self._state)
                advance(1)
                start = time.perf_counter()
        after = self._score(done) if done == options.steps else after
        if is_main_rank:
            self._objective.save(options.output)
            self._report_gain(before, after)

    def _resume(self) -> int:
        """Gives the number of steps that are done."""
        if self._checkpoint.exists():
            saved = SavedState.read(self._checkpoint)
            saved.restore(*self._state)
            self._saved_step = saved.step
        done = self._saved_step
        if len(set(self._ranks.all_gather(done))) > 1:
            raise ValueError(
                f"{self._options.output}: the ranks see different checkpoints. Use a folder that all of them share."
            )
        if done > self._options.steps:
            raise ValueError(
                f"{self._checkpoint}: has {done} steps done already. Raise --steps, or use another folder."
            )
        return done

    def _check_toggle_has_effect(self) -> None:
        options, every = self._options, self._options.toggle_every
        if every and (options.steps <= every or options.steps * options.batch_size <= len(self._objective.media)):
            warnings.warn(
                "Toggle budgets only samples that were right in an earlier phase, so this run will budget none. "
                "Raise --steps above --toggle-every and above one epoch.",
                stacklevel=2,
            )

    def _load_steps(self, first: int) -> Iterator[tuple[int, Minibatch, Forward]]:
        for steps in self._toggle.phases(first, self._options.steps):
            for step, (batch, forward) in zip(steps, self._objective.stage.load(map(self._batch, steps)), strict=True):
                yield step, batch, forward

    def _batch(self, step: int) -> Minibatch:
        options, media = self._options, self._objective.media
        samples = batch_for(step, range(len(media)), options.batch_size, options.seed)
        inputs = [self._objective.inputs(sample, self._toggle.is_budgeted(sample)) for sample in samples]
        return make_batch(samples, inputs, self._ranks)

    def _step(self, step: int, batch: Minibatch, forward: Forward) -> dict[str, Any]:
        """Updates the weights, and gives the figures for the log."""
        self._optimizer.zero_grad()
        shares = self._ranks.all_gather(self._objective.compute_gradients(batch, forward))
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM)
        record = {"loss": sum(loss for loss, _ in shares), "gradient_norm": norm.item()}
        if not all(map(math.isfinite, record.values())):
            saved = self._saved_step
            kept = f"{self._checkpoint} still holds step {saved}" if saved else "No checkpoint had been saved yet"
            raise ValueError(
                f"The loss or its gradient is NaN or infinite at step {step + 1}, so training stopped. "
                f"{kept}. Lower the learning rate, or check the models' weights."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self._options.learning_rate_factor(step)
        self._optimizer.step()

        if self._options.toggle_every:
            is_right = [shares[place % len(shares)][1][place // len(shares)] for place in range(len(batch.samples))]
            self._toggle.record(list(zip(batch.samples, is_right, strict=True)))
            record |= {"right": sum(is_right), "budgeted": sum(map(self._toggle.is_budgeted, batch.samples))}
        return record

    def _score(self, steps_done: int) -> dict[str, Accuracy]:
        scores = self._objective.score_held_out()
        if scores and self._progress:
            listed = ", ".join(f"{name} {score}" for name, score in scores.items())
            print(f"Held out, after {steps_done:,} steps, in percent: {listed}", file=sys.stderr)
        return scores

    def _report_gain(self, before: dict[str, Accuracy], after: dict[str, Accuracy]) -> None:
        if (name := next(iter(before), None)) is None:
            return
        change = f"{name} went from {100 * before[name].value:.1f}% to {100 * after[name].value:.1f}%"
        if self._progress:
            print(f"On the held-out clips, {change}.")
        if after[name].value <= before[name].high:
            warnings.warn(
                f"Training shows no gain on the held-out clips: {change}, which is not beyond the 95% interval of the "
                "first figure. Add more clips, and more varied ones, before you use this model.",
                stacklevel=2,
            )


def _rewind_log(path: Path, steps: int) -> None:
    """Drops the lines that a killed run wrote after its last checkpoint. A new run sets any earlier log aside."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    if lines and not steps:
        path.rename(next(each for n in count(1) if not (each := path.with_suffix(f".{n}.jsonl")).exists()))
    with atomic_file(path) as staged:
        staged.write_bytes(b"".join(lines[:steps]))


class Toggle:
    """Decides which samples get the token budget. Every rank holds the same record, and checkpoints keep `tensors`.

    A phase lasts `every` steps. It settles its samples as it begins, so that its batches can be decoded ahead.
    """

    def __init__(self, samples: int, every: int | None) -> None:
        self._every = every
        self._solved = torch.zeros(samples, dtype=torch.bool)  # right when it was last seen
        self._budgeted = torch.zeros(samples, dtype=torch.bool)  # in the current phase
        self.tensors = {"toggle/solved": self._solved, "toggle/budgeted": self._budgeted} if every else {}

    def phases(self, first: int, end: int) -> Iterator[range]:
        """The steps of each phase, from step `first`. Take the next one only when these are done."""
        every = self._every or end
        while first < end:
            phase, within = divmod(first, every)
            if not within:
                self._budgeted.copy_(self._solved & (phase % 2 == 1))
            stop = min(end, (phase + 1) * every)
            yield range(first, stop)
            first = stop

    def is_budgeted(self, sample: int) -> bool:
        """Whether the current phase holds the sample with this index to the budget."""
        return bool(self._budgeted[sample])

    def record(self, results: Sequence[tuple[int, bool]]) -> None:
        """Each sample's index, and whether the model got it right."""
        for sample, is_right in results:
            self._solved[sample] = is_right
