"""The one thread that runs the tower, on batches that all requests share."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import anyio

from moonvit3d.inference import pipeline
from moonvit3d.inference.batcher import FairBatcher
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Batch, Event, Finished, Job, Started
from moonvit3d.inference.runner import Launched, Runner
from moonvit3d.model import MoonViT3D
from moonvit3d.serve.responses import ApiError, Metrics, logger


class _Result(Future[Embedding]):
    collector: pipeline.Collector  # from the job's first event on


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
        self._results: dict[Job, _Result] = {}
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
        for job in jobs:
            self._results[job] = _Result()
            self._results[job].set_running_or_notify_cancel()  # from here on, only the model's thread can finish it
        decoders: list[threading.Thread | None] = []
        try:
            self.check_health()
            decoders.extend(map(self._batcher.submit, jobs))
            return await asyncio.gather(*(asyncio.wrap_future(self._results[job]) for job in jobs))
        finally:
            for job in jobs:
                del self._results[job]
                self._batcher.cancel(job)
            with anyio.CancelScope(shield=True):
                while any(thread and thread.is_alive() for thread in decoders):
                    await anyio.sleep(0.01)

    def _run(self) -> None:
        try:
            for job, event in pipeline.run(self._batcher, self._runner):
                if (result := self._results.get(job)) and not result.done():
                    self._deliver(job, event, result)
        except Exception:
            logger.exception("The model's thread failed.")
        finally:
            self._has_ended = True
            for result in list(self._results.values()):
                if not result.done():
                    result.set_exception(ApiError(503, "The model has stopped."))

    def _deliver(self, job: Job, event: Event, result: _Result) -> None:
        try:
            if isinstance(event, Started):
                groups = 1 if job.sampling.content_aware or job.samples else event.input_plan.grids().total()
                result.collector = pipeline.Collector(self._config, self._identity, job.sampling, groups)
            elif not isinstance(event, Finished):
                result.collector.add(event)
            elif event.error:
                result.set_exception(event.error)
            else:
                result.set_result(result.collector.finish())
        except Exception as error:  # such as no memory for its tokens, which must not end other requests
            result.set_exception(error)
