"""The architecture and its preprocessing. Model families differ only by these values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, get_args, get_origin

from moonvit3d._utils.checks import require_choice, require_int, require_number, require_template

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
MAX_GROUP_FRAMES = 4
VIDEO_LIMITS = ("max_video_patches", "max_video_frames")
# These say how a model is run, not which model it is, so its fingerprint leaves them out.
UNFINGERPRINTED = (*VIDEO_LIMITS, "frames_apart", "single_frames")
# A learned time table learns this many times faster than the other weights. A power of two, so scaling is exact.
TIME_GAIN = 512
Grid = tuple[int, int, int]  # frames, patch rows, patch columns


@dataclass(frozen=True, kw_only=True)
class Chessboard:
    """The background of transparent pixels.

    Attributes:
        square_pixels: The side of a square.
        top_left: The grey level of the top left square.
        other: The grey level of its neighbours.
        after_resize: Whether it is drawn after resizing, rather than before.
    """

    square_pixels: int = 8
    top_left: int = 255
    other: int = 180
    after_resize: bool = True


@dataclass(frozen=True, kw_only=True)
class MoonViT3DConfig:
    """The architecture and its preprocessing. The defaults are Kimi K2.5's.

    Attributes:
        hidden_size: The tower's width.
        intermediate_size: The width inside a block's MLP.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The heads of each block.
        qkv_size: Heads x head size, where that is not `hidden_size`.
        patch_size: The side of a patch, in pixels.
        norm: The kind of the tower's norms.
        norm_eps: Their epsilon.
        bias: Whether the linear layers have biases.
        position_table_size: The rows and columns of the learned position embedding.
        position_interpolation: How that is resized to a grid.
        time_embedding: What is added to each frame of a group.
        rope_theta: The base of 2D RoPE, or None for no RoPE.
        merge_size: A token is this many patches square.
        projector: What maps merged patches to the language model's width.
        projector_eps: The epsilon of its norm.
        text_hidden_size: The language model's width.
        vector_pooling: How a group becomes one vector.
        vector_head_size: The output width of a trained linear map on that vector and the group's motion, or None.
        frames_apart: Whether each frame attends only to itself, instead of jointly with the rest of its group.
        single_frames: Whether a language model or a search is given single frames instead of pooled groups, because
            the model never learned to read those.
        text_template: The caption that training made from each label, with `{}` for the label, or None.
        resize: "pad" shrinks to the patch limit and pads to whole tokens. "round_up" resizes a second time instead of
            padding. "stretch" scales to the limit and rounds each side.
        resample: Pillow's filter.
        crop_pixels: A frame is resized that much larger, then cropped at the right and bottom.
        image_mean: Subtracted from RGB values of 0 to 1.
        image_std: Then divides them.
        chessboard: The background of transparent pixels, or None for white.
        max_image_patches: The patch limit of an image.
        max_frame_patches: The patch limit of a video frame.
        max_side_patches: The patch limit of one side.
        frames_per_group: How many frames are pooled into one group, 1 to 4.
        fps: The default sampling rate.
        num_frames: For a model that was trained on a fixed number of frames, the default that replaces `fps`.
        max_video_patches: The patch limit of a whole video, which its sampled frames share, or None.
        max_video_frames: The most frames that are sampled from a video, or None.

    Raises:
        ValueError: A value is out of range, or the sizes do not fit each other.
    """

    # Tower
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_hidden_layers: int = 27
    num_attention_heads: int = 16
    qkv_size: int | None = None
    patch_size: int = 14
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = 1e-5
    bias: bool = True

    # Positions
    position_table_size: tuple[int, int] = (64, 64)
    position_interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    time_embedding: Literal["sinusoid", "learned", "none"] = "sinusoid"
    rope_theta: float | None = 10000.0

    # Outputs
    merge_size: int = 2
    projector: Literal["prenorm_mlp", "mlp_postnorm", "joined_norm_mlp", "linear", "none"] = "prenorm_mlp"
    projector_eps: float = 1e-5
    text_hidden_size: int = 7168
    vector_pooling: Literal["mean", "attention"] = "mean"
    vector_head_size: int | None = None
    text_template: str | None = None

    # Method
    frames_apart: bool = False
    single_frames: bool = False

    # Preprocessing
    resize: Literal["pad", "round_up", "stretch"] = "pad"
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    crop_pixels: int = 0
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    chessboard: Chessboard | None = None
    max_image_patches: int = 16384
    max_frame_patches: int = 4096
    max_side_patches: int = 512
    frames_per_group: int = 4
    fps: float = 2.0
    num_frames: int | None = None
    max_video_patches: int | None = None
    max_video_frames: int | None = None

    def __post_init__(self) -> None:
        for each in fields(self):
            name, kind, value = each.name, each.type, getattr(self, each.name)
            if get_origin(kind) is Literal:
                require_choice(name, value, get_args(kind))
            elif kind is int or (kind == int | None and value is not None):
                value = require_int(name, value, low=0 if name == "crop_pixels" else 1)
            elif kind is float or (kind == float | None and value is not None):
                value = require_number(name, value)
            elif kind is bool:
                require_choice(name, value, (True, False))
                value = bool(value)
            elif get_origin(kind) is tuple:
                if not isinstance(value, tuple | list) or len(value) != len(get_args(kind)):
                    raise ValueError(f"{name} must hold {len(get_args(kind))} numbers, not {value!r}.")
                if name == "position_table_size":
                    value = tuple(require_int(name, item) for item in value)
                else:
                    value = tuple(require_number(name, item, allow_zero=name == "image_mean") for item in value)
            object.__setattr__(self, name, value)  # one spelling per value, so that equal configs hash alike

        require_int("frames_per_group", self.frames_per_group, high=MAX_GROUP_FRAMES)
        if (self.qkv_size or self.hidden_size) % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide qkv_size, or hidden_size where that is unset.")
        if self.vector_pooling == "attention" and self.hidden_size % self.num_attention_heads:
            raise ValueError("For attention pooling, num_attention_heads must divide hidden_size.")
        if self.text_template is not None:
            require_template(self.text_template)
        if self.rope_theta is not None and self.head_size % 4:
            raise ValueError(f"2D RoPE needs a head size that is a multiple of 4, not {self.head_size}.")
        if self.time_embedding == "sinusoid" and self.hidden_size % 2:
            raise ValueError(f"The time sinusoid needs an even hidden_size, not {self.hidden_size}.")

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return (self.qkv_size or self.hidden_size) // self.num_attention_heads

    @property
    def merged_size(self) -> int:
        """The width of one merge window's patches side by side."""
        return self.hidden_size * self.merge_size**2

    @property
    def token_size(self) -> int:
        """The width of an output token."""
        return self.merged_size if self.projector == "none" else self.text_hidden_size

    @property
    def vector_size(self) -> int:
        """The width of an output vector."""
        return self.vector_head_size or self.hidden_size

    @property
    def video_limits(self) -> dict[str, int | None]:
        """The limits on a whole video, by field name."""
        return {name: getattr(self, name) for name in VIDEO_LIMITS}

    def with_method(self, frames_apart: bool | None, single_frames: bool | None = None) -> Self:
        """With a loader's options, where None keeps a value. Asking for joint attention turns `single_frames` off."""
        if single_frames is None:
            single_frames = self.single_frames and frames_apart in (None, True)
        frames_apart = self.frames_apart if frames_apart is None else frames_apart
        return replace(self, frames_apart=frames_apart, single_frames=single_frames)

    def count_tokens(self, rows: int, columns: int) -> int:
        """The tokens of a group whose frames have this many patches, however many frames it has."""
        return rows * columns // self.merge_size**2

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. An absent field gets its default, and an unknown one raises a TypeError."""
        chessboard = values.get("chessboard")
        return cls(**{**values, "chessboard": chessboard and Chessboard(**chessboard)})


def require_config(config: object) -> None:
    if not isinstance(config, MoonViT3DConfig):
        raise ValueError(f"config must be a MoonViT3DConfig, such as encoder.config, not {type(config).__name__}.")


@dataclass(frozen=True)
class ModelIdentity:
    """Two models are the same if their fingerprints are. `source` is None for weights that are saved nowhere."""

    fingerprint: str
    source: str | None = None
    revision: str | None = None
    quantize: str | None = None

    def __str__(self) -> str:
        return f"{self.source or 'an unsaved model'} ({self.fingerprint[:12]})"
