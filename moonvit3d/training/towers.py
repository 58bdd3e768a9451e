"""Where a step's visual tokens come from: a cache of the frozen tower's output, or the tower itself."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import pack
from moonvit3d.sampling import Sampling
from moonvit3d.training.decoupled import DecoupledEncoder
from moonvit3d.training.ranks import Ranks
from moonvit3d.vlm import MediaPlaceholder


class CachedTower:
    """Trains the projector. The frozen tower runs once per input, and its output is cached as an `Embedding`.

    Args:
        model: The VLM's encoder model.
        sampling: Applies to all media.
        folder: The cache, which all ranks share.
        ranks: The process group.
    """

    def __init__(self, model: MoonViT3D, sampling: Sampling, folder: Path, ranks: Ranks) -> None:
        self._model, self._sampling, self._folder, self._ranks = model, sampling, folder, ranks
        with torch.device("meta"):
            bare = MoonViT3D(replace(model.config, projector="none"))
        bare.tower, bare.vector_head = model.tower, model.vector_head
        self._tower, self._fingerprint = Encoder(bare), bare.identity.fingerprint
        self.parameters = dict(model.projector.named_parameters(prefix="projector"))

    def forward(self, own: Sequence[Path], global_batch: Sequence[Path]) -> tuple[list[MediaPlaceholder], Tensor]:
        """Project the cached features of a step's media.

        Args:
            own: This rank's media.
            global_batch: The media of all ranks.

        Returns:
            The placeholder of each of `own`, and their tokens as a leaf that collects gradients.

        Raises:
            MediaError: An input cannot be read.
        """
        for path in list(dict.fromkeys(global_batch))[self._ranks.rank :: self._ranks.world_size]:
            self._features(path)  # one rank computes what several need
        self._ranks.barrier()
        model, features = self._model, [self._features(path) for path in own]
        merged = torch.cat(
            [torch.empty(0, model.config.merged_size), *(f.tokens for f in features if f.tokens is not None)]
        )
        self._projected = model.projector(
            merged.to(model.device, model.dtype).unflatten(1, (-1, model.config.hidden_size))
        )
        self._tokens = self._projected.detach().requires_grad_()
        return [MediaPlaceholder.of(each) for each in features], self._tokens

    def backward(self) -> None:
        """Carry the tokens' gradients to the projector, and average them over the ranks."""
        if self._tokens.grad is not None and len(self._tokens):
            self._projected.backward(self._tokens.grad)
        self._ranks.average_gradients(self.parameters.values())

    def _features(self, path: Path) -> Embedding:
        status = path.stat()
        limits = [limit for limit in self._model.config.video_limits.items() if limit[1] is not None]
        key = [str(path), status.st_size, status.st_mtime_ns, self._fingerprint, self._sampling.to_dict(), *limits]
        cached = self._folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.safetensors"
        with suppress(ValueError):  # absent or damaged
            return Embedding.load(cached)

        features = self._tower.encode(path, self._sampling)
        features.save(cached)
        return features


class TrainedTower:
    """Trains the tower and the projector, through a `DecoupledEncoder`.

    Args:
        model: The VLM's encoder model.
        sampling: Applies to all media.
    """

    def __init__(self, model: MoonViT3D, sampling: Sampling) -> None:
        self._decoupled, self._config, self._sampling = DecoupledEncoder(model), model.config, sampling
        self.parameters = {name: p for name, p in model.named_parameters() if not name.startswith("vector_head.")}

    def forward(self, own: Sequence[Path], global_batch: Sequence[Path]) -> tuple[list[MediaPlaceholder], Tensor]:
        """Encode a step's media. Its arguments, result and errors are those of `CachedTower.forward`."""
        packed = pack(list(own), self._config, self._sampling)
        counts = packed.groups_per_input.tolist()
        placeholders = [
            MediaPlaceholder.of(packed, slice(end - count, end))
            for count, end in zip(counts, accumulate(counts), strict=True)
        ]
        return placeholders, self._decoupled.forward(packed)

    def backward(self) -> None:
        """Carry the tokens' gradients to the model, and average them over the ranks."""
        self._decoupled.backward()
