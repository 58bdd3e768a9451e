"""Runs batches through the model, and finds the input that caused a failure. It starts no thread."""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from moonvit3d.errors import NotFiniteError
from moonvit3d.inference.jobs import Batch, EncodedGroup, Event, Finished, Job, Started, patch_count
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import Group, normalise

logger = logging.getLogger(__name__)
Work = list[tuple[Job, Group]]  # groups with the same `frames_apart`, which share one run of the model


@dataclass(frozen=True)
class _Outputs:
    """CPU tensors. If they come from a GPU, they are valid only after the `copied` event."""

    vectors: Tensor
    tokens: Tensor | None
    is_finite: Tensor
    copied: torch.cuda.Event | None


@dataclass(frozen=True)
class Launched:
    batch: Batch
    runs: list[tuple[Work, _Outputs | Exception]]


class Runner:
    """`launch` queues a batch's work on the device, and `collect` waits for it, in the same order."""

    def __init__(self, model: MoonViT3D) -> None:
        self._model = model
        self._names: WeakKeyDictionary[Job, str] = WeakKeyDictionary()
        self._failed: WeakSet[Job] = WeakSet()

    @property
    def batches_ahead(self) -> int:
        """How many batches may be launched before an earlier one is collected. One keeps a GPU from idling."""
        return int(self._model.device.type == "cuda")

    def launch(self, batch: Batch) -> Launched:
        by_method: dict[object, Work] = {}
        for job, event in batch:
            if isinstance(event, Started):
                self._names[job] = event.name
            elif isinstance(event, Group) and patch_count(event) and job not in self._failed:
                by_method.setdefault(job.sampling.frames_apart, []).append((job, event))
        return Launched(batch, [(work, self._try(work)) for work in by_method.values()])

    def collect(self, launched: Launched) -> Iterator[tuple[Job, Event]]:
        """The batch's events, with its groups encoded. A group that fails ends its job."""
        results = {group: result for work, outputs in launched.runs for group, result in self._resolve(work, outputs)}
        for job, event in launched.batch:
            if job not in self._failed:
                result = results.get(event, event) if isinstance(event, Group) else event
                if isinstance(result, Finished) and result.error:
                    self._failed.add(job)
                yield job, result

    def _resolve(self, work: Work, outputs: _Outputs | Exception) -> Iterator[tuple[Group, EncodedGroup | Finished]]:
        """After a failure, each half is tried again, down to one group alone."""
        if isinstance(outputs, _Outputs) and outputs.copied:
            outputs.copied.synchronize()
        if isinstance(outputs, _Outputs) and outputs.is_finite:
            yield from self._split(work, outputs)
        elif len(work) > 1:
            logger.debug("A batch of %d groups failed, and is tried again in halves.", len(work))
            for half in (work[: len(work) // 2], work[len(work) // 2 :]):
                yield from self._resolve(half, self._try(half))
        else:
            yield work[0][1], Finished(self._explain(*work[0], outputs))

    def _split(self, work: Work, outputs: _Outputs) -> Iterator[tuple[Group, EncodedGroup]]:
        counts = [self._model.config.count_tokens(*group.grid[1:]) for _, group in work]
        tokens = [None] * len(work) if outputs.tokens is None else outputs.tokens.split(counts)
        for (job, group), own_tokens, vector in zip(work, tokens, outputs.vectors, strict=True):
            yield group, EncodedGroup(replace(group, patches=None), own_tokens if job.keep_tokens else None, vector)

    def _explain(self, job: Job, group: Group, outputs: _Outputs | Exception) -> Exception:
        name, model = self._names[job], self._model
        if isinstance(outputs, _Outputs):
            return NotFiniteError(
                f"{name}: the model's output is not finite in {model.dtype}. Use float32, or check its weights."
            )
        if is_out_of_memory(outputs):
            return MemoryError(
                f"{name}: {model.device} ran out of memory on {patch_count(group):,} patches. Lower max_patches."
            )
        return outputs

    def _try(self, work: Work) -> _Outputs | Exception:
        try:
            return self._run(work)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the memory that the next try needs
            return error

    @torch.no_grad()
    def _run(self, work: Work) -> _Outputs:
        model, on_gpu = self._model, self._model.device.type == "cuda"
        parts = [group.patches for _, group in work if group.patches is not None]
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        patches = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        pixel_values = normalise(torch.cat(parts, out=patches).to(model.device, non_blocking=on_gpu), model.config)
        grid_thw = torch.tensor([group.grid for _, group in work], device="cpu")
        frames_apart, with_tokens = work[0][0].sampling.frames_apart, any(job.keep_tokens for job, _ in work)

        vectors, tokens = model.vectors_and_tokens(pixel_values, grid_thw, frames_apart, with_tokens)

        is_finite = vectors.isfinite().all() & (tokens is None or tokens.isfinite().all())
        return _Outputs(
            vectors.to("cpu", non_blocking=on_gpu),
            None if tokens is None else tokens.to("cpu", non_blocking=on_gpu),
            is_finite.to("cpu", non_blocking=on_gpu),
            torch.cuda.current_stream(model.device).record_event() if on_gpu else None,
        )


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch and oneDNN raise a plain RuntimeError."""
    texts = ("can't allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in texts)
