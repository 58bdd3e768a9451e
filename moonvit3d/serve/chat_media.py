"""Encodes the media of a chat request as `VideoLM.ask` would, but on shared batches and through a cache."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from moonvit3d.inference.cache import EmbeddingCache, cache_key
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Job
from moonvit3d.serve.inputs import Inputs, open_inputs
from moonvit3d.serve.limits import check_frames, check_tokens
from moonvit3d.serve.metrics import Metrics
from moonvit3d.serve.schemas import ChatRequest
from moonvit3d.serve.settings import Settings
from moonvit3d.serve.worker import Worker
from moonvit3d.vlm import ChatFormat, VideoLM

_ANSWER_TOKENS = 128  # left for an answer of no stated length, as `ask` leaves


class ChatMedia:
    def __init__(self, model: Encoder | VideoLM, worker: Worker, settings: Settings, metrics: Metrics) -> None:
        self.format = ChatFormat(model)
        self._encoder = model.encoder if isinstance(model, VideoLM) else model
        self._worker, self._settings, self._metrics = worker, settings, metrics
        self._cache = EmbeddingCache(settings.cache_bytes)
        metrics.cache_bytes.set_function(lambda: self._cache.bytes)

    async def encode(self, request: ChatRequest, context_length: int | None) -> list[dict[str, Any]]:
        """The request's messages, with an `Embedding` for each image and video."""
        async with open_inputs(request.media_urls(), self._settings, self._encoder.decoder) as inputs:
            planned = await inputs.run(self._plan, request, inputs, context_length)
            known = {key: embedding for key, _ in planned if (embedding := self._cache.get(key))}
            missing = {key: job for key, job in planned if key not in known}
            self._metrics.cache_hits.inc(len(planned) - len(missing))
            for key, embedding in zip(missing, await self._worker.embed(list(missing.values())), strict=True):
                self._cache.put(key, known.setdefault(key, embedding))
        return request.messages_with([known[key] for key, _ in planned])

    def _plan(self, request: ChatRequest, inputs: Inputs, context_length: int | None) -> list[tuple[Hashable, Job]]:
        model, sampling = self._encoder.model, request.sampling_over(self._settings.sampling)
        if not (sources := inputs.sources):
            return []
        # First, and without a token budget: to see which frames move, the choice below may decode them all.
        check_frames(sources, replace(sampling, max_tokens=None), model.config, self._settings)
        samplings = self.format.choose_samplings(
            request.messages_with(sources),
            sampling,
            context_length=context_length,
            answer_tokens=request.answer_tokens or _ANSWER_TOKENS,
        )
        check_tokens(sources, samplings, model.config, self._settings)
        return [
            (cache_key(digest, source, model, own), Job(source, own, keep_tokens=True))
            for digest, source, own in zip(inputs.digests(), sources, samplings, strict=True)
        ]
