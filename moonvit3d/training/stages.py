"""Where a step's tokens or vectors come from: a cache of the frozen tower's output, or the tower itself."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, tee
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.jobs import Job
from moonvit3d.inference.pipeline import embed_all
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import input_vectors
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.preprocess.packing import Packed, PackInput, pack_each
from moonvit3d.training.data import media_files
from moonvit3d.training.decoupled import DecoupledEncoder
from moonvit3d.training.ranks import Ranks

OutputKind = Literal["tokens", "vectors"]  # for a language model, or one for each input


class Minibatch(NamedTuple):
    """One step's samples, by index, and their media."""

    samples: list[int]  # of all ranks
    inputs: list[PackInput]
    own_samples: list[int]  # of this rank
    own_inputs: list[PackInput]


def make_batch(samples: list[int], inputs: list[list[PackInput]], ranks: Ranks) -> Minibatch:
    """Deal out a global batch."""
    own = slice(ranks.rank, None, ranks.world_size)
    everything, own_inputs = ([each for media in lists for each in media] for lists in (inputs, inputs[own]))
    return Minibatch(samples, everything, samples[own], own_inputs)


@dataclass(frozen=True)
class _PackedBatches(Dataset[Packed | Exception]):
    config: MoonViT3DConfig

    def __getitem__(self, inputs: list[PackInput]) -> Packed | Exception:
        try:
            return pack_each(inputs, self.config)
        except (ValueError, OSError) as error:  # the DataLoader would put a traceback into its message
            return error


def _decode_ahead(batches: Iterable[Minibatch], model: MoonViT3D, workers: int) -> Iterator[tuple[Minibatch, Packed]]:
    """Decode batches in other processes while the model works."""
    batches, ahead = tee(batches)
    loader = DataLoader(
        _PackedBatches(model.config),
        batch_size=None,
        sampler=(batch.own_inputs for batch in ahead),
        num_workers=workers,
        prefetch_factor=1 if workers else None,  # a batch of videos is large
        pin_memory=model.device.type == "cuda",
        generator=torch.Generator(),  # leaves the global one alone
    )
    for batch, packed in zip(batches, loader, strict=True):
        if isinstance(packed, Exception):
            raise packed
        yield batch, packed


class FeatureCache:
    """Runs a frozen model once per input, and keeps its output as an `Embedding` in a folder that all ranks share.

    An input is encoded alone, so that a resumed run gets the same bits.
    """

    def __init__(self, frozen: MoonViT3D, dtype: torch.dtype, folder: Path, ranks: Ranks, *, tokens: bool) -> None:
        frozen = frozen if dtype == frozen.dtype else copy.deepcopy(frozen).to(dtype)
        self._model, self._fingerprint = frozen, frozen.identity.fingerprint
        self._folder, self._ranks, self._tokens = folder, ranks, tokens

    def load(self, batches: Iterable[Minibatch]) -> Iterator[tuple[Minibatch, list[Embedding]]]:
        """Read batches, and encode what is not there yet. Every rank must read the same ones."""
        for batch in batches:
            share = list(dict.fromkeys(batch.inputs))[self._ranks.rank :: self._ranks.world_size]
            known = {each: self.features(each) for each in share}  # one rank computes what several need
            self._ranks.barrier()
            yield batch, [known.get(each) or self.features(each) for each in batch.own_inputs]

    def features(self, source: PackInput) -> Embedding:
        """One input's features. It raises what `load` raises."""
        media: Any = source.media
        files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in media_files(media)]
        how = [source.sampling.to_dict(), source.samples, getattr(media, "fps", None), self._model.config.video_limits]
        key = [files, self._fingerprint, *how]
        cached = self._folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.safetensors"
        with suppress(ValueError):  # absent or damaged
            return Embedding.load(cached)

        (features,) = embed_all(self._model, [Job(*source, keep_tokens=self._tokens)])
        features.save(cached)
        return features


class StageOutput(NamedTuple):
    placeholders: list[MediaPlaceholder]  # of each input
    values: Tensor  # the tokens or vectors, as a leaf that collects gradients


Forward = Callable[[], StageOutput]


