"""The model and the sampling of an index. All of its vectors are made with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from moonvit3d.config import ModelIdentity, MoonViT3DConfig
from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling, search_sampling


@dataclass(frozen=True)
class Settings:
    model: ModelIdentity
    sampling: Sampling
    width: int

    def match(self, other: "Settings") -> bool:
        """Where the model was loaded from does not matter."""
        ours, theirs = ((each.model.fingerprint, each.model.quantize, each.sampling) for each in (self, other))
        return ours == theirs

    def __str__(self) -> str:
        return f"{self.model}{f' in {self.model.quantize}' if self.model.quantize else ''} with {self.sampling}"


def sampling_of_new_index(given: Sampling, model: MoonViT3D) -> Sampling:
    return search_sampling(given, model)


def sampling_of_version_1(stored: Mapping[str, Any]) -> Sampling:
    """Files that are added to such an index are embedded as its first ones were."""
    return Sampling(**stored, frames_apart=False, reuse_patches=False, pool_time_first=True, ignore_video_limits=True)


def check_given_sampling(
    folder: Path, given: Sampling, stored: Sampling, read_config: Callable[[], MoonViT3DConfig]
) -> None:
    """An index keeps its sampling. An option may be given again, or may spell out one of the checkpoint's defaults."""
    for name, value in given.to_dict().items():
        if value != getattr(stored, name) and value != _with_defaults(stored, read_config())[name]:
            raise ValueError(
                f"{folder}: was built with {stored}, and this run has {name}={value!r}. "
                "Leave that option out, or use another folder."
            )


def _with_defaults(sampling: Sampling, config: MoonViT3DConfig) -> dict[str, Any]:
    """An unset option has the value of the config's field of the same name, with these exceptions."""
    defaults = {
        **config.to_dict(),
        **sampling.method._asdict(),
        "start_seconds": 0,
        "fps": None if sampling.num_frames else config.fps,
        "max_patches": config.max_frame_patches if config.max_frame_patches == config.max_image_patches else None,
    }
    values = {field.name: getattr(sampling, field.name) for field in fields(sampling)}
    return {name: defaults.get(name) if value is None else value for name, value in values.items()}
