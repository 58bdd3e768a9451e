"""Which frames of an input are used, and how large."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Self

from moonvit3d._utils.checks import require_choice, require_int, require_number
from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig

RETIRED_OPTIONS = ("reuse_patches", "pool_time_first", "ignore_video_limits")  # files from before 0.4.0 hold them
_SWITCHES = ("keyframes_only", "skip_unchanged", "split_at_cuts", "split_at_motion")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Unset options come from the checkpoint. Images use only `max_patches` and `max_tokens`.

    Attributes:
        fps: Samples per second, by the clock.
        num_frames: Instead of `fps`, this many frames, evenly spaced from the first to the last.
        start_seconds: Where to begin, measured from the video's first frame.
        end_seconds: Where to stop.
        keyframes_only: Take only key frames, at their true times and at most `fps` of them a second. Far faster to
            decode, and misses whatever happens between them.
        max_patches: A soft ceiling on patches per frame or image.
        frames_per_group: How many frames attend to each other and are pooled, 1 to 4.
        max_tokens: A hard ceiling on tokens per input. Lowers the resolution, then the frame rate.
        skip_unchanged: Do not encode a group that shows the same as the last encoded one.
        split_at_cuts: Start a new group at each hard cut.
        split_at_motion: Start a new group at each frame that differs visibly from its group's first.
        frames_apart: Overrides the model's `config.frames_apart`, for inference only. With True each frame attends
            only to itself, and with False the frames of a group attend jointly.
    """

    fps: float | None = None
    num_frames: int | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None
    keyframes_only: bool = False
    max_patches: int | None = None
    frames_per_group: int | None = None
    max_tokens: int | None = None
    skip_unchanged: bool = False
    split_at_cuts: bool = False
    split_at_motion: bool = False
    frames_apart: bool | None = None

    def __post_init__(self) -> None:
        # Stored as plain Python numbers: NumPy's cannot be written to metadata.
        for name, value in self.to_dict().items():
            if name in (*_SWITCHES, "frames_apart"):
                require_choice(name, value, (True, False))
                value = bool(value)
            elif name in ("fps", "start_seconds", "end_seconds"):
                value = require_number(name, value, allow_zero=name == "start_seconds")
            else:
                value = require_int(name, value, high=MAX_GROUP_FRAMES if name == "frames_per_group" else None)
            object.__setattr__(self, name, value)
        if self.fps is not None and self.num_frames is not None:
            raise ValueError("Set fps or num_frames, not both.")
        if self.end_seconds is not None and self.end_seconds <= (self.start_seconds or 0):
            raise ValueError(
                f"end_seconds ({self.end_seconds:g}) must be after start_seconds ({self.start_seconds:g})."
            )
        if self.max_tokens is not None and self.splits_groups:
            option = "split_at_cuts" if self.split_at_cuts else "split_at_motion"
            raise ValueError(f"max_tokens={self.max_tokens} cannot be combined with {option}=True, which adds groups.")

    @property
    def splits_groups(self) -> bool:
        """Whether any frame may begin a group."""
        return self.split_at_cuts or self.split_at_motion

    @property
    def content_aware(self) -> bool:
        """Whether the groups depend on the pixels, and so cannot be known in advance."""
        return self.skip_unchanged or self.splits_groups

    def over(self, base: "Sampling") -> Self:
        """These options, with those of `base` wherever they are unset and do not conflict."""
        overruled = ["fps", "num_frames"] if self.fps or self.num_frames else []
        overruled += ["split_at_cuts", "split_at_motion"] if self.max_tokens else []
        overruled += ["max_tokens"] if self.splits_groups else []
        kept = {name: value for name, value in base.to_dict().items() if name not in overruled}
        return type(self)(**kept | self.to_dict())

    @classmethod
    def from_stored(cls, options: Mapping[str, Any]) -> Self:
        """Invert `to_dict`, as any release wrote it."""
        return cls(**{name: value for name, value in options.items() if name not in RETIRED_OPTIONS})

    def to_dict(self) -> dict[str, Any]:
        """The options that are set."""
        defaults = dict.fromkeys(_SWITCHES, False)
        return {name: value for name, value in asdict(self).items() if value is not defaults.get(name)}

    def __repr__(self) -> str:
        return f"Sampling({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def sampling_or_default(sampling: Sampling | None) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise ValueError(f"sampling must be a Sampling, such as Sampling(fps=2), not {sampling!r}.")
    return sampling or Sampling()


def shows_single_frames(sampling: Sampling, config: MoonViT3DConfig) -> bool:
    """Whether the tokens are for a language model that reads single frames, and groups were not asked for."""
    wants_groups = sampling.frames_per_group is not None or (config.frames_apart and sampling.frames_apart is False)
    return config.single_frames and config.projector != "none" and not wants_groups


def resolve_sampling(sampling: Sampling | None, config: MoonViT3DConfig) -> Sampling:
    """Fill in from the config what the caller left unset. The result's `frames_apart` is always set.

    For a language model that reads single frames, only near-identical frames are pooled.
    """
    sampling = sampling_or_default(sampling)
    trained = math.prod(config.position_table_size)
    is_released = config.single_frames and config.vector_head_size is None and config.max_frame_patches == trained
    if is_released and (sampling.max_patches or trained) < trained // 2:
        _warn_once_of_few_patches(trained)
    defaults = Sampling(num_frames=config.num_frames, frames_apart=config.frames_apart)
    return sampling.over(replace(defaults, split_at_motion=shows_single_frames(sampling, config)))


@cache
def _warn_once_of_few_patches(trained: int) -> None:
    warnings.warn(
        f"max_patches is under half of the {trained} patches that this tower was trained on, and SigLIP's features "
        f"collapse there. Use at least {trained // 2}, and save time with fewer frames instead.",
        stacklevel=4,
    )


def search_sampling(sampling: Sampling | None, config: MoonViT3DConfig) -> Sampling:
    """The sampling for a job that finds moments, such as indexing.

    With `config.single_frames`, each frame that has changed is a group of its own, unless an option asks for groups.
    """
    sampling = sampling_or_default(sampling)
    if config.num_frames:  # a recording is longer than a training clip
        sampling = sampling.over(Sampling(fps=config.fps))
    wants_groups = (
        sampling.frames_per_group or sampling.splits_groups or (config.frames_apart and sampling.frames_apart is False)
    )
    if config.single_frames and not wants_groups:
        sampling = replace(sampling, frames_per_group=1, skip_unchanged=True)
    return resolve_sampling(sampling, config)


def record_training(config: MoonViT3DConfig, sampling: Sampling, *, saw_groups: bool) -> MoonViT3DConfig:
    """A config that runs the model as it was trained. `frames_apart` is recorded only if training saw groups."""
    record: dict[str, Any] = {"frames_per_group": sampling.frames_per_group or config.frames_per_group}
    if sampling.fps or sampling.num_frames:
        record |= {"fps": sampling.fps or config.fps, "num_frames": sampling.num_frames}
    if sampling.max_patches:
        record |= dict.fromkeys(("max_frame_patches", "max_image_patches"), sampling.max_patches)
    config = replace(config, **record)
    return config.with_method(sampling.frames_apart, single_frames=False) if saw_groups else config
