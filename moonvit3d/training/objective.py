"""What the training loop needs of an objective."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from moonvit3d.evaluation import Score
from moonvit3d.sampling import Sampling
from moonvit3d.training.feed import Batch
from moonvit3d.training.state import Parameters, RunIdentity


class TowerStage(Protocol):
    """One of the classes in `towers`."""

    @property
    def parameters(self) -> Parameters: ...

    def load(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Any]]: ...

    def forward(self, loaded: Any, /) -> Any: ...

    def backward(self) -> None: ...


class Objective(Protocol):
    """Holds one rank's models and data.

    Attributes:
        tower: Loads the batches, and holds the trained parameters.
        media: The files of each training sample.
        sampling: Applies to all of them.
        run: What a checkpoint must agree with.
    """

    tower: TowerStage
    media: Sequence[Sequence[Path]]
    sampling: Sampling
    run: RunIdentity

    def compute_gradients(self, batch: Batch, loaded: Any) -> tuple[float, list[bool]]:
        """Gives this rank's share of the loss, and whether the model got each of its own samples right."""

    def score_held_out(self) -> dict[str, Score]:
        """The scores by name, or nothing if no data is held out. Every rank must call it."""

    def save(self, folder: Path) -> None:
        """Write the trained model."""


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision, unless `dtype` is float32. What is trained stays in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
