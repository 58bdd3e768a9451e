"""The tower: patches in, time-pooled and merged features out.

Departures from Moonshot's code, none of which changes the result:
- The patch convolution is stored as one, and applied as the linear map that it is.
- A block hands its last residual update on unadded, so that the add can be fused with the next norm.
- The position table is resized by two matrix products (see `positions`).
- The MLP's layers have timm's names, fc1 and fc2, where Moonshot has fc0 and fc1.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers.mlp import Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moonvit3d._utils.validation import require_int
from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig
from moonvit3d.model.backends.reference import Groups, Norm, Ops
from moonvit3d.model.backends.selection import choose_ops
from moonvit3d.model.positions import Positions

TanhGelu = partial(nn.GELU, approximate="tanh")


def make_norm(config: MoonViT3DConfig) -> Norm:
    return (nn.RMSNorm if config.norm == "rmsnorm" else nn.LayerNorm)(config.hidden_size, eps=config.norm_eps)


class Block(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        width, inner = config.hidden_size, self.heads * config.head_size
        self.norm0 = make_norm(config)
        self.wqkv = nn.Linear(width, 3 * inner, bias=config.bias)
        self.wo = nn.Linear(inner, width, bias=config.bias)
        self.norm1 = make_norm(config)
        self.mlp = Mlp(width, config.intermediate_size, act_layer=TanhGelu, bias=config.bias)  # type: ignore[arg-type]

    def forward(
        self, x: Tensor, update: Tensor, rotary: Tensor | None, groups: Groups, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        """The residual stream is `x + update`, going in and coming out. Both are (patches, D)."""
        x, normed = ops.add_norm(x, update, self.norm0)
        qkv = rearrange(
            ops.linear(normed, self.wqkv), "n (three heads d) -> n three heads d", three=3, heads=self.heads
        )
        if rotary is not None:
            qkv = ops.rope(qkv, rotary)
        attended = ops.attention(qkv, groups).flatten(1)  # (patches, heads * d)
        x, normed = ops.add_norm(x, ops.linear(attended, self.wo), self.norm1)
        return x, ops.mlp(normed, self.mlp)


class Tower(nn.Module):
    def __init__(self, config: MoonViT3DConfig, backend: str = "auto") -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        self.grad_checkpointing = False
        self.patch_embed = nn.Conv2d(3, config.hidden_size, config.patch_size, config.patch_size, bias=config.bias)
        self.positions = Positions(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.final_norm = make_norm(config)

    def forward(self, pixel_values: Tensor, grid_thw: Tensor) -> Tensor:
        """(patches, 3, P, P) and (groups, 3) -> (tokens, merge^2, D)."""
        groups, ops = self._read_grids(pixel_values, grid_thw), self.ops()
        for stream in self._run_blocks(pixel_values, groups, ops):
            x, update = stream
        _, x = ops.add_norm(x, update, self.final_norm)
        pooled: Tensor = ops.pool_merge(x, groups, self.config.merge_size)
        return pooled

    def forward_features(self, pixel_values: Tensor, grid_thw: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """The output of each of these blocks, (patches, D), before the final norm. Later blocks do not run."""
        depth = len(self.blocks)
        wanted = [require_int("A layer", layer, -depth, depth - 1) % depth for layer in layers]
        blocks = self._run_blocks(pixel_values, self._read_grids(pixel_values, grid_thw), self.ops())
        steps = zip(range(max(wanted, default=-1) + 1), blocks, strict=False)
        features = {layer: x + update for layer, (x, update) in steps if layer in wanted}
        return [features[layer] for layer in wanted]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def ops(self) -> Ops:
        """The back end for one pass, given where the weights are now."""
        weight = self.patch_embed.weight
        return choose_ops(self.backend, weight.device, weight.dtype, self.config.head_size)

    def _run_blocks(self, pixel_values: Tensor, groups: Groups, ops: Ops) -> Iterator[tuple[Tensor, Tensor]]:
        weight = self.patch_embed.weight
        pixels = pixel_values.to(weight.device, weight.dtype, non_blocking=weight.is_cuda)
        x = self.positions(F.linear(pixels.flatten(1), weight.flatten(1), self.patch_embed.bias), groups.grids)
        update, rotary = torch.zeros_like(x), self.positions.rotary(groups.grids)
        for block in self.blocks:
            if self.grad_checkpointing and torch.is_grad_enabled():
                x, update = checkpoint(block, x, update, rotary, groups, ops, use_reentrant=False)
            else:
                x, update = block(x, update, rotary, groups, ops)
            yield x, update

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read_grids(self, pixel_values: Tensor, grid_thw: Tensor) -> Groups:
        size, merge = self.config.patch_size, self.config.merge_size
        if pixel_values.shape[1:] != (3, size, size) or not pixel_values.is_floating_point():
            raise ValueError(
                f"pixel_values must be normalised floats of shape (patches, 3, {size}, {size}), not "
                f"{pixel_values.dtype} {tuple(pixel_values.shape)}. moonvit3d.pack makes them."
            )
        grid_thw = torch.as_tensor(grid_thw)
        if grid_thw.shape[1:] != (3,) or not len(grid_thw) or grid_thw.is_floating_point():
            raise ValueError(f"grid_thw must be integers of shape (groups, 3), not {tuple(grid_thw.shape)}.")
        grids = [(t, h, w) for t, h, w in grid_thw.tolist()]
        for t, h, w in grids:
            if not 1 <= t <= MAX_GROUP_FRAMES:
                raise ValueError(f"A group has 1 to {MAX_GROUP_FRAMES} frames, not {t}. Split it into several groups.")
            if min(h, w) < 1 or h % merge or w % merge:
                raise ValueError(f"A grid's rows and columns must be positive multiples of {merge}, not {h}x{w}.")
        if (patches := sum(t * h * w for t, h, w in grids)) != len(pixel_values):
            raise ValueError(f"grid_thw describes {patches} patches, but pixel_values has {len(pixel_values)}.")
        return Groups(grids)