class CachedStage:
    """Trains the projector, or the vector head's linear map, on top of the frozen tower.

    `load` gives each batch with its forward pass. `backward` carries the gradients of that pass's values to
    `parameters`, and averages them over the ranks.
    """

    def __init__(self, model: MoonViT3D, outputs: OutputKind, dtype: torch.dtype, folder: Path, ranks: Ranks) -> None:
        self._model, self._ranks, self._has_tokens = model, ranks, outputs == "tokens"
        self._cache = FeatureCache(frozen_part(model, outputs), dtype, folder, ranks, tokens=self._has_tokens)
        trained = "projector" if self._has_tokens else "vector_head.projection"
        self.parameters = dict(model.get_submodule(trained).named_parameters(prefix=trained))

    def load(self, batches: Iterable[Minibatch]) -> Iterator[tuple[Minibatch, Forward]]:
        return ((batch, partial(self._forward, features)) for batch, features in self._cache.load(batches))

    def backward(self) -> None:
        if self._leaf.grad is not None and len(self._leaf):
            self._output.backward(self._leaf.grad)
        self._ranks.average_gradients(self.parameters.values())

    def _forward(self, features: list[Embedding]) -> StageOutput:
        self._output = (self._tokens if self._has_tokens else self._vectors)(features)
        self._leaf = self._output.detach().requires_grad_()
        return StageOutput([MediaPlaceholder.of(each) for each in features], self._leaf)

    def _tokens(self, features: list[Embedding]) -> Tensor:
        model, tokens = self._model, [each.tokens for each in features if each.tokens is not None]
        merged = torch.cat([torch.empty(0, model.config.merged_size), *tokens]).to(model.device, model.dtype)
        projected: Tensor = model.projector(merged.unflatten(1, (-1, model.config.hidden_size)))
        return projected

    def _vectors(self, features: list[Embedding]) -> Tensor:
        model = self._model
        if not features:
            return torch.empty(0, model.config.vector_size, device=model.device)
        per_group = model.vector_head.project(torch.cat([each.vectors for each in features]).to(model.device))
        seconds = torch.cat([each.end_seconds - each.start_seconds for each in features])
        return input_vectors(per_group, seconds, torch.tensor([len(each.vectors) for each in features]))


def frozen_part(model: MoonViT3D, outputs: OutputKind) -> MoonViT3D:
    """A model with the same tower and pool, whose tokens or vectors are what the trained layers read."""
    config = replace(model.config, projector="none")
    if outputs == "vectors":
        config = replace(config, text_template=None, vector_head_size=2 * config.hidden_size)
    with torch.device("meta"):
        frozen = MoonViT3D(config)
    frozen.tower, frozen.vector_head.attention = model.tower, model.vector_head.attention
    frozen.vector_head.projection = nn.Identity() if outputs == "vectors" else model.vector_head.projection
    return frozen


class LiveStage:
    """Trains the tower too, through a `DecoupledEncoder`. It is used as `CachedStage` is."""

    def __init__(self, model: MoonViT3D, outputs: OutputKind, workers: int) -> None:
        self._decoupled, self._workers = DecoupledEncoder(model), workers
        self._has_tokens = outputs == "tokens"
        unused = "vector_head." if self._has_tokens else "projector."
        self.parameters = {name: each for name, each in model.named_parameters() if not name.startswith(unused)}

    def load(self, batches: Iterable[Minibatch]) -> Iterator[tuple[Minibatch, Forward]]:
        decoded = _decode_ahead(batches, self._decoupled.model, self._workers)
        return ((batch, partial(self._forward, packed)) for batch, packed in decoded)

    def backward(self) -> None:
        self._decoupled.backward()

    def _forward(self, packed: Packed) -> StageOutput:
        edges = accumulate(packed.groups_per_input.tolist(), initial=0)
        placeholders = [MediaPlaceholder.of(packed, slice(first, stop)) for first, stop in pairwise(edges)]
        if self._has_tokens:
            return StageOutput(placeholders, self._decoupled.forward(packed))
        return StageOutput(placeholders, self._decoupled.embed(packed).per_input)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision, unless `dtype` is float32. What is trained stays in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
