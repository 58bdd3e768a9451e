"""Where a patch is: a learned table for space, a term for time, and 2D RoPE. All are computed in float32.

Each is a function of the patch's coordinates, so one call serves a batch of any grids, and nothing is cached.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from moonvit3d.config import MAX_GROUP_FRAMES, TIME_GAIN, MoonViT3DConfig

_CUBIC_A = -0.75  # as in `F.interpolate`


def rotary_table(coordinates: Tensor, head_size: int, theta: float) -> Tensor:
    """(patches, head_size / 2, 2): cosine and sine. Even pairs rotate with the column, odd pairs with the row."""
    frequencies = theta ** -(torch.arange(0, head_size, 4, dtype=torch.float32, device=coordinates.device) / head_size)
    _, row, column = coordinates.unbind(1)
    angles = (torch.stack([column, row], dim=1)[:, None] * frequencies[:, None]).flatten(1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def _interpolation_taps(index: Tensor, size: Tensor, table_size: int, mode: str) -> tuple[Tensor, Tensor]:
    """The table entries that `F.interpolate` mixes for entry `index` of `size`, and their weights: (patches, taps)."""
    position = (table_size / size.float() * (index + 0.5) - 0.5)[:, None]
    reach = 2 if mode == "bicubic" else 1
    taps = position.floor() + torch.arange(1 - reach, 1 + reach, device=index.device)
    distance = (position - taps).abs()
    if mode == "bicubic":
        near = ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance**2 + 1
        far = _CUBIC_A * (distance - 1) * (distance - 2) ** 2
        weights = torch.where(distance <= 1, near, far)
    else:
        weights = 1 - distance
    return taps.long().clamp(0, table_size - 1), weights


class Positions(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        self.config = config
        self.space = nn.Parameter(torch.empty(*config.position_table_size, config.hidden_size))
        if not self.space.is_meta:  # where it would import the compiler
            nn.init.normal_(self.space, std=0.02)
        learned = config.time_embedding == "learned"
        self.time_weight = nn.Parameter(torch.zeros(MAX_GROUP_FRAMES, config.hidden_size)) if learned else None

    def forward(self, x: Tensor, coordinates: Tensor, grids: Tensor, with_time: bool = True) -> Tensor:
        """Adds the space and time terms to x, (patches, D). The other two are those of the `PackedLayout`."""
        terms = self._space_terms(coordinates, grids)
        if (with_time or torch.is_grad_enabled()) and (time := self.time_table()) is not None:
            # A frame on its own gets a row of zeros. The table then still has a gradient, which DDP requires.
            frame = torch.where((grids[:, 0] > 1) & with_time, coordinates[:, 0], MAX_GROUP_FRAMES)
            terms = terms + F.embedding(frame, F.pad(time.to(terms.dtype), (0, 0, 0, 1)))
        return x + terms.to(self.space.dtype)

    def time_table(self) -> Tensor | None:
        """(4, D): the term of each frame of a group. The sinusoid has all its sines, then all its cosines."""
        if (weight := self.time_weight) is not None:
            # The table starts at zero, and must grow to a tenth of the space table's size before it matters. So it
            # is TIME_GAIN times the weight. The gradient is left unscaled, so that it does not dominate clipping, and
            # so that the gain multiplies the learning rate by the same factor under any optimizer.
            return weight.detach() * TIME_GAIN + (weight - weight.detach())
        if self.config.time_embedding == "none":
            return None
        width, device = self.config.hidden_size, self.space.device
        frequencies = 10000.0 ** -(torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)
        angles = torch.arange(MAX_GROUP_FRAMES, device=device)[:, None] * frequencies
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also takes the table itself, as model.safetensors and earlier releases' state dicts hold it."""
        if f"{prefix}time" in state_dict:
            state_dict[f"{prefix}time_weight"] = state_dict.pop(f"{prefix}time") / TIME_GAIN
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _space_terms(self, coordinates: Tensor, grids: Tensor) -> Tensor:
        """The table, resized to each patch's grid. Unlike `F.interpolate`, this has a deterministic gradient."""
        table = self.space.to(torch.promote_types(self.space.dtype, torch.float32))
        (rows, row_weights), (columns, column_weights) = (
            _interpolation_taps(coordinates[:, axis], grids[:, axis], size, self.config.position_interpolation)
            for axis, size in enumerate(table.shape[:2], start=1)
        )
        entries = (rows[:, :, None] * table.shape[1] + columns[:, None]).flatten(1)
        weights = (row_weights[:, :, None] * column_weights[:, None]).flatten(1).to(table.dtype)
        return F.embedding_bag(entries, rearrange(table, "h w d -> (h w) d"), mode="sum", per_sample_weights=weights)
