"""The Decoupled Encoder Process: the encoder's work is balanced over all ranks, apart from the language model's."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moonvit3d._utils.checks import require_int
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Vectors, input_vectors
from moonvit3d.preprocess import Packed, cost
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.training.ranks import Ranks, assign_ranks, runs_within

Encode = Callable[[Tensor, Tensor], Tensor]  # takes pixel values and grids


class _Step(NamedTuple):
    """What `backward` needs from the forward pass. Groups are numbered over all ranks."""

    owners: list[int]  # for each group, the rank whose sample it belongs to
    workers: list[int]  # for each group, the rank that encodes it
    rows: list[int]  # for each group, its tokens, or 1 for a vector
    own: list[int]  # the groups that this rank owns
    leaf: Tensor  # their outputs
    chunks: list[tuple[list[int], Tensor]]  # the groups that this rank encoded together, and their output


class DecoupledEncoder:
    """Runs the encoder's forward and backward passes, balanced over all ranks.

    Every rank makes these calls in every step, even one without media:

        tokens = decoupled.forward(packed)   # the global batch's groups are spread by FLOPs; no activations are kept
        loss.backward()                      # gradients collect at `tokens`; it may be called several times
        decoupled.backward()                 # each rank recomputes its groups chunk by chunk, with their backward

    `embed` takes the place of `forward` for a loss on vectors.

    The model's gradients end up averaged over the ranks, as under DistributedDataParallel, so do not wrap it in
    that. In a single process the same calls bound the encoder's activation memory.

    Args:
        model: The same weights on every rank.
        process_group: By default all ranks.
        piece_patches: The most patches in a chunk. By default 1,024 on a CPU and 8,192 on a GPU.

    Raises:
        ValueError: `piece_patches` is not a positive whole number.
    """

    def __init__(
        self, model: MoonViT3D, *, process_group: dist.ProcessGroup | None = None, piece_patches: int | None = None
    ) -> None:
        self.model = model
        self._ranks = Ranks(process_group)
        self._chunk_patches = None if piece_patches is None else require_int("piece_patches", piece_patches)
        self._step: _Step | None = None

    def forward(self, packed: Packed | None, sampling: Sampling | None = None) -> Tensor:
        """Encode the global batch without keeping activations.

        Args:
            packed: This rank's media, from `pack`, or None.
            sampling: As for `MoonViT3D.embed`.

        Returns:
            The tokens of this rank's own media, (tokens, width), as a leaf that collects gradients.

        Raises:
            ValueError: `grid_thw` and `pixel_values` disagree.
        """
        config = self.model.config
        encode = partial(self.model, sampling=self._method(packed, sampling))
        return self._forward(packed, encode, config.count_tokens, self._empty(config.token_size))

    def embed(self, packed: Packed | None, sampling: Sampling | None = None) -> Vectors:
        """As `forward`, with the same arguments and errors, but gives the vectors of `MoonViT3D.embed`.

        Returns:
            The vectors of this rank's own media. Gradients collect at `per_group`, also from `per_input`.
        """
        encode = partial(self.model.forward_vectors, sampling=self._method(packed, sampling))
        empty = self._empty(self.model.config.vector_size).float()
        per_group = self._forward(packed, encode, lambda rows, columns: 1, empty)
        if packed is None or not len(per_group):
            return Vectors(per_group, per_group)
        seconds = packed.end_seconds - packed.start_seconds
        return Vectors(per_group, input_vectors(per_group, seconds, packed.groups_per_input))

    def backward(self) -> None:
        """Add this step's gradients to the model's parameters.

        Raises:
            RuntimeError: No `forward` came before it.
        """
        if self._step is None:
            raise RuntimeError("DecoupledEncoder.backward needs a forward before it, and runs once for each.")
        (owners, workers, rows, own, leaf, chunks), self._step = self._step, None
        if not owners or not any(parameter.requires_grad for parameter in self.model.parameters()):
            return
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        gradients = self._ranks.exchange(_by_group(gradient, own, rows), owners, workers, rows, gradient[:0])
        for chunk, output in chunks:
            output.backward(torch.cat([gradients[group] for group in chunk]))
        self._ranks.average_gradients(self.model.parameters())

    def _method(self, packed: Packed | None, sampling: Sampling | None) -> Sampling:
        """Ranks encode each other's groups, so they must agree on any override of `frames_apart`."""
        own = sampling_or_default(sampling).frames_apart
        if own is None and packed is not None:
            own = packed.frames_apart
        if len(asked := set(self._ranks.all_gather(own)) - {None}) > 1:
            raise ValueError("The ranks were given different values of frames_apart. Give each the same sampling.")
        return Sampling(frames_apart=self.model.tower.attends_apart(next(iter(asked), None)))

    def _forward(
        self, packed: Packed | None, encode: Encode, count_rows: Callable[[int, int], int], empty: Tensor
    ) -> Tensor:
        """`count_rows` gives the length of a group's output from its grid's size. `empty` is an output of no rows."""
        ranks, config = self._ranks, self.model.config
        no_pixels = self._empty(3, config.patch_size, config.patch_size)
        own_pixels, own_grids = (no_pixels, []) if packed is None else (packed.pixel_values, packed.grid_thw.tolist())
        if (described := sum(map(math.prod, own_grids))) != len(own_pixels):
            raise ValueError(f"grid_thw describes {described} patches, but pixel_values has {len(own_pixels)}.")

        grids_by_rank = ranks.all_gather(own_grids)
        grids = [(t, h, w) for each in grids_by_rank for t, h, w in each]
        owners = [rank for rank, each in enumerate(grids_by_rank) for _ in each]
        workers = assign_ranks([cost.group_flops(config, grid) for grid in grids], ranks.world_size)
        patches, rows = [t * h * w for t, h, w in grids], [count_rows(h, w) for _, h, w in grids]
        own = [group for group, owner in enumerate(owners) if owner == ranks.rank]

        pixels = ranks.exchange(_by_group(own_pixels, own, patches), owners, workers, patches, no_pixels)
        # A backward pass keeps every block's activations, so on a GPU a chunk is smaller than an inference batch.
        limit = self._chunk_patches or min(cost.batch_patches(self.model.device.type), 8192)
        chunks, encoded = [], dict[int, Tensor]()
        for chunk in runs_within(pixels, lambda group: patches[group], limit):
            grid_thw = torch.tensor([grids[group] for group in chunk], device="cpu")
            output = self._checkpointed(encode, [pixels[group] for group in chunk], grid_thw).to(empty.dtype)
            chunks.append((chunk, output))
            encoded |= _by_group(output.detach(), chunk, rows)

        arrived = ranks.exchange(encoded, workers, owners, rows, empty)
        leaf = torch.cat([empty, *(arrived[group] for group in own)]).requires_grad_(torch.is_grad_enabled())
        self._step = _Step(owners, workers, rows, own, leaf, chunks)
        return leaf

    @torch.enable_grad()
    def _checkpointed(self, encode: Encode, pixels: list[Tensor], grid_thw: Tensor) -> Tensor:
        """The output's backward pass encodes the pixels again, with the same dropout masks and autocast."""
        # The reentrant checkpoint runs the first pass without gradients, and so on the inference kernels. It needs an
        # input that requires a gradient. Autocast must not cache the weights that it casts in that pass.
        anchor, device = self._empty().requires_grad_(), self.model.device.type
        with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
            output: Tensor = checkpoint(lambda _: encode(torch.cat(pixels), grid_thw), anchor, use_reentrant=True)
        return output

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(0, *shape, dtype=self.model.dtype, device=self.model.device)


def _by_group(joined: Tensor, groups: list[int], rows: list[int]) -> dict[int, Tensor]:
    return dict(zip(groups, joined.split([rows[group] for group in groups]), strict=True))
