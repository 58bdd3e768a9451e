"""Where each patch of a packed batch belongs, as tensors. It is built once per batch, outside the blocks."""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig
from moonvit3d.model.positions import rotary_table

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


class Sequences(NamedTuple):
    """All that attention needs to know."""

    cu_seqlens: Tensor  # int32 (sequences + 1,), on the host, so that reading it never waits for a device
    max_seqlen: int
    rotary: Tensor | None  # float32 (patches, head_size / 2, 2); None for a model without RoPE


class PackedLayout(NamedTuple):
    sequences: Sequences
    coordinates: Tensor  # (patches, 3): frame, row and column inside the group
    grids: Tensor  # (patches, 3): the grid of the patch's group
    pool_index: Tensor  # (patches,): the patches in the order of the output, with the frames of one place together
    pool_offsets: Tensor  # (places + 1,): where each place begins in `pool_index`


def never_compiled(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """`torch.compiler.disable`, without importing the compiler for a program that does not compile."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]  # imports it when first called

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host to `device`. For a GPU the copy goes through pinned memory, so that nothing waits for it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def offsets_of(lengths: Tensor) -> Tensor:
    """(n,) -> (n + 1,): where each run begins, and where the last one ends."""
    return F.pad(lengths.cumsum(0), (1, 0))


def frame_sizes(grid_thw: Tensor) -> Tensor:
    """(frames,): the patches of every frame of every group."""
    return grid_thw[:, 1:].prod(1).repeat_interleave(grid_thw[:, 0])


def packed_layout(
    grid_thw: Tensor, patches: int, config: MoonViT3DConfig, device: torch.device, *, frames_apart: bool = False
) -> PackedLayout:
    """`grid_thw` is on the host. With `frames_apart`, each frame is a sequence of its own."""
    sizes, merge = grid_thw.prod(1), config.merge_size
    grids = grid_thw.repeat_interleave(sizes, dim=0, output_size=patches)
    frames, rows, columns = grids.unbind(1)
    patch = torch.arange(patches, device="cpu")
    group_start = offsets_of(sizes)[:-1].repeat_interleave(sizes, output_size=patches)
    in_group = patch - group_start
    frame, row, column = in_group // (rows * columns), in_group // columns % rows, in_group % columns

    window = row // merge * (columns // merge) + column // merge
    place = (window * merge + row % merge) * merge + column % merge
    pool_index = patch.scatter(0, group_start + place * frames + frame, patch)
    pool_offsets = torch.cat([patch[frame[pool_index] == 0], patch[-1:] + 1])

    lengths = frame_sizes(grid_thw) if frames_apart else sizes
    coordinates = upload(torch.stack([frame, row, column], dim=1), device)
    rotary = None if config.rope_theta is None else rotary_table(coordinates, config.head_size, config.rope_theta)
    sequences = Sequences(offsets_of(lengths).int(), torch.sym_int(lengths.max().item()), rotary)
    return PackedLayout(sequences, coordinates, *(upload(each, device) for each in (grids, pool_index, pool_offsets)))


def check_packed(pixel_values: Tensor, grid_thw: Tensor, config: MoonViT3DConfig) -> None:
    """Raise a ValueError unless the grids describe exactly these patches."""
    size, merge = config.patch_size, config.merge_size
    if pixel_values.shape[1:] != (3, size, size) or not pixel_values.is_floating_point():
        raise ValueError(
            f"pixel_values must be normalised floats of shape (patches, 3, {size}, {size}), not "
            f"{pixel_values.dtype} {tuple(pixel_values.shape)}. moonvit3d.pack makes them."
        )
    if grid_thw.shape[1:] != (3,) or not grid_thw.shape[0] or grid_thw.is_floating_point():
        raise ValueError(f"grid_thw must be integers of shape (groups, 3), not {tuple(grid_thw.shape)}.")
    if torch.compiler.is_exporting():  # there are no values yet
        return

    grids = grid_thw.tolist()
    for t, h, w in grids:
        if not 1 <= t <= MAX_GROUP_FRAMES:
            raise ValueError(f"A group has 1 to {MAX_GROUP_FRAMES} frames, not {t}. Split it into several groups.")
        if min(h, w) < 1 or h % merge or w % merge:
            raise ValueError(f"A grid's rows and columns must be positive multiples of {merge}, not {h}x{w}.")
    if (patches := sum(t * h * w for t, h, w in grids)) != len(pixel_values):
        raise ValueError(f"grid_thw describes {patches} patches, but pixel_values has {len(pixel_values)}.")
