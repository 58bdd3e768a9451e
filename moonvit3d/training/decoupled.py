"""The Decoupled Encoder Process: the encoder's work is balanced over all ranks, apart from the language model's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from moonvit3d._utils.checks import require_int
from moonvit3d.config import Grid
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Vectors, input_vectors
from moonvit3d.preprocess import Packed, cost
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.training.ranks import Ranks, assign_ranks


class _Route(NamedTuple):
    grid: Grid
    outputs: int  # its tokens, or 1 for a vector
    owner: int  # the rank whose sample it belongs to
    worker: int  # the rank that encodes it

    @property
    def patches(self) -> int:
        return math.prod(self.grid)


@dataclass
class _Step:
    owned: list[_Route]  # in this rank's own order
    assigned: list[_Route]  # in order of owner, which is the order in which they arrive
    any_rank_has_media: bool
    autocast: "partial[torch.autocast]"
    pixels: list[Tensor]  # of the assigned groups
    encode: Callable[[Tensor, Tensor], Tensor]
    outputs: Tensor
    random_states: list[tuple[Tensor, tuple[list[int], list[Tensor]]]] = field(default_factory=list)  # for each chunk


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
        """As `forward`, for the vectors of `MoonViT3D.embed`.

        Args:
            packed: This rank's media, from `pack`, or None.
            sampling: As for `MoonViT3D.embed`.

        Returns:
            The vectors of this rank's own media. Gradients collect at `per_group`, also from `per_input`.

        Raises:
            ValueError: `grid_thw` and `pixel_values` disagree.
        """
        encode = partial(self.model.forward_vectors, sampling=self._method(packed, sampling))
        empty = self._empty(self.model.config.vector_size).float()
        per_group = self._forward(packed, encode, lambda rows, columns: 1, empty)
        if packed is None or not len(per_group):
            return Vectors(per_group, per_group)
        seconds = packed.end_seconds - packed.start_seconds
        return Vectors(per_group, input_vectors(per_group, seconds, packed.groups_per_input))

    def _method(self, packed: Packed | None, sampling: Sampling | None) -> Sampling:
        """Every rank encodes others' groups, so all must agree on an override. In training it cannot differ."""
        own = sampling_or_default(sampling).frames_apart
        if own is None and packed is not None:
            own = packed.frames_apart
        if len(asked := set(self._ranks.all_gather(own)) - {None}) > 1:
            raise ValueError("The ranks were given different values of frames_apart. Give each the same sampling.")
        return Sampling(frames_apart=self.model.tower.attends_apart(next(iter(asked), None)))

    def _forward(
        self,
        packed: Packed | None,
        encode: Callable[[Tensor, Tensor], Tensor],
        count_outputs: Callable[[int, int], int],
        empty: Tensor,
    ) -> Tensor:
        """`count_outputs` takes a grid's rows and columns. `empty` is an output of no rows."""
        model, device = self.model, self.model.device.type
        own_pixels = [] if packed is None else self._split_pixels(packed)
        routes = self._route(
            [] if packed is None else [(t, h, w) for t, h, w in packed.grid_thw.tolist()], count_outputs
        )
        enabled = torch.is_autocast_enabled(device)
        step = _Step(
            owned=[route for route in routes if route.owner == self._ranks.rank],
            assigned=[route for route in routes if route.worker == self._ranks.rank],
            any_rank_has_media=bool(routes),
            autocast=partial(torch.autocast, device, torch.get_autocast_dtype(device), enabled, cache_enabled=False),
            pixels=[],
            encode=encode,
            outputs=empty,
        )
        if routes:
            size = model.config.patch_size
            step.pixels = self._to_workers(step, own_pixels, "patches", self._empty(3, size, size))
            groups: list[Tensor] = []
            for chunk in self._chunks(step):
                step.random_states.append((torch.get_rng_state(), get_device_states(empty)))
                with torch.no_grad(), step.autocast():
                    groups += torch.split(self._encode(step, chunk), [route.outputs for route in step.assigned[chunk]])
            outputs = self._to_owners(step, groups)
            step.outputs = torch.cat([step.outputs, *outputs])
        self._step = step
        return step.outputs.requires_grad_(torch.is_grad_enabled())

    def backward(self) -> None:
        """Add this step's gradients to the model's parameters.

        Raises:
            RuntimeError: No `forward` came before it.
        """
        step, self._step = self._step, None
        if step is None:
            raise RuntimeError("DecoupledEncoder.backward needs a forward before it, and runs once for each.")
        if not step.any_rank_has_media or not any(parameter.requires_grad for parameter in self.model.parameters()):
            return
        gradient = torch.zeros_like(step.outputs) if step.outputs.grad is None else step.outputs.grad
        own = torch.split(gradient, [route.outputs for route in step.owned]) if step.owned else ()
        gradients = self._to_workers(step, own, "outputs", gradient[:0])
        kind = self.model.device.type
        for chunk, (on_host, (devices, on_devices)) in zip(self._chunks(step), step.random_states, strict=True):
            with (
                torch.random.fork_rng(devices, device_type=kind if devices else "cuda"),
                torch.enable_grad(),
                step.autocast(),
            ):
                torch.set_rng_state(on_host)  # so that dropout and drop path draw the masks of the forward pass
                if devices:
                    set_device_states(devices, on_devices, device_type=kind)
                outputs = self._encode(step, chunk)
            outputs.backward(torch.cat(gradients[chunk]))
        self._ranks.average_gradients(self.model.parameters())

    def _split_pixels(self, packed: Packed) -> Sequence[Tensor]:
        counts = packed.grid_thw.prod(1).tolist()
        if sum(counts) != len(packed.pixel_values):
            raise ValueError(
                f"grid_thw describes {sum(counts)} patches, but pixel_values has {len(packed.pixel_values)}."
            )
        return torch.split(packed.pixel_values, counts) if counts else ()

    def _route(self, own_grids: list[Grid], count_outputs: Callable[[int, int], int]) -> list[_Route]:
        """The same on every rank, and in order of owner."""
        config = self.model.config
        groups = [(grid, owner) for owner, grids in enumerate(self._ranks.all_gather(own_grids)) for grid in grids]
        workers = assign_ranks([cost.group_flops(config, grid) for grid, _ in groups], self._ranks.world_size)
        return [
            _Route(grid, count_outputs(*grid[1:]), owner, w) for (grid, owner), w in zip(groups, workers, strict=True)
        ]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(0, *shape, dtype=self.model.dtype, device=self.model.device)

    def _to_workers(self, step: _Step, own: Sequence[Tensor], rows: str, like: Tensor) -> list[Tensor]:
        """`rows` names the field of a route that says how long its tensor is."""
        ranks = range(self._ranks.world_size)
        outgoing = [[tensor for tensor, route in zip(own, step.owned, strict=True) if route.worker == r] for r in ranks]
        incoming = [[getattr(route, rows) for route in step.assigned if route.owner == r] for r in ranks]
        return self._ranks.all_to_all(outgoing, incoming, like)

    def _to_owners(self, step: _Step, outputs: Sequence[Tensor]) -> list[Tensor]:
        ranks = range(self._ranks.world_size)
        outgoing = [
            [tensor for tensor, route in zip(outputs, step.assigned, strict=True) if route.owner == r] for r in ranks
        ]
        incoming = [[route.outputs for route in step.owned if route.worker == r] for r in ranks]
        arrived = self._ranks.all_to_all(outgoing, incoming, step.outputs)
        origins = sorted(range(len(step.owned)), key=lambda index: step.owned[index].worker)
        return [tensor for _, tensor in sorted(zip(origins, arrived, strict=True), key=lambda entry: entry[0])]

    def _chunks(self, step: _Step) -> Iterator[slice]:
        """Runs of assigned groups that stay within the patch limit. A larger group is a chunk of its own."""
        # A backward pass keeps every block's activations, so on a GPU a chunk is smaller than an inference batch.
        limit = self._chunk_patches or min(cost.batch_patches(self.model.device.type), 8192)
        first, patches = 0, 0
        for index, route in enumerate(step.assigned):
            if patches and patches + route.patches > limit:
                yield slice(first, index)
                first, patches = index, 0
            patches += route.patches
        if patches:
            yield slice(first, len(step.assigned))

    def _encode(self, step: _Step, chunk: slice) -> Tensor:
        grid_thw = torch.tensor([route.grid for route in step.assigned[chunk]], device="cpu")
        return step.encode(torch.cat(step.pixels[chunk]), grid_thw).to(step.outputs.dtype)
