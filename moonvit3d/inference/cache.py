"""Recent embeddings by their input's content, so that a conversation encodes each video once."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from os import PathLike, fsdecode

from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.media import Media, Source, open_media
from moonvit3d.media.files import open_path
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import plan_input
from moonvit3d.sampling import Sampling

DEFAULT_BYTES = 2**30
_ENTRY_BYTES = 4096  # of Python objects, so that tiny entries are bounded too
_LOCK = threading.Lock()  # not one per cache, or a VideoLM could not be copied


def cache_key(digest: bytes, source: Source, model: MoonViT3D, sampling: Sampling) -> Hashable:
    """A follow-up leaves a smaller token budget. Budgets that choose the same frames and size share a key."""
    return digest, model.dtype, plan_input(source, model.config, sampling), replace(sampling, max_tokens=None)


class EmbeddingCache:
    """Drops the least recently used embeddings once they take more than `max_bytes`. It is thread-safe."""

    def __init__(self, max_bytes: int = DEFAULT_BYTES) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self._entries: OrderedDict[Hashable, Embedding] = OrderedDict()

    def get(self, key: Hashable) -> Embedding | None:
        with _LOCK:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, embedding: Embedding) -> None:
        with _LOCK:
            if key not in self._entries and _size(embedding) <= self.max_bytes:
                self._entries[key] = embedding
                self.bytes += _size(embedding)
            while self.bytes > self.max_bytes:
                self.bytes -= _size(self._entries.popitem(last=False)[1])

    def encode(self, encoder: Encoder, media: Media, sampling: Sampling, progress: bool) -> Embedding:
        """`encoder.encode`, through the cache if the input is a path or bytes."""
        if isinstance(media, str | PathLike):
            with open_path(fsdecode(media)) as file:
                digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        elif isinstance(media, bytes):
            digest = hashlib.sha256(media).digest()
        else:
            return encoder.encode([media], sampling, progress=progress)[0]

        with open_media(media, encoder.decoder) as source:
            key = encoder.model.identity, cache_key(digest, source, encoder.model, sampling)  # training changes it
            embedding = self.get(key) or encoder.encode(source, sampling, progress=progress)
        self.put(key, embedding)
        return embedding


def _size(embedding: Embedding) -> int:
    return _ENTRY_BYTES + embedding.vectors.nbytes + (0 if embedding.tokens is None else embedding.tokens.nbytes)
