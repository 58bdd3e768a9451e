"""Where a step's tokens or vectors come from: a cache of the frozen tower's output, or the tower itself.

Each class has `load`, which gives what `forward` takes, and `backward`, which carries the gradients of what `forward`
gave to `parameters` and averages them over the ranks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn

from moonvit3d.inference.embedding import Embedding
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import input_vectors
from moonvit3d.preprocess import Packed
from moonvit3d.sampling import Sampling
from moonvit3d.training.decoupled import DecoupledEncoder
from moonvit3d.training.feed import Batch, FeatureCache, decode_ahead
from moonvit3d.training.ranks import Ranks
from moonvit3d.vlm import MediaPlaceholder


class _Cached:
    """Trains one module on top of a frozen model."""

    def __init__(self, model: MoonViT3D, trained: str, cache: FeatureCache, ranks: Ranks) -> None:
        self._model, self._ranks, self.cache, self.load = model, ranks, cache, cache.load
        self.parameters = dict(model.get_submodule(trained).named_parameters(prefix=trained))

    def _leaf(self, output: Tensor) -> Tensor:
        self._output, self._detached = output, output.detach().requires_grad_()
        return self._detached

    def backward(self) -> None:
        if self._detached.grad is not None and len(self._detached):
            self._output.backward(self._detached.grad)
        self._ranks.average_gradients(self.parameters.values())


class CachedTokens(_Cached):
    """Trains the projector.

    Args:
        model: The VLM's encoder model.
        dtype: What the frozen tower runs in.
        folder: The cache, which all ranks share.
        ranks: The process group.
    """

    def __init__(self, model: MoonViT3D, dtype: torch.dtype, folder: Path, ranks: Ranks) -> None:
        with torch.device("meta"):
            bare = MoonViT3D(replace(model.config, projector="none"))
        bare.tower, bare.vector_head = model.tower, model.vector_head
        super().__init__(model, "projector", FeatureCache(bare, dtype, folder, ranks, tokens=True), ranks)

    def forward(self, features: list[Embedding]) -> tuple[list[MediaPlaceholder], Tensor]:
        """The placeholder of each input, and their tokens as a leaf that collects gradients."""
        model = self._model
        merged = torch.cat(
            [torch.empty(0, model.config.merged_size), *(f.tokens for f in features if f.tokens is not None)]
        )
        tokens = model.projector(merged.to(model.device, model.dtype).unflatten(1, (-1, model.config.hidden_size)))
        return [MediaPlaceholder.of(each) for each in features], self._leaf(tokens)


class CachedVectors(_Cached):
    """Trains the vector head's linear map. Its arguments are those of `CachedTokens`."""

    def __init__(self, model: MoonViT3D, dtype: torch.dtype, folder: Path, ranks: Ranks) -> None:
        cache = FeatureCache(head_input_model(model), dtype, folder, ranks, tokens=False)
        super().__init__(model, "vector_head.projection", cache, ranks)

    def forward(self, features: list[Embedding]) -> Tensor:
        """The vector of each input, as a leaf that collects gradients."""
        model = self._model
        if not features:
            return self._leaf(torch.empty(0, model.config.vector_size, device=model.device))
        per_group = model.vector_head.project(torch.cat([each.vectors for each in features]).to(model.device))
        seconds = torch.cat([each.end_seconds - each.start_seconds for each in features])
        return self._leaf(input_vectors(per_group, seconds, torch.tensor([len(each.vectors) for each in features])))


def head_input_model(model: MoonViT3D) -> MoonViT3D:
    """A model with the same tower and pool, whose vectors are what the head's linear map reads."""
    config = replace(model.config, trained_on_groups=None, trained_with_reuse=None, text_template=None)
    with torch.device("meta"):
        bare = MoonViT3D(replace(config, projector="none", vector_head_size=2 * config.hidden_size))
    bare.tower, bare.vector_head.attention = model.tower, model.vector_head.attention
    bare.vector_head.projection = nn.Identity()
    return bare


class _Trained:
    """Trains the tower and one of its heads, through a `DecoupledEncoder`.

    Args:
        model: The network.
        sampling: Gives the method.
        workers: The DataLoader's processes.
    """

    _unused: str

    def __init__(self, model: MoonViT3D, sampling: Sampling, workers: int) -> None:
        self._decoupled, self._sampling, self._workers = DecoupledEncoder(model), sampling, workers
        self.parameters = {name: p for name, p in model.named_parameters() if not name.startswith(self._unused)}

    def load(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Packed]]:
        return decode_ahead(batches, self._decoupled.model, self._workers)

    def backward(self) -> None:
        self._decoupled.backward()


class TrainedTokens(_Trained):
    """Trains the tower and the projector."""

    _unused = "vector_head."

    def forward(self, packed: Packed) -> tuple[list[MediaPlaceholder], Tensor]:
        """As `CachedTokens.forward`."""
        counts = packed.groups_per_input.tolist()
        placeholders = [
            MediaPlaceholder.of(packed, slice(end - count, end))
            for count, end in zip(counts, accumulate(counts), strict=True)
        ]
        return placeholders, self._decoupled.forward(packed, self._sampling)


class TrainedVectors(_Trained):
    """Trains the tower and the whole vector head."""

    _unused = "projector."

    def forward(self, packed: Packed) -> Tensor:
        """The vector of each input."""
        return self._decoupled.embed(packed, self._sampling).per_input
