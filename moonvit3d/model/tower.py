"""The tower: patches in, time-pooled and merged features out.

Departures from Moonshot's code, none of which changes the result:
- The patch convolution is stored as one, and applied as the linear map that it is.
- The position table is read at each patch's coordinates, instead of being resized for each grid.
- Pooling over time and merging are one gather.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moonvit3d._utils.checks import require_int
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.backends.fusing import teach_flop_counters
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.backends.selection import choose_backend
from moonvit3d.model.block import Block, make_norm
from moonvit3d.model.layout import PackedLayout, Sequences, check_packed, never_compiled, packed_layout
from moonvit3d.model.positions import Positions


class PatchEmbed(nn.Conv2d):
    def forward(self, patches: Tensor) -> Tensor:
        """(patches, 3, P, P) -> (patches, D, 1, 1)."""
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)[..., None, None]


class Tower(nn.Module):
    def __init__(self, config: MoonViT3DConfig, backend: str = "auto") -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        self.grad_checkpointing = False
        self.warns_of_order = False  # the loader sets it for a 2D tower, unless `frames_apart` was given
        self.patch_embed = PatchEmbed(3, config.hidden_size, config.patch_size, config.patch_size, bias=config.bias)
        self.positions = Positions(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.final_norm = make_norm(config)

    def forward(
        self, pixel_values: Tensor, grid_thw: Tensor, *, frames_apart: bool | None = None, return_patches: bool = False
    ) -> Any:
        """Encode packed groups into (tokens, merge^2, D), which the projector takes.

        The arguments are those of `MoonViT3D.forward`, with the sampling's `frames_apart` on its own.
        With `return_patches`, the result is a pair, whose second item is the features before pooling, (patches, D).
        """
        backend = self.resolve_backend()
        x, layout = self.embed(pixel_values, grid_thw, frames_apart, backend)
        dtype = x.dtype  # between blocks, a back end may keep a wider one
        for block in self.blocks:
            x = self._run_block(block, x, layout.sequences, backend)
        self._watch_training(x, grid_thw)
        pooled, patches = self.pool(x.to(dtype), layout, backend)
        return (pooled, patches) if return_patches else pooled

    def embed(
        self, pixel_values: Tensor, grid_thw: Tensor, frames_apart: bool | None, backend: Backend
    ) -> tuple[Tensor, PackedLayout]:
        """The first block's input, (patches, D), and where each patch belongs."""
        frames_apart, weight = self.attends_apart(frames_apart), self.patch_embed.weight
        layout = self._layout(pixel_values, grid_thw, frames_apart)
        with backend.linear_layers():
            x = self.patch_embed(pixel_values.to(weight.device, weight.dtype, non_blocking=weight.is_cuda))
        return self.positions(x.flatten(1), layout.coordinates, layout.grids, with_time=not frames_apart), layout

    def pool(self, x: Tensor, layout: PackedLayout, backend: Backend) -> tuple[Tensor, Tensor]:
        """From the last block's output to (tokens, merge^2, D), and to the features before pooling, (patches, D)."""
        x = self.final_norm(x)
        pooled = backend.pool_merge(x, layout.pool_index, layout.pool_offsets)
        return pooled.view(-1, self.config.merge_size**2, x.shape[1]), x

    def hidden_states(self, pixel_values: Tensor, grid_thw: Tensor, frames_apart: bool | None) -> Iterator[Tensor]:
        """The embedded patches, and then each block's output, (patches, D). Each block runs when it is asked for."""
        backend = self.resolve_backend()
        x, layout = self.embed(pixel_values, grid_thw, frames_apart, backend)
        dtype = x.dtype
        yield x
        for block in self.blocks:
            x = self._run_block(block, x, layout.sequences, backend)
            self._watch_training(x, grid_thw)
            yield x.to(dtype)

    def forward_features(
        self, pixel_values: Tensor, grid_thw: Tensor, layers: Sequence[int], frames_apart: bool | None = None
    ) -> list[Tensor]:
        """As `MoonViT3D.forward_features`."""
        wanted = self._depths(layers)
        states = islice(self.hidden_states(pixel_values, grid_thw, frames_apart), 1, max(wanted, default=-1) + 2)
        features = {layer: x for layer, x in enumerate(states) if layer in wanted}
        return [features[layer] for layer in wanted]

    def attention_maps(
        self, pixel_values: Tensor, grid_thw: Tensor, query: int, layers: Sequence[int], frames_apart: bool | None
    ) -> list[Tensor]:
        """As `MoonViT3D.attention_maps`."""
        wanted, layout = self._depths(layers), self._layout(pixel_values, grid_thw, self.attends_apart(frames_apart))
        query, offsets = require_int("query", query, 0, len(pixel_values) - 1), layout.sequences.cu_seqlens
        sequence = int(torch.searchsorted(offsets, query, right=True))
        keys = slice(*offsets[sequence - 1 : sequence + 1].tolist())
        frames, rows, columns = layout.grids[query].tolist()
        first_frame, maps = int(layout.coordinates[keys.start, 0]), {}
        states = islice(self.hidden_states(pixel_values, grid_thw, frames_apart), max(wanted, default=-1) + 1)
        for layer, x in enumerate(states):
            if layer in wanted:
                block: Any = self.blocks[layer]
                qkv = block.wqkv(block.norm0(x[keys])).unflatten(-1, block.qkv_shape)
                if layout.sequences.rotary is not None:
                    qkv = Backend().rope(qkv, layout.sequences.rotary[keys])
                q, k = qkv[query - keys.start, 0].float(), qkv[:, 1].float()  # (heads, d) and (keys, heads, d)
                weights = (torch.einsum("hd,khd->hk", q, k) * self.config.head_size**-0.5).softmax(1)
                weights = weights.unflatten(1, (-1, rows, columns))
                maps[layer] = F.pad(weights, (0, 0, 0, 0, first_frame, frames - first_frame - weights.shape[1]))
        return [maps[layer] for layer in wanted]

    def attends_apart(self, override: bool | None) -> bool:
        """Whether this call attends per frame. An override is not saved with the model, so training refuses one."""
        stored = self.config.frames_apart
        if override is not None and override != stored and torch.is_grad_enabled():
            raise ValueError(
                f"frames_apart={override} differs from the model's frames_apart={stored}, and gradients are on. "
                f"To train that way, pass frames_apart={override} to from_pretrained or attach. "
                "For inference, use torch.no_grad()."
            )
        return stored if override is None else override

    def _watch_training(self, x: Tensor, grid_thw: Tensor) -> None:
        if self.warns_of_order and self.config.single_frames and x.requires_grad and not torch.compiler.is_exporting():
            self._warn_in_backward_pass(x, grid_thw)

    @never_compiled
    def _warn_in_backward_pass(self, x: Tensor, grid_thw: Tensor) -> None:
        """Only a backward pass shows that the tower is being trained."""

        def warn(_gradient: Tensor) -> None:
            if self.warns_of_order:
                self.warns_of_order = False
                warnings.warn(
                    "This tower attends within each frame, so training cannot teach it the order of the frames in a "
                    "group. Load it with frames_apart=False to train joint attention, or with frames_apart=True to "
                    "keep it as it is without this warning.",
                    stacklevel=1,
                )

        if torch.as_tensor(grid_thw)[:, 0].max() > 1:
            x.register_hook(warn)

    def _depths(self, layers: Sequence[int]) -> list[int]:
        depth = len(self.blocks)
        return [require_int("A layer", layer, -depth, depth - 1) % depth for layer in layers]

    @never_compiled
    def resolve_backend(self) -> Backend:
        """The back end for one batch, given where the weights are now."""
        weight = self.patch_embed.weight
        backend = choose_backend(self.backend, weight.device, weight.dtype, self.config.head_size)
        teach_flop_counters()
        return backend

    @never_compiled
    def _layout(self, pixel_values: Tensor, grid_thw: Tensor, frames_apart: bool = False) -> PackedLayout:
        grid_thw, device = torch.as_tensor(grid_thw).cpu(), self.patch_embed.weight.device
        check_packed(pixel_values, grid_thw, self.config)
        return packed_layout(grid_thw.long(), pixel_values.shape[0], self.config, device, frames_apart=frames_apart)

    def _run_block(self, block: nn.Module, x: Tensor, sequences: Sequences, backend: Backend) -> Tensor:
        if self.grad_checkpointing and torch.is_grad_enabled():
            output: Tensor = checkpoint(backend.run_block, block, x, sequences, use_reentrant=False)
            return output
        return backend.run_block(block, x, sequences)
