"""Which frames of an input are used, how large, and by which method."""

from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

from moonvit3d._utils.checks import require_choice, require_int, require_number
from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig

_SWITCHES = (
    "keyframes_only",
    "skip_unchanged",
    "split_at_cuts",
    "split_at_motion",
    "pool_time_first",
    "ignore_video_limits",
)


class Method(NamedTuple):
    """How a group becomes features and a vector. `Sampling` describes the fields."""

    frames_apart: bool = False
    reuse_patches: bool = False
    pool_time_first: bool = False

    def __str__(self) -> str:
        extras = {" and patch reuse": self.reuse_patches, " and pool_time_first": self.pool_time_first}
        return ("per-frame" if self.frames_apart else "joint") + " attention" + "".join(filter(extras.get, extras))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What is unset comes from the checkpoint. Images use only `max_patches` and `max_tokens`.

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
        frames_apart: Each frame attends only to itself, and a group still gives one vector. Unset, it is on for a
            tower that never learned from groups. False asks for joint attention.
        reuse_patches: Compute once a patch that repeats one of an earlier frame in its group. It can move a frame's
            vector as far as cosine 0.81. Unset, it is on only for a model that was trained with it.
        pool_time_first: Average a group's features over time before an attention pool, instead of pooling each
            frame. It gives worse vectors, and is how those in version 1 files were made.
        ignore_video_limits: Disregard the checkpoint's limits on a whole video, which only Kimi K3 sets.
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


class ConfiguredModel(Protocol):
    """What `resolve_sampling` reads of a `MoonViT3D`, whose weights may have been trained since its config was made."""

    @property
    def config(self) -> MoonViT3DConfig: ...
    @property
    def attends_jointly(self) -> bool: ...


def resolve_sampling(sampling: Sampling | None, model: ConfiguredModel | MoonViT3DConfig) -> Sampling:
    """The one rule for how a model runs: as it was trained, wherever the caller does not say otherwise.

    The result's `method` is the one to run, store and compare.
    """
    sampling, config = sampling_or_default(sampling), model if isinstance(model, MoonViT3DConfig) else model.config
    # `pool_time_first` reproduces version 1 files, which were made with joint attention.
    is_per_frame = config.trained_apart or not (model.attends_jointly or sampling.pool_time_first)
    if sampling.frames_apart is None and is_per_frame:
        sampling = replace(sampling, frames_apart=True)
    is_as_trained = sampling.method.frames_apart == config.trained_apart
    if sampling.reuse_patches is None and config.trained_with_reuse and is_as_trained:
        sampling = replace(sampling, reuse_patches=True)
    if sampling.fps is None and sampling.num_frames is None:
        sampling = replace(sampling, num_frames=config.num_frames)
    return sampling


def search_sampling(sampling: Sampling | None, model: ConfiguredModel | MoonViT3DConfig) -> Sampling:
    """The frames for a job that finds moments: for a per-frame tower, one group for each frame that has changed.

    An option that concerns groups keeps them, and so does a model that was trained on them.
    """
    sampling, config = sampling_or_default(sampling), model if isinstance(model, MoonViT3DConfig) else model.config
    if config.num_frames and not (sampling.fps or sampling.num_frames):  # a recording is longer than a training clip
        sampling = replace(sampling, fps=config.fps)
    sampling = resolve_sampling(sampling, model)
    wants_groups = sampling.frames_per_group or sampling.splits_groups or config.trained_on_groups is not None
    if wants_groups or sampling.method != Method(frames_apart=True):
        return sampling
    return replace(sampling, frames_per_group=1, skip_unchanged=True)


def record_training(config: MoonViT3DConfig, sampling: Sampling, *, saw_groups: bool) -> MoonViT3DConfig:
    """Makes the way that a model is trained, with its method resolved, the way that it runs.

    Without `saw_groups` it saw only single frames, which say nothing of the method.
    """
    record: dict[str, Any] = {"frames_per_group": sampling.frames_per_group or config.frames_per_group}
    if sampling.fps or sampling.num_frames:
        record |= {"fps": sampling.fps or config.fps, "num_frames": sampling.num_frames}
    if sampling.max_patches:
        record |= dict.fromkeys(("max_frame_patches", "max_image_patches"), sampling.max_patches)
    if saw_groups:
        frames_apart, reuse_patches, _ = sampling.method
        record |= {"trained_on_groups": not frames_apart, "trained_with_reuse": reuse_patches}
    return replace(config, **record)
