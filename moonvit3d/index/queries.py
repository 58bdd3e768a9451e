"""Turns what is searched for into a unit vector."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from moonvit3d._utils.files import expand_home
from moonvit3d.index.discovery import absolute
from moonvit3d.index.hits import Hit
from moonvit3d.index.models import LazyEncoder
from moonvit3d.index.scan import stored_vector
from moonvit3d.index.storage.entries import Floats
from moonvit3d.index.storage.header import Header
from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Media, open_media

Example: TypeAlias = "Media | Embedding | Hit | Floats | Sequence[float]"


def text_query(text: str, folder: Path, header: Header, model: LazyEncoder) -> Floats:
    if not (isinstance(text, str) and text.strip()):
        raise ValueError(f"The text to search for is {text!r}. Describe what to find.")
    if model.encoder.model.text_encoder_files is None:
        raise ValueError(
            f"{folder}: its model, {header.settings.model}, has no text encoder. Search by example with --like."
        )
    return model.encoder.encode_text(text)[0].numpy()


def example_query(like: Any, folder: Path, header: Header, model: LazyEncoder) -> Floats:
    """Only an image or a video needs the model."""
    if isinstance(like, Hit):
        return stored_vector(folder, header, str(absolute(like.path)), like.best_seconds)
    if isinstance(like, Embedding):
        model.check(like.model)
        return like.vector.numpy()
    if _is_vector(like):
        return _unit_vector(like, header.settings.width)

    whole = replace(header.settings.sampling, start_seconds=None, end_seconds=None)
    if isinstance(like, str | Path):
        with open_media(like):  # a bad file is refused before the model loads
            pass
    return model.encoder.encode([like], whole, tokens=False)[0].vector.numpy()


def read_example(path: str, at_seconds: float | None = None) -> Example:
    """A file named on the command line: a moment of an indexed file, an embedding, a NumPy vector, or media."""
    if at_seconds is not None:
        return Hit(path, at_seconds, at_seconds, score=1.0)
    if path.lower().endswith(".safetensors"):
        return Embedding.load(path)
    if not path.lower().endswith(".npy"):
        return path
    try:
        vector: Floats = np.load(expand_home(path))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path}: is not an array of numbers. Write a vector with numpy.save.") from error
    return vector


def _is_vector(like: Any) -> bool:
    """An image has three dimensions."""
    if isinstance(like, list | tuple):
        return all(isinstance(value, Real) for value in like)
    return isinstance(like, np.ndarray | torch.Tensor) and (like.ndim == 1 or (like.ndim == 2 and len(like) == 1))


def _unit_vector(values: Any, width: int) -> Floats:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double()
    vector = np.asarray(values, np.float64).ravel()
    if len(vector) != width:
        raise ValueError(f"The vector has {len(vector)} values, and those of the index have {width}.")
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise ValueError("The vector is zero or is not finite, so it has no direction to search in.")
    return (vector / length).astype(np.float32)
