"""Where each group lies in a packed sequence."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

Grid = tuple[int, int, int]  # frames, patch rows, patch columns


class Groups:
    """The grids of one packed sequence, held on the host so that reading them never waits for a device.

    The kernels take `grid_thw`, which `torch.compile` does not specialise on. The references loop over `runs`.
    """

    def __init__(self, grids: Sequence[Grid]) -> None:
        self.grids = tuple(grids)
        self.grid_thw = torch.tensor(self.grids, dtype=torch.int64, device="cpu")
        self.runs = tuple((len(list(run)), grid) for grid, run in groupby(self.grids))  # (count, grid) of equal groups

    def split_runs(self, packed: Tensor) -> tuple[Tensor, ...]:
        return torch.split(packed, [count * t * h * w for count, (t, h, w) in self.runs])


def grids_of(grid_thw: Tensor) -> tuple[Grid, ...]:
    return tuple((t, h, w) for t, h, w in grid_thw.tolist())


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copy a host table to the device without making the host wait."""
    return (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True)
