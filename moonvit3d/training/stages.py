"""Where a step's tokens or vectors come from: a cache of the frozen tower's output, or the tower itself.

Both stages work alike. `encode` yields this rank's share of each batch. After the loss's backward pass, `backward`
carries the gradients on to `parameters`, and averages them over the ranks. Every rank must make the same calls.
"""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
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
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks

OutputKind = Literal["tokens", "vectors"]  # tokens for a language model, or one vector for each input
Batch = list[list[PackInput]]  # the inputs of each sample, of all ranks


class Encoded(NamedTuple):
    placeholders: list[MediaPlaceholder]  # one for each input
    values: Tensor  # the tokens or vectors, which collect gradients


class CachedStage:
    """Trains the projector, or the vector head's linear map. The frozen tower runs once for each input."""

    def __init__(self, model: MoonViT3D, outputs: OutputKind, dtype: torch.dtype, options: Options) -> None:
        self._model, self._has_tokens, self._dtype = model, outputs == "tokens", dtype
        self._folder, self._ranks = options.output / "cache", Ranks()
        self._frozen = _frozen_part(model, outputs, dtype)
        self._fingerprint = self._frozen.identity.fingerprint
        trained = "projector" if self._has_tokens else "vector_head.projection"
        self.parameters = dict(model.get_submodule(trained).named_parameters(prefix=trained))

    def encode(self, batches: Iterable[Batch]) -> Iterator[Encoded]:
        for batch in batches:
            distinct = list(dict.fromkeys(chain(*batch)))  # one rank computes an input that several need
            known = {each: self._features(each) for each in self._ranks.share(distinct)}
            self._ranks.barrier()
            features = [known.get(each) or self._features(each) for each in chain(*self._ranks.share(batch))]
            self._output = self._tokens(features) if self._has_tokens else self._vectors(features)
            self._leaf = self._output.detach().requires_grad_()
            yield Encoded([MediaPlaceholder.of(each) for each in features], self._leaf)

    def backward(self) -> None:
        if self._leaf.grad is not None and len(self._leaf):
            self._output.backward(self._leaf.grad)
        self._ranks.average_gradients(self.parameters.values())

    def _features(self, source: PackInput) -> Embedding:
        """Each input is encoded alone, so that a resumed run gets the same bits."""
        media: Any = source.media
        files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in media_files(media)]
        how = [source.sampling.to_dict(), source.samples, getattr(media, "fps", None), self._model.config.video_limits]
        key = json.dumps([files, self._fingerprint, *how])
        cached = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
        with suppress(ValueError):  # absent or damaged
            return Embedding.load(cached)

        (features,) = embed_all(self._frozen, [Job(*source, keep_tokens=self._has_tokens)])
        features.save(cached)
        return features

    def _tokens(self, features: list[Embedding]) -> Tensor:
        model, tokens = self._model, [each.tokens for each in features if each.tokens is not None]
        merged = torch.cat([torch.empty(0, model.config.merged_size), *tokens]).to(model.device, model.dtype)
        with autocast(model.device, self._dtype):
            projected: Tensor = model.projector(merged.unflatten(1, (-1, model.config.hidden_size)))
        return projected

    def _vectors(self, features: list[Embedding]) -> Tensor:
        model = self._model
        if not features:
            return torch.empty(0, model.config.vector_size, device=model.device)
        per_group = model.vector_head.project(torch.cat([each.vectors for each in features]).to(model.device))
        seconds = torch.cat([each.end_seconds - each.start_seconds for each in features])
        return input_vectors(per_group, seconds, torch.tensor([len(each.vectors) for each in features]))


def _frozen_part(model: MoonViT3D, outputs: OutputKind, dtype: torch.dtype) -> MoonViT3D:
    """A model with the same tower and pool, whose tokens or vectors are the input of the trained layers."""
    config = replace(model.config, projector="none")
    if outputs == "vectors":
        config = replace(config, text_template=None, vector_head_size=2 * config.hidden_size)
    with torch.device("meta"):
        frozen = MoonViT3D(config)
    frozen.tower, frozen.vector_head.attention = model.tower, model.vector_head.attention
    frozen.vector_head.projection = nn.Identity() if outputs == "vectors" else model.vector_head.projection
    return frozen if dtype == frozen.dtype else copy.deepcopy(frozen).to(dtype)


@dataclass(frozen=True)
class _PackedBatches(Dataset[Packed | Exception]):
    config: MoonViT3DConfig

    def __getitem__(self, batch: Batch) -> Packed | Exception:
        try:
            return pack_each(list(chain(*batch)), self.config)
        except (ValueError, OSError) as error:  # the DataLoader would put a traceback into its message
            return error


class LiveStage:
    """Trains the tower too, through a `DecoupledEncoder`. Other processes decode the next batches meanwhile."""

    def __init__(self, model: MoonViT3D, outputs: OutputKind, dtype: torch.dtype, options: Options) -> None:
        self._decoupled, self._workers = DecoupledEncoder(model), options.workers
        self._has_tokens, self._dtype = outputs == "tokens", dtype
        unused = "vector_head." if self._has_tokens else "projector."
        self.parameters = {name: each for name, each in model.named_parameters() if not name.startswith(unused)}

    def encode(self, batches: Iterable[Batch]) -> Iterator[Encoded]:
        decoupled, model = self._decoupled, self._decoupled.model
        for packed in DataLoader(
            _PackedBatches(model.config),
            batch_size=None,
            sampler=map(Ranks().share, batches),
            num_workers=self._workers,
            prefetch_factor=1 if self._workers else None,  # a batch of videos is large
            pin_memory=model.device.type == "cuda",
            generator=torch.Generator(),  # leaves the global one alone
        ):
            if isinstance(packed, Exception):
                raise packed
            with autocast(model.device, self._dtype):
                values = decoupled.forward(packed) if self._has_tokens else decoupled.embed(packed).per_input
            edges = accumulate(packed.groups_per_input.tolist(), initial=0)
            yield Encoded([MediaPlaceholder.of(packed, slice(*groups)) for groups in pairwise(edges)], values)

    def backward(self) -> None:
        self._decoupled.backward()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision, unless `dtype` is float32. What is trained stays in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
