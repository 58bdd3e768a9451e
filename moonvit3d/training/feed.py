"""What a step reads: its media decoded by a DataLoader, or the frozen tower's output from a cache."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess.packing import Packed, pack_each
from moonvit3d.sampling import Sampling
from moonvit3d.training.ranks import Ranks


class Input(NamedTuple):
    path: Path
    sampling: Sampling


class Batch(NamedTuple):
    """One step's samples, by index, and their media."""

    samples: list[int]  # of all ranks
    inputs: list[Input]
    own_samples: list[int]  # of this rank
    own_inputs: list[Input]


def make_batch(samples: list[int], inputs: list[list[Input]], ranks: Ranks) -> Batch:
    """Deal out a global batch.

    Args:
        samples: The samples' indices.
        inputs: The media of each.
        ranks: The process group.

    Returns:
        The batch, with this rank's share.
    """
    own = slice(ranks.rank, None, ranks.world_size)
    everything, own_inputs = ([each for media in lists for each in media] for lists in (inputs, inputs[own]))
    return Batch(samples, everything, samples[own], own_inputs)


@dataclass(frozen=True)
class _Decoding(Dataset[Packed | Exception]):
    config: MoonViT3DConfig

    def __getitem__(self, inputs: list[Input]) -> Packed | Exception:
        try:
            return pack_each(inputs, self.config)
        except (ValueError, OSError) as error:  # the DataLoader would put a traceback into its message
            return error


def decode_ahead(batches: Iterable[Batch], model: MoonViT3D, workers: int) -> Iterator[tuple[Batch, Packed]]:
    """Decode batches in other processes while the model works.

    Args:
        batches: They are read ahead.
        model: Gives the config and the device.
        workers: The DataLoader's processes. With 0, this process decodes.

    Yields:
        Each batch, with this rank's media packed.

    Raises:
        MediaError: An input cannot be read.
    """
    batches, ahead = tee(batches)
    loader = DataLoader(
        _Decoding(model.config),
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
    """Runs a frozen model once per input, and keeps its output as an `Embedding`.

    An input is streamed, so it may be of any length, and encoded alone, so that a resumed run gets the same bits.

    Args:
        frozen: The model.
        dtype: What it runs in.
        folder: The cache, which all ranks share.
        ranks: The process group.
        tokens: Whether to keep the tokens as well as the vectors.
    """

    def __init__(self, frozen: MoonViT3D, dtype: torch.dtype, folder: Path, ranks: Ranks, *, tokens: bool) -> None:
        frozen = frozen if dtype == frozen.dtype else copy.deepcopy(frozen).to(dtype)
        self._encoder, self._fingerprint = Encoder(frozen), frozen.identity.fingerprint
        self._folder, self._ranks, self._tokens = folder, ranks, tokens

    def load(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[Embedding]]]:
        """Read batches, and encode what is not there yet. Every rank must read the same ones.

        Args:
            batches: The steps to come.

        Yields:
            Each batch, with the features of this rank's media.

        Raises:
            MediaError: An input cannot be read.
        """
        for batch in batches:
            share = list(dict.fromkeys(batch.inputs))[self._ranks.rank :: self._ranks.world_size]
            known = {each: self.features(each) for each in share}  # one rank computes what several need
            self._ranks.barrier()
            yield batch, [known.get(each) or self.features(each) for each in batch.own_inputs]

    def features(self, source: Input) -> Embedding:
        """One input's features. It raises what `load` raises."""
        status = source.path.stat()
        limits = [limit for limit in self._encoder.config.video_limits.items() if limit[1] is not None]
        key: Sequence[object] = [
            *(str(source.path), status.st_size, status.st_mtime_ns),
            *(self._fingerprint, source.sampling.to_dict(), *limits),
        ]
        cached = self._folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.safetensors"
        with suppress(ValueError):  # absent or damaged
            return Embedding.load(cached)

        features = self._encoder.encode(source.path, source.sampling, tokens=self._tokens)
        features.save(cached)
        return features
