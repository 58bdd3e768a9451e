"""What encoding an input will take, from the config and the file's metadata, and how fast this hardware is."""

import math
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from moonvit3d._utils.files import StrPath
from moonvit3d.architectures import ARCHITECTURES, is_architecture
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.media import Media, open_media
from moonvit3d.media.schedule import require_length
from moonvit3d.model.backends.int8 import Int8Linear
from moonvit3d.model.backends.selection import choose_backend
from moonvit3d.preprocess import InputPlan, cost, plan_input
from moonvit3d.sampling import Sampling, resolve_sampling, sampling_or_default

_FLOAT32_BYTES = 4
TYPICAL_EFFICIENCY = 0.8  # of `matmul_rate`, for a whole model


@dataclass(frozen=True, kw_only=True)
class Plan:
    frames: int
    groups: int
    tokens: int
    flops: int
    memory_bytes: int  # an estimate for `stream` in float32: weights and one batch, without Python and torch
    output_bytes: int  # what `encode` keeps on top of that, in float32
    fps: float | None  # None for an image, and with num_frames
    max_patches: int
    grid_hw: tuple[int, int]  # patch rows and columns of each frame
    is_upper_bound: bool  # where groups are skipped or split, the pixels decide the true figures


def plan(media: Media, source_or_config: StrPath | MoonViT3DConfig, sampling: Sampling | None = None) -> Plan:
    """Count frames, groups, tokens, FLOPs and bytes, without reading weights.

    Args:
        media: An image or a video.
        source_or_config: A hub id, a folder, a config, or the name of an architecture, such as "k2.5".
        sampling: Which frames to use, and how large.

    Returns:
        The figures. They are upper bounds where the pixels decide them.

    Raises:
        MediaError: The input cannot be read, is over a limit, or has no known length.
        CheckpointError: The model's config cannot be found or read.
    """
    sampling = sampling_or_default(sampling)
    with open_media(media) as source:
        require_length(source, "plan")
        if isinstance(source_or_config, MoonViT3DConfig):
            config = source_or_config
        elif is_architecture(source_or_config):
            config = read_config(source_or_config)
        else:
            checkpoint = open_checkpoint(source_or_config)
            config, sampling = checkpoint.config, sampling.over(checkpoint.sampling)
        sampling = resolve_sampling(sampling, config)
        return _summarise(plan_input(source, config, sampling), config, sampling)


def read_config(source: StrPath) -> MoonViT3DConfig:
    """The config of a hub id, a folder, or an architecture's name."""
    return ARCHITECTURES[str(source)] if is_architecture(source) else open_checkpoint(source).config


def _summarise(input_plan: InputPlan, config: MoonViT3DConfig, sampling: Sampling) -> Plan:
    frames, (_, _, rows, columns) = input_plan.schedule.samples or 0, input_plan.geometry
    grids = input_plan.grids()
    largest = max(map(math.prod, grids))
    flops = input_plan.flops(config, bool(sampling.frames_apart))
    if sampling.splits_groups:  # at worst every frame is a group, and each group runs the projector
        grids = Counter({(1, rows, columns): frames})
        flops += (frames - input_plan.grids().total()) * cost.projector_flops(config, rows, columns)
    tokens = grids.total() * config.count_tokens(rows, columns)
    capacity = cost.batch_patches("cpu")
    one_batch = cost.activation_elements(config, max(largest, min(capacity, frames * rows * columns)))
    return Plan(
        frames=frames,
        groups=grids.total(),
        tokens=tokens,
        flops=flops,
        memory_bytes=_FLOAT32_BYTES * (cost.weight_elements(config) + one_batch),
        output_bytes=_FLOAT32_BYTES * (tokens * config.token_size + grids.total() * config.vector_size),
        fps=input_plan.schedule.fps,
        max_patches=input_plan.max_patches,
        grid_hw=(rows, columns),
        is_upper_bound=sampling.content_aware and frames > 1,
    )


@cache
@torch.no_grad()
def matmul_rate(device: torch.device, dtype: torch.dtype, quantize: str | None) -> float:
    """FLOP/s of the MLP's first product, as the back end runs it: the practical limit of this hardware."""
    rows = 1024 if device.type == "cpu" else 16384
    x, weight = (torch.ones(size, 1152, device=device, dtype=dtype) for size in (rows, 4304))
    linear = nn.Linear(1152, 4304, bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    layer, seconds = Int8Linear(linear) if quantize else linear, []
    with choose_backend("auto" if device.type == "cpu" else "torch", device, dtype, head_size=72).linear_layers():
        for _ in range(4):
            start = time.perf_counter()
            layer(x)[0, 0].item()
            seconds.append(time.perf_counter() - start)
    return 2 * rows * 1152 * 4304 / statistics.median(seconds[1:])
