"""POST /v1/embeddings."""

import base64
from typing import Any

import anyio
from anyio import to_thread
from torch import Tensor

from moonvit3d._utils.text import fill_template
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.jobs import Job, search_job
from moonvit3d.media import Source
from moonvit3d.sampling import Sampling, search_sampling
from moonvit3d.serve.inputs import check_frames, check_tokens, open_inputs
from moonvit3d.serve.schemas import EmbeddingRequest
from moonvit3d.serve.settings import ServerSettings
from moonvit3d.serve.worker import Worker

_TEXTS_PER_TURN = 16  # between turns, other requests get theirs, and a client may have left


class Embeddings:
    def __init__(self, encoder: Encoder, worker: Worker, settings: ServerSettings) -> None:
        self._encoder, self._worker, self._settings = encoder, worker, settings
        self._text_turn = anyio.CapacityLimiter(1)
        self._tokens_per_text = 0  # the text encoder pads or cuts every text to one length
        if files := encoder.model.text_encoder_files:
            encoder.encode_text("a")  # loads it now, where a damaged file stops the server from starting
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

    async def _embed_texts(self, request: EmbeddingRequest, texts: list[str]) -> tuple[list[dict[str, Any]], int]:
        if not self._tokens_per_text:
            raise ValueError("This model has no text encoder, so it embeds only images and videos. SigLIP has one.")
        items = []
        for start in range(0, len(texts), _TEXTS_PER_TURN):
            chunk = texts[start : start + _TEXTS_PER_TURN]
            vectors, cuts = await to_thread.run_sync(self._encode_texts, chunk, limiter=self._text_turn)
            for vector, is_cut in zip(vectors, cuts, strict=True):
                cut = {"warnings": [f"Only the first {self._tokens_per_text} tokens of this text were read."]}
                items.append({"embedding": _write(vector, request)} | (cut if is_cut else {}))
        return items, len(texts) * self._tokens_per_text

    def _encode_texts(self, texts: list[str]) -> tuple[Tensor, list[bool]]:
        encoder = self._encoder
        filled = fill_template(encoder.config.text_template, texts)
        return encoder.encode_text(texts), [encoder.text_encoder.is_cut(text) for text in filled]

    async def _embed_media(self, request: EmbeddingRequest) -> tuple[list[dict[str, Any]], int]:
        encoder, settings = self._encoder, self._settings
        sampling = search_sampling(request.sampling_over(settings.sampling), encoder.config)
        async with open_inputs(request.media_urls(), settings, encoder.decoder) as inputs:
            await inputs.run(self._check, inputs.sources, sampling)
            embeddings = await self._worker.embed(
                [search_job(each, sampling, encoder.config) for each in inputs.sources]
            )

        items = [
            {"embedding": _write(embedding.vector, request)}
            | ({"groups": _groups(embedding, request)} if request.groups else {})
            | ({"warnings": source.warnings} if source.warnings else {})
            for source, embedding in zip(inputs.sources, embeddings, strict=True)
        ]
        return items, sum(int(embedding.tokens_per_group.sum()) for embedding in embeddings)

    def _check(self, sources: list[Source], sampling: Sampling) -> None:
        check_frames(sources, sampling, self._encoder.config, self._settings)
        check_tokens([Job(source, sampling) for source in sources], self._encoder.config, self._settings)


def _groups(embedding: Embedding, request: EmbeddingRequest) -> list[dict[str, Any]]:
    groups = zip(embedding.start_seconds.tolist(), embedding.end_seconds.tolist(), embedding.vectors, strict=True)
    return [
        {"start_seconds": start, "end_seconds": end, "embedding": _write(vector, request)}
        for start, end, vector in groups
    ]


def _write(vector: Tensor, request: EmbeddingRequest) -> str | list[float]:
    if request.encoding_format == "base64":
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return vector.tolist()
