"""The model on a dense batch, (groups, frames, 3, height, width), which is the form that exports.

The packed layout reads its sizes from the values of `grid_thw`, which a graph cannot do. Here every size is a
dimension of the input. The modules and their weights are the packed model's own.
"""

from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.block import dense_attention
from moonvit3d.model.heads import motion_weights
from moonvit3d.model.moonvit import MoonViT3D
from moonvit3d.model.positions import rotary_table
from moonvit3d.model.tower import Tower


class DenseMoonViT3D(nn.Module):
    """For `torch.export`. It shares the model's weights, and `frames_apart` is as in `Sampling`."""

    def __init__(self, model: MoonViT3D, frames_apart: bool | None = None) -> None:
        super().__init__()
        self.model = model
        self.frames_apart = model.config.with_method(frames_apart).frames_apart

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens, (groups, tokens, width), and unit vectors. Pixels that do not fill a merge window are ignored."""
        tower, head, merge = self.model.tower, self.model.vector_head, self.model.config.merge_size
        (x,) = group_features(tower, pixel_values, [len(tower.blocks) - 1], self.frames_apart)
        x = tower.final_norm(x)
        groups, frames, rows, columns, width = x.shape

        windows = x.mean(1).reshape(groups, rows // merge, merge, columns // merge, merge, width).transpose(2, 3)
        tokens = self.model.projector(windows.reshape(-1, merge**2, width))
        vectors = group_vectors(x.reshape(groups, frames, -1, width), head.attention, head.projection)
        return tokens.reshape(groups, -1, tokens.shape[-1]), vectors


def group_vectors(x: Tensor, pool: nn.Module | None, projection: nn.Module | None) -> Tensor:
    """As `VectorHead.group_vectors`, with its two layers: (groups, frames, patches, D) -> (groups, width)."""
    groups, frames, patches, width = x.shape
    per_frame = x.mean(2) if pool is None else pool(x.reshape(-1, patches, width)).reshape(groups, frames, width)
    directions = F.normalize(per_frame, dim=2)
    vectors = F.normalize((per_frame if pool is None else directions).mean(1))
    if projection is None:
        return vectors

    frame = torch.arange(frames, device=x.device)
    motion = (directions * motion_weights(frame, frame.max() + 1).to(directions.dtype)[:, None]).sum(1)
    return F.normalize(projection(torch.cat([vectors, motion], dim=1)))


def is_being_exported() -> bool:
    """Whether `torch.export`, or either of torch's ONNX exporters, is recording a graph."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def group_features(tower: Tower, groups: Tensor, layers: Sequence[int], frames_apart: bool) -> list[Tensor]:
    """The output of each of these blocks, (groups, frames, rows, columns, D), before the final norm."""
    config = tower.config
    x = _embed(tower, groups.flatten(0, 1)[:, None] if frames_apart else groups)
    shape, rotary = x.shape, None
    if config.rope_theta is not None:
        axes = torch.meshgrid(*(torch.arange(size, device=x.device) for size in shape[1:4]), indexing="ij")
        rotary = rotary_table(torch.stack(axes, dim=-1).reshape(-1, 3), config.head_size, config.rope_theta)

    x, outputs = x.flatten(1, 3), []
    for block in islice(tower.blocks, max(layers) + 1):
        x = block(x, lambda qkv: dense_attention(qkv if rotary is None else Backend().rope(qkv, rotary)))
        outputs.append(x)
    return [outputs[layer].reshape(*groups.shape[:2], *shape[2:]) for layer in layers]


def clip_features(tower: Tower, clips: Tensor, layers: Sequence[int]) -> list[Tensor]:
    """As `group_features` for clips of any length, (clips, frames, 3, height, width), which it cuts into groups."""
    size, frames = tower.config.frames_per_group, int(clips.shape[1])
    whole, parts = frames // size * size, []
    for first, end, length in ((0, whole, size), (whole, frames, frames - whole)):
        if end > first:
            groups = clips[:, first:end].reshape(-1, length, *clips.shape[2:])
            features = group_features(tower, groups, layers, tower.config.frames_apart)
            parts.append([x.reshape(-1, end - first, *x.shape[2:]) for x in features])
    return [torch.cat(pieces, dim=1) for pieces in zip(*parts, strict=True)]


def _embed(tower: Tower, groups: Tensor) -> Tensor:
    """(groups, frames, 3, height, width) -> (groups, frames, rows, columns, D), with the space and time terms."""
    config, embed, frames = tower.config, tower.patch_embed, groups.shape[1]
    merge = config.merge_size
    rows, columns = (pixels // (config.patch_size * merge) * merge for pixels in groups.shape[3:])
    x = F.conv2d(groups.flatten(0, 1), embed.weight, embed.bias, embed.stride)
    if merge > 1:
        x = x.narrow(2, 0, rows).narrow(3, 0, columns)

    table = tower.positions.space.permute(2, 0, 1)[None]
    x = x + F.interpolate(table, (rows, columns), mode=config.position_interpolation)
    x = x.permute(0, 2, 3, 1).reshape(-1, frames, rows, columns, config.hidden_size)
    if (time := tower.positions.time_table()) is None:
        return x
    frame = torch.arange(frames, device=x.device)
    several = frame.max() > 0  # a single frame gets no time term; a tensor keeps that choice in the graph
    return x + (F.embedding(frame, time) * several).to(x.dtype)[:, None, None]
