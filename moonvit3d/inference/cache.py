"""Recent embeddings by their input's content, so that a conversation encodes each video once."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from moonvit3d.inference.embedding import Embedding

DEFAULT_BYTES = 2**30
_ENTRY_BYTES = 4096  # of Python objects, so that tiny entries are bounded too
_LOCK = threading.Lock()  # not one per cache, or a VideoLM could not be copied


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


def _size(embedding: Embedding) -> int:
    return _ENTRY_BYTES + embedding.vectors.nbytes + (0 if embedding.tokens is None else embedding.tokens.nbytes)
