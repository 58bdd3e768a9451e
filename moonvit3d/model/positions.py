"""Where a patch is: a learned table for space, a term for time, and 2D RoPE. All are worked out in float32.

What is cached by grid does not depend on any weight, so no training step can leave it stale. For the learned
table that is the pair of matrices that resize it: applying them costs under 0.1% of a pass, and unlike
`F.interpolate` has a deterministic gradient.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from moonvit3d.config import MAX_GROUP_FRAMES, Grid, MoonViT3DConfig


# Built outside inference mode, since a later training pass may have to save these tables for its backward.
@lru_cache(maxsize=256)
@torch.inference_mode(False)
def resize_matrix(source: int, target: int, mode: str, device: torch.device) -> Tensor:
    """(target, source): what `F.interpolate` does along one axis."""
    identity = torch.eye(source, dtype=torch.float32, device=device)[None, None]
    resized: Tensor = F.interpolate(identity, size=(target, source), mode=mode, align_corners=False)
    return resized[0, 0]


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def time_sinusoid(width: int, device: torch.device) -> Tensor:
    """(4, width): all the sines, then all the cosines."""
    frequencies = 10000.0 ** -(torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)
    angles = torch.arange(MAX_GROUP_FRAMES, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def frame_rotary(rows: int, columns: int, head_size: int, theta: float, device: torch.device) -> Tensor:
    """(rows * columns, head_size / 2, 2): cosine and sine. Even pairs turn with the column, odd pairs with the row."""
    frequencies = theta ** -(torch.arange(0, head_size, 4, dtype=torch.float32, device=device) / head_size)
    row, column = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
    angles = rearrange(torch.stack([column, row])[..., None] * frequencies, "xy h w f -> (h w) (f xy)")
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


class Positions(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        self.config = config
        self.space = nn.Parameter(torch.randn(*config.position_table_size, config.hidden_size) * 0.02)
        learned = config.time_embedding == "learned"
        self.time = nn.Parameter(torch.zeros(MAX_GROUP_FRAMES, config.hidden_size)) if learned else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # tracing would go around the caches
    def forward(self, x: Tensor, grids: Sequence[Grid]) -> Tensor:
        """Adds the space and time terms to x, (patches, D)."""
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            tables = {grid: self._group_table(*grid).to(self.space.dtype) for grid in dict.fromkeys(grids)}
        return x + torch.cat([tables[grid] for grid in grids])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def rotary(self, grids: Sequence[Grid]) -> Tensor | None:
        """(patches, head_size / 2, 2), the same for every frame of a group; None for a model without RoPE."""
        size, theta, device = self.config.head_size, self.config.rope_theta, self.space.device
        if theta is None:
            return None
        return torch.cat([frame_rotary(h, w, size, theta, device) for t, h, w in grids for _ in range(t)])

    def _group_table(self, t: int, h: int, w: int) -> Tensor:
        table = self.space.to(torch.promote_types(self.space.dtype, torch.float32))
        rows, columns, width = table.shape
        if (h, w) != (rows, columns):
            down = resize_matrix(rows, h, self.config.position_interpolation, table.device).to(table.dtype)
            across = resize_matrix(columns, w, self.config.position_interpolation, table.device).to(table.dtype)
            table = torch.bmm(across.expand(h, -1, -1), (down @ table.flatten(1)).view(h, columns, width))
        table = repeat(table, "h w d -> t (h w) d", t=t)
        if t > 1 and self.config.time_embedding != "none":  # a single frame gets no time term
            time = time_sinusoid(width, table.device) if self.time is None else self.time
            table = table + time[:t, None]
        return table.flatten(0, 1)
