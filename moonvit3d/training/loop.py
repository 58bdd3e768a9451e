"""The training loop, which both objectives share, with its log and its token budgets."""

import json
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from moonvit3d._utils.atomic import atomic_file, exclusive_folder, naming_write_errors
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import expand_home
from moonvit3d.checkpoints import check_save_folder
from moonvit3d.evaluation import Accuracy
from moonvit3d.training.checkpoint import Checkpoint, RunIdentity, read_checkpoint
from moonvit3d.training.data import Sample, batch_for
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks, join_torchrun
from moonvit3d.training.retrieval import RetrievalObjective
from moonvit3d.training.stages import Encoded

if TYPE_CHECKING:
    from moonvit3d.training.answers import AnswerObjective

CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
_MAX_GRADIENT_NORM, _WARMUP_RATIO, _FINAL_RATE_RATIO = 1.0, 0.03, 0.1
_HEADS = ("projector.", "vector_head.projection.")


def train(options: Options) -> bool:
    """Trains and saves, resuming from the output folder's checkpoint if it has one. True on the rank that saved."""
    check_save_folder(options.output, for_vlm=options.objective == "answers")
    resuming = (options.output / CHECKPOINT).exists()
    if not resuming and any((options.output / name).exists() for name in ("config.json", "model.safetensors")):
        raise ValueError(f"{options.output}: holds a model, which training would overwrite. Choose a new folder.")
    if options.output.resolve() == expand_home(options.model).resolve():
        raise ValueError(f"{options.output}: is the model that training starts from. Choose a new folder.")

    resumed = read_checkpoint(options.output / CHECKPOINT)[1] if resuming else None
    with join_torchrun(options.device) as device:
        trainer, ranks = Trainer(options, device, resumed), Ranks()
        if ranks.rank == 0 and options.tower_learning_rate is not None and options.train != "tower":
            warnings.warn("--tower-learning-rate has no effect without --train tower.", stacklevel=2)
        with exclusive_folder(options.output) if ranks.rank == 0 else nullcontext():
            ranks.barrier()  # nobody reads the folder before rank 0 holds it
            trainer.run()
        return ranks.rank == 0


