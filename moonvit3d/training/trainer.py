"""The training loop. The language model stays frozen."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from moonvit3d._utils.locking import exclusive_folder
from moonvit3d._utils.paths import expand_home
from moonvit3d._utils.progress import progress_bar
from moonvit3d.checkpoints import check_save_folder
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import open_media
from moonvit3d.model.placement import resolve_dtype
from moonvit3d.preprocess import plan_input
from moonvit3d.training.data import Sample, batch_for, check_lines, read_samples
from moonvit3d.training.identity import identify_run
from moonvit3d.training.metrics import check_log, log_step, rewind_log
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks, join_torchrun
from moonvit3d.training.state import SavedState, save_state
from moonvit3d.training.towers import CachedTower, TrainedTower
from moonvit3d.vlm import AnswerLoss, MediaPlaceholder, VideoLM, load_language_model

CHECKPOINT, METRICS, CACHE = "checkpoint.safetensors", "metrics.jsonl", "cache"
_MAX_GRADIENT_NORM = 1.0


def train(options: Options, *, progress: bool = False) -> bool:
    """Train a VLM and save it, resuming from the output folder's checkpoint if it has one.

    Args:
        options: The run's options.
        progress: Whether to show a progress bar on stderr.

    Returns:
        True on the rank that saved the result.

    Raises:
        ValueError: The data or the output folder is unfit, or the loss is not finite.
        CheckpointError: A model or the checkpoint cannot be loaded, or belongs to another run.
        OSError: The output cannot be written.
    """
    check_save_folder(options.output, for_vlm=True)
    resuming = (options.output / CHECKPOINT).exists()
    if not resuming and any((options.output / name).exists() for name in ("config.json", "model.safetensors")):
        raise ValueError(f"{options.output}: holds a model, which training would overwrite. Choose a new folder.")
    if options.output.resolve() == expand_home(options.model).resolve():
        raise ValueError(f"{options.output}: is the model that training starts from. Choose a new folder.")
    if not resuming:
        check_log(options.output / METRICS)
    samples = read_samples(options.data)
    with join_torchrun(options.device) as device:
        ranks = Ranks()
        trainer = Trainer(options, samples, device, ranks)
        with exclusive_folder(options.output) if ranks.rank == 0 else nullcontext():
            ranks.barrier()  # nobody reads the folder before rank 0 holds it
            trainer.run(progress and ranks.rank == 0)
        return ranks.rank == 0


class Trainer:
    """Holds the models and the optimizer of one rank.

    Args:
        options: The run's options.
        samples: The whole data set.
        device: This rank's device.
        ranks: The process group.

    Raises:
        ValueError: A sample does not fit the context.
        CheckpointError: A model cannot be loaded.
    """

    def __init__(self, options: Options, samples: list[Sample], device: torch.device, ranks: Ranks) -> None:
        self._options, self._samples, self._ranks, self._device = options, samples, ranks, device
        self._compute_dtype = resolve_dtype(None, device)  # what is trained stays in float32
        self.vlm = self._load()
        self._loss = AnswerLoss(self.vlm)
        self._adopt_video_limits(options.output / CHECKPOINT)
        self._check_lengths()

        model = self.vlm.encoder.model
        self._tower: CachedTower | TrainedTower
        if options.train == "tower":
            self._tower = TrainedTower(model, options.sampling)
        else:
            self._tower = CachedTower(model, options.sampling, options.output / CACHE, ranks)
        self.vlm.language_model.requires_grad_(False)
        # One group per parameter, in order, so that the checkpoint can name each one's state.
        groups = [
            {"params": [p], "peak_lr": self._peak_learning_rate(name)} for name, p in self._tower.parameters.items()
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0)

        self._run = identify_run(options, samples, self.vlm, self._source_fingerprint, ranks)

    def run(self, progress: bool) -> None:
        """Do the steps that are left, and save the VLM. It raises what `train` raises.

        Args:
            progress: Whether to show a progress bar on stderr.
        """
        options, is_main_rank = self._options, self._ranks.rank == 0
        checkpoint, metrics = options.output / CHECKPOINT, options.output / METRICS
        state = self._run, self._tower.parameters, self._optimizer
        done = saved = self._resume(checkpoint) if checkpoint.exists() else 0
        if len(set(self._ranks.all_gather(done))) > 1:
            raise ValueError(
                f"{options.output}: the ranks see different checkpoints. Use a folder that all of them share."
            )
        if done > options.steps:
            raise ValueError(f"{checkpoint}: has {done} steps done already. Raise --steps, or use another folder.")
        if is_main_rank:
            rewind_log(metrics, done)

        with progress_bar("Training", options.steps - done, show=progress) as advance:
            for step in range(done, options.steps):
                start = time.perf_counter()
                record = self._compute_gradients(batch_for(step, self._samples, options.batch_size, options.seed))
                if not all(map(math.isfinite, record.values())):
                    kept_state = (
                        f"{checkpoint} still holds step {saved}" if saved else "No checkpoint had been saved yet"
                    )
                    raise ValueError(
                        f"The loss or its gradient is NaN or infinite at step {step + 1}, so training stopped. "
                        f"{kept_state}. Lower the learning rate, or check the models' weights."
                    )
                for group in self._optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * options.learning_rate_factor(step)
                self._optimizer.step()
                if is_main_rank:
                    rate, seconds = (
                        options.learning_rate * options.learning_rate_factor(step),
                        time.perf_counter() - start,
                    )
                    log_step(metrics, step + 1, rate, seconds, **record)
                if (step + 1) % options.save_every == 0 or step + 1 == options.steps:
                    saved = step + 1
                    if is_main_rank:
                        save_state(checkpoint, saved, *state)
                advance(1)
        if is_main_rank:
            self.vlm.save_pretrained(options.output)

    def _adopt_video_limits(self, checkpoint: Path) -> None:
        """A resumed run sizes its frames as it did before, and so does the model that it saves."""
        if checkpoint.exists():
            model = self.vlm.encoder.model
            limits: dict[str, Any] = SavedState.read(checkpoint).run.video_limits
            model.config = replace(model.config, **limits)

    def _resume(self, checkpoint: Path) -> int:
        saved = SavedState.read(checkpoint)
        saved.restore(self._run, self._tower.parameters, self._optimizer)
        return saved.step

    def _compute_gradients(self, batch: Sequence[Sample]) -> dict[str, float]:
        """The loss is the mean over all answer tokens of the global batch, however that is split up."""
        ranks, own = self._ranks, batch[self._ranks.rank :: self._ranks.world_size]
        self._optimizer.zero_grad()
        with self._autocast():
            placeholders, tokens = self._tower.forward(
                *([path for s in each for path in s.media] for each in (own, batch))
            )
        unused = iter(placeholders)
        examples = [self._loss.tokenize(list(islice(unused, len(s.media))), s.question, s.answer) for s in own]
        answer_tokens = sum(ranks.all_gather(sum(example.answer_tokens for example in examples)))

        total, used = 0.0, 0
        size = max(1, math.ceil(len(examples) / self._options.gradient_accumulation))
        for first in range(0, len(examples), size):
            micro_batch = examples[first : first + size]
            count = sum(example.visual_tokens for example in micro_batch)
            with self._autocast():
                loss = self._loss(micro_batch, tokens[used : used + count]) / answer_tokens
            if count:
                (loss * ranks.world_size).backward()  # gradients are averaged over the ranks
            total, used = total + loss.item(), used + count
        self._tower.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._tower.parameters.values(), _MAX_GRADIENT_NORM)
        return {"loss": sum(ranks.all_gather(total)), "gradient_norm": norm.item()}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._compute_dtype == torch.bfloat16)

    def _peak_learning_rate(self, name: str) -> float:
        """The time table starts at zero, so it gets the projector's learning rate."""
        new = name.startswith("projector.") or name == "tower.positions.time"
        return self._options.learning_rate if new else self._options.tower_learning_rate

    def _load(self) -> VideoLM:
        options = self._options
        if options.lm is None:
            vlm = VideoLM.from_pretrained(options.model, device=self._device, dtype=torch.float32)
            self._source_fingerprint = vlm.encoder.model.identity.fingerprint
            return vlm
        encoder = Encoder.from_pretrained(options.model, device=self._device, dtype=torch.float32)
        self._source_fingerprint = encoder.model.identity.fingerprint
        language_model, tokenizer = load_language_model(options.lm, device=self._device, dtype=self._compute_dtype)
        torch.manual_seed(options.seed)  # every rank draws the same projector
        return VideoLM.attach(encoder, language_model, tokenizer, merge=options.merge)

    def _check_lengths(self) -> None:
        config, sampling, context = self.vlm.encoder.config, self._options.sampling, self._loss.context_length

        @cache
        def planned(path: Path) -> MediaPlaceholder:
            with open_media(path) as source:
                return MediaPlaceholder.planned(
                    plan_input(source, config, sampling), config, one_frame_per_group=sampling.splits_groups
                )

        def check(_line: int, sample: Sample) -> None:
            media = [planned(path) for path in sample.media]
            length = len(self._loss.tokenize(media, sample.question, sample.answer).ids)
            if context is not None and length > context:
                raise ValueError(f"is {length:,} tokens, and the language model takes {context:,}. Set --max-tokens.")

        check_lines(self._options.data, ((sample.line, sample) for sample in self._samples), check)
