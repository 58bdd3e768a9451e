"""POST /v1/embeddings."""

import base64
from typing import Any

import anyio
from anyio import to_thread
from torch import Tensor

from moonvit3d._utils.text import fill_template
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import search_job
from moonvit3d.sampling import search_sampling
from moonvit3d.serve.inputs import open_inputs
from moonvit3d.serve.schemas import EmbeddingRequest
from moonvit3d.serve.settings import ServerSettings
from moonvit3d.serve.worker import Worker

Items = list[dict[str, Any]]  # of a response's `data`
_TEXTS_PER_TURN = 16  # after so many, other requests get their turn, and work stops if the client has left


class Embeddings:
    def __init__(self, encoder: Encoder, worker: Worker, settings: ServerSettings) -> None:
        self._encoder, self._worker, self._settings = encoder, worker, settings
        self._text_turn = anyio.CapacityLimiter(1)
        self._tokens_per_text = 0  # the text encoder pads or cuts every text to one length
        if files := encoder.model.text_encoder_files:
            encoder.encode_text("a")  # loads it now, so that a damaged file stops the server at its start
            self._tokens_per_text = files.config.get("max_position_embeddings", 64)

    async def answer(self, request: EmbeddingRequest) -> dict[str, Any]:
        """The response's `data` and `usage`."""
        texts, urls, width = request.texts(), request.media_urls(), self._encoder.config.vector_size
        if bool(request.input) == bool(request.messages) or not (texts or urls):
            raise ValueError("Send either input, with one or more texts, or messages, with images or videos.")
        if texts and urls:
            raise ValueError("Text and media do not mix into one vector. Send them in separate requests.")
        if request.dimensions not in (None, width):
            raise ValueError(f"This model's vectors have {width} dimensions, and cannot be shortened.")

        items, tokens = await (self._embed_texts(request, texts) if texts else self._embed_media(request))
        return {
            "data": [{"object": "embedding", "index": index, **item} for index, item in enumerate(items)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    async def _embed_texts(self, request: EmbeddingRequest, texts: list[str]) -> tuple[Items, int]:
        if not self._tokens_per_text:
            raise ValueError("This model has no text encoder, so it embeds only images and videos. SigLIP has one.")
        items = []
        for start in range(0, len(texts), _TEXTS_PER_TURN):
            chunk = texts[start : start + _TEXTS_PER_TURN]
            items += await to_thread.run_sync(self._encode_texts, request, chunk, limiter=self._text_turn)
        return items, len(texts) * self._tokens_per_text

    def _encode_texts(self, request: EmbeddingRequest, texts: list[str]) -> Items:
        items: Items = [{"embedding": _write(each, request)} for each in self._encoder.encode_text(texts)]
        for item, text in zip(items, fill_template(self._encoder.config.text_template, texts), strict=True):
            if self._encoder.text_encoder.is_cut(text):
                item["warnings"] = [f"Only the first {self._tokens_per_text} tokens of this text were read."]
        return items

    async def _embed_media(self, request: EmbeddingRequest) -> tuple[Items, int]:
        config = self._encoder.config
        sampling = search_sampling(request.sampling_over(self._settings.sampling), config)
        async with open_inputs(request.media_urls(), self._settings, self._encoder) as inputs:
            jobs = [search_job(source, sampling, config) for source in inputs.sources]
            await inputs.run(inputs.check_frames, sampling)
            await inputs.run(inputs.check_tokens, jobs)
            embeddings = await self._worker.embed(jobs)

        items: Items = [{"embedding": _write(each.vector, request)} for each in embeddings]
        for item, source, each in zip(items, inputs.sources, embeddings, strict=True):
            if request.groups:
                groups = zip(each.start_seconds.tolist(), each.end_seconds.tolist(), each.vectors, strict=True)
                item["groups"] = [
                    {"start_seconds": start, "end_seconds": end, "embedding": _write(vector, request)}
                    for start, end, vector in groups
                ]
            if source.warnings:
                item["warnings"] = source.warnings
        return items, sum(int(each.tokens_per_group.sum()) for each in embeddings)


def _write(vector: Tensor, request: EmbeddingRequest) -> str | list[float]:
    if request.encoding_format == "base64":
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return vector.tolist()