class Trainer:
    """One rank's part of a run. Only rank 0 writes files and prints."""

    def __init__(self, options: Options, device: torch.device, resumed: RunIdentity | None) -> None:
        self._objective: AnswerObjective | RetrievalObjective
        if options.objective == "retrieval":
            self._objective = RetrievalObjective(options, device, resumed)
        else:
            from moonvit3d.training import answers  # only this needs transformers

            self._objective = answers.AnswerObjective(options, device, resumed)
        self._options, self._ranks, self._stage = options, Ranks(), self._objective.stage
        self._toggle = Toggle(len(self._objective.examples), options.toggle_every)

        # One group per parameter, in order, so that the checkpoint can name each one's state.
        parameters = self._stage.parameters
        rates = {True: options.head_learning_rate, False: options.tower_rate}
        groups = [{"params": [p], "peak_lr": rates[name.startswith(_HEADS)]} for name, p in parameters.items()]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0)
        path, self._saved_step = options.output / CHECKPOINT, 0
        self._checkpoint = Checkpoint(path, self._objective.run, parameters, self._optimizer, self._toggle.tensors)

    def run(self) -> None:
        """Does the steps that are left, and saves the model."""
        options, is_main_rank, log = self._options, self._ranks.rank == 0, self._options.output / METRICS
        before = self._score(0)  # of the model as it was given, also in a resumed run
        self._saved_step = done = self._resume()
        if is_main_rank:
            _rewind_log(log, done)
            self._toggle.warn_if_unused(options.steps, options.batch_size)
        if done and is_main_rank:
            print(f"Resuming: {done:,} of {options.steps:,} steps are done.", file=sys.stderr)

        after = self._score(done) if done == options.steps else {}
        with progress_bar("Training", options.steps - done, show=is_main_rank) as advance:
            start = time.perf_counter()
            for step, encoded in self._encode_steps(done):
                record = self._step(step, encoded) | {"seconds": time.perf_counter() - start}
                is_saved = (step + 1) % options.save_every == 0 or step + 1 == options.steps
                after = self._score(step + 1) if is_saved else {}
                for key, scores in (("held_out_before", before if step == 0 else {}), ("held_out", after)):
                    record |= {key: {name: score.value for name, score in scores.items()}} if scores else {}
                if is_main_rank:
                    with naming_write_errors(log), log.open("a") as file:
                        file.write(json.dumps(record) + "\n")
                    if is_saved:
                        self._checkpoint.save(step + 1)
                self._saved_step = step + 1 if is_saved else self._saved_step
                advance(1)
                start = time.perf_counter()
        if is_main_rank:
            self._objective.save(options.output)
            _report_gain(before, after)

    def _resume(self) -> int:
        """Gives the number of steps that are done."""
        path = self._checkpoint.path
        done = self._checkpoint.restore() if path.exists() else 0
        if len(set(self._ranks.all_gather(done))) > 1:
            raise ValueError(f"{path.parent}: the ranks see different checkpoints. Use a folder that they all share.")
        if done > self._options.steps:
            raise ValueError(f"{path}: has {done} steps done already. Raise --steps, or use another folder.")
        return done

    def _samples(self, step: int) -> list[Sample]:
        numbers = batch_for(step, len(self._objective.examples), self._options.batch_size, self._options.seed)
        return [Sample(number, bool(self._toggle.budgeted[number])) for number in numbers]

    def _encode_steps(self, first: int) -> Iterator[tuple[int, Encoded]]:
        for steps in self._toggle.phases(first, self._options.steps):
            batches = (list(map(self._objective.inputs, self._samples(step))) for step in steps)
            yield from zip(steps, self._stage.encode(batches), strict=True)

    def _step(self, step: int, encoded: Encoded) -> dict[str, Any]:
        """Updates the weights, and gives the figures for the log."""
        samples, factor = self._samples(step), _rate_factor(step, self._options.steps)
        self._optimizer.zero_grad()
        own_loss, own_results = self._objective.compute_gradients(samples, encoded)
        self._stage.backward()
        loss = sum(self._ranks.all_gather(own_loss))
        norm = torch.nn.utils.clip_grad_norm_(self._stage.parameters.values(), _MAX_GRADIENT_NORM).item()
        if not math.isfinite(loss + norm):
            saved = self._saved_step
            kept = f"{self._checkpoint.path} still holds step {saved}" if saved else "No checkpoint had been saved yet"
            raise ValueError(
                f"The loss or its gradient is NaN or infinite at step {step + 1}, so training stopped. "
                f"{kept}. Lower the learning rate, or check the models' weights."
            )
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self._optimizer.step()

        rate = self._options.head_learning_rate * factor
        record = {"step": step + 1, "loss": loss, "gradient_norm": norm, "learning_rate": rate}
        if self._options.toggle_every:
            results = self._ranks.join_shares(own_results)
            for sample, is_right in zip(samples, results, strict=True):
                self._toggle.solved[sample.number] = is_right
            record |= {"right": sum(results), "budgeted": sum(sample.is_budgeted for sample in samples)}
        return record

    def _score(self, steps_done: int) -> dict[str, Accuracy]:
        scores = self._objective.score_held_out()
        if scores and self._ranks.rank == 0:
            listed = ", ".join(f"{name} {score}" for name, score in scores.items())
            print(f"Held out, after {steps_done:,} steps, in percent: {listed}", file=sys.stderr)
        return scores


def _rate_factor(step: int, steps: int) -> float:
    """A short linear warm-up from step 0, then a cosine down to a tenth."""
    warmup = min(1.0, (step + 1) / math.ceil(_WARMUP_RATIO * steps))
    cosine = (1 + math.cos(math.pi * step / steps)) / 2
    return warmup * (_FINAL_RATE_RATIO + (1 - _FINAL_RATE_RATIO) * cosine)


def _report_gain(before: dict[str, Accuracy], after: dict[str, Accuracy]) -> None:
    if (name := next(iter(before), None)) is None:
        return
    change = f"{name} went from {before[name].value:.1%} to {after[name].value:.1%}"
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

    A phase lasts `every` steps. Its budgeted samples are fixed when it begins, so its batches can be decoded ahead.
    """

    def __init__(self, samples: int, every: int | None) -> None:
        self._every = every
        self.solved = torch.zeros(samples, dtype=torch.bool)  # right when it was last seen
        self.budgeted = torch.zeros(samples, dtype=torch.bool)  # in the current phase
        self.tensors = {"toggle/solved": self.solved, "toggle/budgeted": self.budgeted} if every else {}

    def phases(self, first: int, end: int) -> Iterator[range]:
        """The steps of each phase, from step `first`. Take the next one only when these are done."""
        every = self._every or end
        while first < end:
            phase, within = divmod(first, every)
            if not within:
                self.budgeted.copy_(self.solved & (phase % 2 == 1))
            stop = min(end, (phase + 1) * every)
            yield range(first, stop)
            first = stop

    def warn_if_unused(self, steps: int, batch_size: int) -> None:
        if self._every and (steps <= self._every or steps * batch_size <= len(self.solved)):
            warnings.warn(
                "Toggle budgets only samples that were right in an earlier phase, so this run will budget none. "
                "Raise --steps above --toggle-every and above one epoch.",
                stacklevel=2,
            )
