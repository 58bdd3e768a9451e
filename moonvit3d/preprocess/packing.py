"""Several inputs as one sequence of patches, ready for `MoonViT3D.forward`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moonvit3d.config import MoonViT3DConfig, require_config
from moonvit3d.media import Media, open_media
from moonvit3d.preprocess.grouping import Group, read_groups
from moonvit3d.preprocess.input_plan import plan_input
from moonvit3d.preprocess.patches import normalise
from moonvit3d.sampling import Sampling, resolve_sampling, sampling_or_default


@dataclass(frozen=True, eq=False)
class Packed:
    pixel_values: Tensor  # float32 (patches, 3, P, P), normalised
    grid_thw: Tensor  # (groups, 3)
    groups_per_input: Tensor  # (inputs,)
    tokens_per_group: Tensor  # (groups,)
    start_seconds: Tensor  # float64 (groups,)
    end_seconds: Tensor
    frames_apart: bool | None = None  # as in the `Sampling` that `pack` was given

    def to(self, device: str | torch.device, *, non_blocking: bool = False) -> Self:
        """Move the pixels. The grids, counts and times stay on the host, where the model reads them.

        Args:
            device: Where the model is.
            non_blocking: As for `Tensor.to`.

        Returns:
            The same batch, with `pixel_values` on that device.
        """
        return replace(self, pixel_values=self.pixel_values.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Called by a DataLoader with `pin_memory=True`."""
        return replace(self, pixel_values=self.pixel_values.pin_memory())

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(value.shape)}" for name, value in vars(self).items() if isinstance(value, Tensor))
        return f"Packed({', '.join(shapes)})"


class PackInput(NamedTuple):
    media: Media
    sampling: Sampling
    samples: Sequence[int] | None = None  # by default all


def pack(media_list: Sequence[Media], config: MoonViT3DConfig, sampling: Sampling | None = None) -> Packed:
    """Decode, resize and join inputs, with no padding between them. It needs no weights and starts no thread.

    Args:
        media_list: Images and videos.
        config: The model's.
        sampling: Which frames to use, and how large.

    Returns:
        The model's arguments, with each group's input, token count and times.

    Raises:
        MediaError: An input cannot be read, or is over a limit.
    """
    require_config(config)
    if not isinstance(media_list, list | tuple):
        raise ValueError(
            f"pack takes a list of inputs, not a {type(media_list).__name__}. Pass list(inputs) for a batch of clips "
            "or a column of paths, and [media] for one image or video."
        )
    packed = pack_each([PackInput(media, resolve_sampling(sampling, config)) for media in media_list], config)
    return replace(packed, frames_apart=sampling_or_default(sampling).frames_apart)


def pack_each(inputs: Sequence[PackInput], config: MoonViT3DConfig) -> Packed:
    """As `pack`, with a sampling for each input."""
    groups: list[Group] = []
    groups_per_input = []
    for media, sampling, samples in inputs:
        before = len(groups)
        with open_media(media) as source:
            for group in read_groups(source, plan_input(source, config, sampling), config, sampling, samples):
                if group.patches is None:
                    groups[-1] = replace(groups[-1], end_seconds=group.end_seconds)
                else:
                    groups.append(group)
        groups_per_input.append(len(groups) - before)

    no_patches = torch.empty(0, 3, config.patch_size, config.patch_size, dtype=torch.uint8)
    return Packed(
        pixel_values=normalise(torch.cat([no_patches, *(g.patches for g in groups if g.patches is not None)]), config),
        grid_thw=torch.tensor([group.grid for group in groups], dtype=torch.int64).reshape(-1, 3),
        groups_per_input=torch.tensor(groups_per_input, dtype=torch.int64),
        tokens_per_group=torch.tensor([config.count_tokens(*group.grid[1:]) for group in groups], dtype=torch.int64),
        start_seconds=torch.tensor([group.start_seconds for group in groups], dtype=torch.float64),
        end_seconds=torch.tensor([group.end_seconds for group in groups], dtype=torch.float64),
    )
