"""Tells one training run from another, by content rather than by path, so that a run's files may move."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from moonvit3d.training.data import Sample
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.state import RunIdentity
from moonvit3d.vlm import VideoLM

_FIXED_OPTIONS = ("lm", "train", "batch_size", "learning_rate", "tower_learning_rate", "merge", "seed")
_VALUES_PER_TENSOR = 251
_BLOCKS_PER_FILE, _BLOCK_BYTES = 16, 2**18  # files up to 4 MiB are read whole


def identify_run(
    options: Options, samples: Sequence[Sample], vlm: VideoLM, fingerprint: str, ranks: Ranks
) -> RunIdentity:
    """Describe a run. Every rank must call this, since they share the reading of the media.

    Args:
        options: The run's options.
        samples: The whole data set.
        vlm: The VLM that is trained.
        fingerprint: Of the model that training starts from.
        ranks: The process group.

    Returns:
        The same identity on every rank.

    Raises:
        OSError: A media file cannot be read.
    """
    lines = [[sample.question, sample.answer, [path.name for path in sample.media]] for sample in samples]
    settings = {name: getattr(options, name) for name in _FIXED_OPTIONS}
    settings |= {"data": _json_digest(lines), "model": fingerprint, "sampling": options.sampling.to_dict()}
    contents = {"media": _media_digest(samples, ranks), "language_model_weights": _weights_digest(vlm.language_model)}
    return RunIdentity(settings, contents, vlm.encoder.config.video_limits)


def _json_digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    """Of its size and of blocks spread evenly over it, so that long videos do not slow every start."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_PER_FILE)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _media_digest(samples: Sequence[Sample], ranks: Ranks) -> str:
    paths = [path for sample in samples for path in sample.media]
    distinct = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(4) as pool:
        by_rank = ranks.all_gather(list(pool.map(_file_digest, distinct[ranks.rank :: ranks.world_size])))

    digests = {path: by_rank[i % ranks.world_size][i // ranks.world_size] for i, path in enumerate(distinct)}
    return _json_digest([digests[path] for path in paths])


def _weights_digest(model: nn.Module) -> str:
    """Of a sample of every tensor, in bfloat16, so that it is quick and the same on a CPU and a GPU.

    Names and order do not count, since they change between versions of transformers.
    """
    samples = (p.detach().flatten()[:: p.numel() // _VALUES_PER_TENSOR + 1] for p in model.parameters())
    return _json_digest(sorted(_json_digest(values.to(torch.bfloat16).tolist()) for values in samples))
