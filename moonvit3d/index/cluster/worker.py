"""What runs on a Dask worker."""

import fcntl
import os
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from pathlib import Path

import torch
from distributed import get_worker

from moonvit3d.config import ModelIdentity
from moonvit3d.index.work import Outcome, Piece, encode_pieces
from moonvit3d.inference.encoder import Encoder
from moonvit3d.sampling import Sampling

_loading = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    """How a worker loads the model. It picks its own device, so a laptop can drive GPUs."""

    model: ModelIdentity
    dtype: str
    backend: str
    decoder: str
    decoding_threads: int | None


@cache
def _rank_on_host() -> int:
    """The lowest number that no living worker on this host has. Its lock is held until the process ends."""
    for rank in count():
        path = Path(tempfile.gettempdir()) / f"moonvit3d-worker-{os.getuid()}-{rank}.lock"
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(descriptor)
    return rank


def choose_device() -> str:
    gpus = torch.cuda.device_count()
    return f"cuda:{_rank_on_host() % gpus}" if gpus else "cpu"


@lru_cache(maxsize=1)
def load(recipe: Recipe) -> Encoder:
    model = recipe.model
    assert model.source is not None
    encoder = Encoder.from_pretrained(
        model.source,
        revision=model.revision,
        quantize=model.quantize,
        device="cpu" if model.quantize or recipe.backend == "cpu" else choose_device(),
        dtype=recipe.dtype,
        backend=recipe.backend,
        decoder=recipe.decoder,
        workers=recipe.decoding_threads,
    )
    if encoder.model.identity.fingerprint != model.fingerprint:
        raise ValueError(
            f"A worker finds {encoder.model.identity} where this machine has {model}. Copy the model there."
        )
    return encoder


def run_task(recipe: Recipe, pieces: list[Piece], sampling: Sampling) -> tuple[list[Outcome], str, float]:
    """The outcomes, the thread that made them, and its seconds."""
    with _loading:
        encoder = load(recipe)
    if encoder.model.device.type == "cuda":
        torch.cuda.set_device(encoder.model.device)  # Triton launches on the thread's current device

    start = time.perf_counter()
    outcomes = list(encode_pieces(encoder, pieces, sampling))
    return outcomes, f"{get_worker().address}/{threading.get_ident()}", time.perf_counter() - start
