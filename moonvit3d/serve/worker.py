"""The one thread that runs the tower, on batches that all requests share."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import anyio

from moonvit3d.inference import pipeline
from moonvit3d.inference.batcher import FairBatcher
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Batch, Event, Finished, Job, Started
from moonvit3d.inference.pipeline import Collector
from moonvit3d.inference.runner import Launched, Runner
from moonvit3d.model import MoonViT3D
from moonvit3d.serve.responses import ApiError, Metrics

logger = logging.getLogger(__name__)


@dataclass
class _Waiter:
    outcome: "asyncio.Future[Embedding | BaseException]"
    collector: Collector | None = None

    def settle(self, outcome: Embedding | BaseException) -> None:
        """From any thread."""
        self.outcome.get_loop().call_soon_threadsafe(self._set, outcome)

    def _set(self, outcome: Embedding | BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _CountingRunner(Runner):
    def __init__(self, model: MoonViT3D, metrics: Metrics) -> None:
        super().__init__(model)
        self._metrics = metrics

    def launch(self, batch: Batch) -> Launched:
        launched = super().launch(batch)
        self._metrics.batches.inc(len(launched.runs))
        self._metrics.groups.inc(sum(len(work) for work, _ in launched.runs))
        return launched


class Worker:
    def __init__(self, encoder: Encoder, metrics: Metrics) -> None:
        model = encoder.model
        self._config, self._identity, self._runner = model.config, model.identity, _CountingRunner(model, metrics)
        self._batcher = FairBatcher(model, decoder=encoder.decoder, workers=encoder.workers)
        self._waiters: dict[Job, _Waiter] = {}
        self._thread = threading.Thread(target=self._run, name="moonvit3d-model", daemon=True)
        self._has_ended = False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._batcher.stop()
        self._thread.join()

    def check_health(self) -> None:
        if self._has_ended:
            raise ApiError(503, "The model has stopped. The server's log has the cause.")

    async def embed(self, jobs: Sequence[Job]) -> list[Embedding]:
        """If one job fails or the caller is cancelled, all stop. Afterwards no thread reads their inputs."""
        waiters = {job: _Waiter(asyncio.get_running_loop().create_future()) for job in jobs}
        self._waiters.update(waiters)
        decoders: list[threading.Thread | None] = []
        try:
            self.check_health()
            decoders.extend(map(self._batcher.submit, jobs))
            pending = {waiter.outcome for waiter in waiters.values()}
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for outcome in done:
                    if isinstance(error := outcome.result(), BaseException):
                        raise error
            return [each for waiter in waiters.values() if isinstance(each := waiter.outcome.result(), Embedding)]
        finally:
            for job in jobs:
                del self._waiters[job]
                self._batcher.cancel(job)
            with anyio.CancelScope(shield=True):
                while any(thread and thread.is_alive() for thread in decoders):
                    await anyio.sleep(0.01)

    def _run(self) -> None:
        try:
            for job, event in pipeline.run(self._batcher, self._runner):
                if waiter := self._waiters.get(job):
                    self._deliver(job, event, waiter)
        except Exception:
            logger.exception("The model's thread failed.")
        finally:
            self._has_ended = True
            for waiter in list(self._waiters.values()):
                waiter.settle(ApiError(503, "The model has stopped."))

    def _deliver(self, job: Job, event: Event, waiter: _Waiter) -> None:
        try:
            if isinstance(event, Started):
                groups = 1 if job.sampling.content_aware or job.samples else event.input_plan.grids().total()
                waiter.collector = Collector(self._config, self._identity, job.sampling, groups)
            elif isinstance(event, Finished) and event.error:
                waiter.settle(event.error)
            elif waiter.collector and isinstance(event, Finished):
                waiter.settle(waiter.collector.finish())
            elif waiter.collector and not isinstance(event, Finished):
                waiter.collector.add(event)
        except Exception as error:  # such as no memory for its tokens, which must not end other requests
            waiter.collector = None
            waiter.settle(error)
