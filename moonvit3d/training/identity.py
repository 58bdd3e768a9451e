"""Tells one training run from another, by content rather than by path, so that a run's files may move."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling, resolve_sampling
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.state import LATER_SETTINGS, RunIdentity

_FIXED_OPTIONS = ("lm", "batch_size", "tower_learning_rate", "merge", "seed")
_VALUES_PER_TENSOR = 251
_BLOCKS_PER_FILE, _BLOCK_BYTES = 16, 2**18  # files up to 4 MiB are read whole


def identify_run(
    options: Options,
    lines: object,
    media: Sequence[Sequence[Path]],
    frozen: dict[str, str],
    fingerprint: str,
    config: MoonViT3DConfig,
    sampling: Sampling,
    ranks: Ranks,
) -> RunIdentity:
    """Describe a run. Every rank must call this, since they share the reading of the media.

    Args:
        options: The run's options.
        lines: The texts and the media's base names of all training samples, as plain values.
        media: The files of each sample.
        frozen: Digests of the frozen language model or text encoder, by name.
        fingerprint: Of the model that training starts from.
        config: Of the model that is trained.
        sampling: From `settle_sampling`.
        ranks: The process group.

    Returns:
        The same identity on every rank.

    Raises:
        OSError: A media file cannot be read.
    """
    settings = {name: getattr(options, name) for name in (*_FIXED_OPTIONS, *LATER_SETTINGS)}
    settings |= {"train": options.trained_part, "learning_rate": options.head_learning_rate}
    settings |= {"data": _json_digest(lines), "model": fingerprint, "sampling": options.sampling.to_dict()}
    contents = {"media": _media_digest(media, ranks), **frozen}
    return RunIdentity(settings, contents, config.video_limits, sampling.method._asdict())


def settle_sampling(options: Options, model: MoonViT3D, resumed: RunIdentity | None) -> Sampling:
    """The run's sampling, with its method spelled out. A resumed run goes on as it began, video limits included."""
    given, config = options.sampling, model.config
    if resumed:
        model.config = replace(config, **resumed.video_limits)  # type: ignore[arg-type]
    if resumed and resumed.method:
        given = replace(given, **resumed.method)
    elif options.train == "tower" or (resumed and options.objective == "answers"):
        # The time table needs joint attention. Before version 3, a projector was trained with it too.
        given = replace(given, frames_apart=given.method.frames_apart, reuse_patches=given.method.reuse_patches)
    elif resumed and config.trained_on_groups is None and config.vector_pooling == "attention":
        # Before version 3, a head was trained with patch reuse wherever a 2D tower attended per frame.
        reuses = not model.attends_jointly and given.frames_apart is not False and given.reuse_patches is not False
        given = replace(given, reuse_patches=reuses or given.reuse_patches)
    sampling = resolve_sampling(given, model)
    return replace(sampling, **sampling.method._asdict())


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


def _media_digest(media: Sequence[Sequence[Path]], ranks: Ranks) -> str:
    paths = [path for paths in media for path in paths]
    distinct = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(4) as pool:
        by_rank = ranks.all_gather(list(pool.map(_file_digest, distinct[ranks.rank :: ranks.world_size])))

    digests = {path: by_rank[i % ranks.world_size][i // ranks.world_size] for i, path in enumerate(distinct)}
    return _json_digest([digests[path] for path in paths])


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """Of a sample of every tensor, in bfloat16, so that it is quick and the same on a CPU and a GPU.

    Names and order do not count, since they change between versions of transformers.
    """
    samples = (p.detach().flatten()[:: p.numel() // _VALUES_PER_TENSOR + 1] for p in tensors)
    return _json_digest(sorted(_json_digest(values.to(torch.bfloat16).tolist()) for values in samples))
