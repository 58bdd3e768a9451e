"""What encoding gives, and its file format."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor

from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.tensor_files import load_tensors, save_tensors
from moonvit3d.config import ModelIdentity
from moonvit3d.sampling import Sampling

FORMAT = "moonvit3d.embedding"
FORMAT_VERSION = 2
_PER_GROUP = ("vectors", "start_seconds", "end_seconds", "grid_thw", "tokens_per_group")


class Method(NamedTuple):
    """How an embedding was computed. Only files from before release 0.4.0 have either of the last two set."""

    frames_apart: bool = False
    reuse_patches: bool = False
    pool_time_first: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedding:
    """One input, or one group of it, encoded. The tensors are on the CPU."""

    tokens: Tensor | None  # (tokens, width) in the model's dtype; None with tokens=False
    vectors: Tensor  # float32 (groups, width), unit length
    start_seconds: Tensor  # float64 (groups,); an image has 0 and 0
    end_seconds: Tensor
    grid_thw: Tensor  # (groups, 3): frames, patch rows, patch columns
    tokens_per_group: Tensor  # (groups,), for tokens.split(tokens_per_group.tolist())
    model: ModelIdentity
    sampling: Sampling
    method: Method = field(default_factory=Method)

    @property
    def vector(self) -> Tensor:
        """(width,): the mean of `vectors`, weighted by duration, at unit length."""
        seconds = self.end_seconds - self.start_seconds
        weights = seconds if seconds.sum() > 0 else seconds + 1
        return F.normalize(weights @ self.vectors.double(), dim=0).float()

    def was_sampled_with(self, sampling: Sampling) -> bool:
        """Whether every option that `sampling` sets is one that this was made with."""
        own = replace(self.sampling, frames_apart=self.method.frames_apart)
        return sampling.to_dict().items() <= own.to_dict().items()

    def save(self, path: StrPath) -> None:
        """Write a safetensors file with a checksum. It appears whole or not at all.

        Args:
            path: The file, whose folder is created if need be.

        Raises:
            OSError: It cannot be written.
        """
        tensors = {name: getattr(self, name) for name in ("tokens", "vector", *_PER_GROUP)}
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "model": json.dumps(asdict(self.model)),
            "method": json.dumps(self.method._asdict()),
            "sampling": json.dumps(self.sampling.to_dict()),
        }
        save_tensors(path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, metadata)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a file from `save` into memory.

        Args:
            path: The file.

        Returns:
            The embedding, which no longer depends on the file.

        Raises:
            ValueError: The file is absent, damaged, of another kind or of a later format version.
        """
        if not (path := expand_home(path)).is_file():
            raise ValueError(f"{path}: no such file. Check the path.")
        remedy = "Encode the input again."
        tensors, metadata = load_tensors(path, FORMAT, FORMAT_VERSION, kind="an embedding", remedy=remedy)

        try:
            per_group = {name: tensors[name] for name in _PER_GROUP}
            model = ModelIdentity(**json.loads(metadata["model"]))
            sampling = Sampling.from_stored(json.loads(metadata["sampling"]))
            is_version_1 = metadata["format_version"] == "1"
            method = Method(pool_time_first=True) if is_version_1 else Method(**json.loads(metadata["method"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path}: has a damaged header ({error!r}). {remedy}") from error
        return cls(tokens=tensors.get("tokens"), **per_group, model=model, sampling=sampling, method=method)

    def __repr__(self) -> str:
        tokens = None if self.tokens is None else tuple(self.tokens.shape)
        seconds = f"{self.start_seconds[0]:g}..{self.end_seconds[-1]:g}"
        return f"Embedding(tokens={tokens}, vectors={tuple(self.vectors.shape)}, seconds={seconds})"
