"""Which frames of an input are used, and how large."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from moonvit3d._utils.validation import require_choice, require_int, require_number
from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig

_SWITCHES = ("skip_unchanged", "split_at_cuts", "split_at_motion", "pool_time_first", "ignore_video_limits")


class Method(NamedTuple):
    """How a group becomes features and a vector. `Sampling` describes the fields."""

    frames_apart: bool = False
    reuse_patches: bool = False
    pool_time_first: bool = False


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What is unset comes from the checkpoint. Images use only `max_patches` and `max_tokens`.

    Attributes:
        fps: Samples per second, by the clock.
        num_frames: Instead of `fps`, this many frames, evenly spaced from the first to the last.
        start_seconds: Where to begin, measured from the video's first frame.
        end_seconds: Where to stop.
        max_patches: A soft ceiling on patches per frame or image.
        frames_per_group: How many frames attend to each other and are pooled, 1 to 4.
        max_tokens: A hard ceiling on tokens per input. Lowers the resolution, then the frame rate.
        skip_unchanged: Do not encode a group that shows the same as the last encoded one.
        split_at_cuts: Start a new group at each hard cut.
        split_at_motion: Start a new group at each frame that differs visibly from its group's first.
        frames_apart: Each frame attends only to itself, and a group still gives one vector. Unset, it is as the
            model was trained for retrieval. Without such a record, it is on for search jobs with an attention pool
            and a tower that never learned groups, and off elsewhere.
        reuse_patches: Compute once a patch that repeats one of an earlier frame in its group. Approximate.
            Unset, it is on only for search jobs: as the model was trained, or else where `frames_apart` is.
        pool_time_first: Average a group's features over time before an attention pool, instead of pooling each
            frame. It gives worse vectors, and is how those in version 1 files were made.
        ignore_video_limits: Disregard the checkpoint's limits on a whole video, which only Kimi K3 sets.
    """

    fps: float | None = None
    num_frames: int | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None
    max_patches: int | None = None
    frames_per_group: int | None = None
    max_tokens: int | None = None
    skip_unchanged: bool = False
    split_at_cuts: bool = False
    split_at_motion: bool = False
    frames_apart: bool | None = None
    reuse_patches: bool | None = None
    pool_time_first: bool = False
    ignore_video_limits: bool = False

    def __post_init__(self) -> None:
        # Stored as plain Python numbers: NumPy's cannot be written to metadata.
        for name, value in self.to_dict().items():
            if name in (*_SWITCHES, *Method._fields):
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
            option, cause = ("split_at_cuts", "cut") if self.split_at_cuts else ("split_at_motion", "movement")
            raise ValueError(f"max_tokens cannot hold with {option}, since every {cause} adds a group. Drop one.")

    @property
    def splits_groups(self) -> bool:
        """Whether any frame may begin a group."""
        return self.split_at_cuts or self.split_at_motion

    @property
    def content_aware(self) -> bool:
        """Whether the groups depend on the pixels, and so cannot be known in advance."""
        return self.skip_unchanged or self.splits_groups

    @property
    def method(self) -> Method:
        return Method(bool(self.frames_apart), bool(self.reuse_patches), self.pool_time_first)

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


def sampling_as_trained(sampling: Sampling | None, config: MoonViT3DConfig) -> Sampling:
    """A model that was trained with frames apart is run that way, unless the sampling says otherwise."""
    sampling = sampling_or_default(sampling)
    return replace(sampling, frames_apart=True) if config.trained_apart and sampling.frames_apart is None else sampling
