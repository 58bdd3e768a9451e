"""The architecture and its preprocessing. Model families differ only by these values."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self, get_args, get_origin

from moonvit3d._utils.validation import require_choice, require_int, require_number

MAX_GROUP_FRAMES = 4
Grid = tuple[int, int, int]  # frames, patch rows, patch columns


@dataclass(frozen=True, kw_only=True)
class Chessboard:
    """What shows through transparent pixels, as grey levels."""

    square_pixels: int = 8
    top_left: int = 255
    other: int = 180
    after_resize: bool = True


@dataclass(frozen=True, kw_only=True)
class MoonViT3DConfig:
    """The defaults are Kimi K2.5's."""

    # Tower
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_hidden_layers: int = 27
    num_attention_heads: int = 16
    qkv_size: int | None = None  # heads x head size, where that is not hidden_size
    patch_size: int = 14
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = 1e-5
    bias: bool = True

    # Positions
    position_table_size: tuple[int, int] = (64, 64)  # rows, columns
    position_interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    time_embedding: Literal["sinusoid", "learned", "none"] = "sinusoid"
    rope_theta: float | None = 10000.0  # None: no RoPE

    # Outputs
    merge_size: int = 2
    projector: Literal["prenorm_mlp", "mlp_postnorm", "linear", "none"] = "prenorm_mlp"
    projector_eps: float = 1e-5
    text_hidden_size: int = 7168
    vector_pooling: Literal["mean", "attention"] = "mean"

    # Preprocessing
    resize: Literal["pad", "stretch"] = "pad"  # shrink to the limit and pad; or scale to it and round each side
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    crop_pixels: int = 0  # resized that much larger, then cut from the right and bottom
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    chessboard: Chessboard | None = None  # None: transparency shows white
    max_image_patches: int = 16384
    max_frame_patches: int = 4096
    max_side_patches: int = 512
    frames_per_group: int = 4
    fps: float = 2.0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if get_origin(field.type) is Literal:
                require_choice(name, value, get_args(field.type))
            elif field.type is int or (field.type == int | None and value is not None):
                value = require_int(name, value, low=0 if name == "crop_pixels" else 1)
            elif field.type is float or (field.type == float | None and value is not None):
                value = require_number(name, value)
            elif get_origin(field.type) is tuple:
                if not isinstance(value, tuple | list) or len(value) != len(get_args(field.type)):
                    raise ValueError(f"{name} must hold {len(get_args(field.type))} numbers, not {value!r}.")
                if name == "position_table_size":
                    value = tuple(require_int(name, item) for item in value)
                else:
                    value = tuple(require_number(name, item, allow_zero=name == "image_mean") for item in value)
            object.__setattr__(self, name, value)  # one spelling per value, so that equal configs hash alike

        require_int("frames_per_group", self.frames_per_group, high=MAX_GROUP_FRAMES)
        if (self.qkv_size or self.hidden_size) % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide qkv_size, or hidden_size where that is unset.")
        if self.rope_theta is not None and self.head_size % 4:
            raise ValueError(f"2D RoPE needs a head size that is a multiple of 4, not {self.head_size}.")
        if self.time_embedding == "sinusoid" and self.hidden_size % 2:
            raise ValueError(f"The time sinusoid needs an even hidden_size, not {self.hidden_size}.")

    @property
    def head_size(self) -> int:
        return (self.qkv_size or self.hidden_size) // self.num_attention_heads

    @property
    def merged_size(self) -> int:
        """The width of one merge window's patches side by side."""
        return self.hidden_size * self.merge_size**2

    @property
    def token_size(self) -> int:
        return self.merged_size if self.projector == "none" else self.text_hidden_size

    def count_tokens(self, rows: int, columns: int) -> int:
        """The tokens that one group gives, whatever its number of frames."""
        return rows * columns // self.merge_size**2

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        chessboard = values.get("chessboard")
        return cls(**{**values, "chessboard": chessboard and Chessboard(**chessboard)})
