"""MoonViT-3D, the vision encoder of Kimi K2.5."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moonvit3d.config import MoonViT3DConfig as MoonViT3DConfig
    from moonvit3d.errors import CheckpointError as CheckpointError
    from moonvit3d.errors import MediaError as MediaError
    from moonvit3d.errors import MediaWarning as MediaWarning
    from moonvit3d.inference.dataset import embed_dataset as embed_dataset
    from moonvit3d.inference.embedding import Embedding as Embedding
    from moonvit3d.inference.encoder import Encoder as Encoder
    from moonvit3d.inference.planning import plan as plan
    from moonvit3d.media import Clip as Clip
    from moonvit3d.media import read_frames as read_frames
    from moonvit3d.model import MoonViT3D as MoonViT3D
    from moonvit3d.preprocess import pack as pack
    from moonvit3d.sampling import Sampling as Sampling

__version__ = "0.4.0"

# Imported on first use, so that `moonvit3d --help` does not wait for torch.
_MODULES = {
    "CheckpointError": "errors",
    "Clip": "media",
    "Embedding": "inference.embedding",
    "Encoder": "inference.encoder",
    "MediaError": "errors",
    "MediaWarning": "errors",
    "MoonViT3D": "model",
    "MoonViT3DConfig": "config",
    "Sampling": "sampling",
    "embed_dataset": "inference.dataset",
    "pack": "preprocess",
    "plan": "inference.planning",
    "read_frames": "media",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'moonvit3d' has no attribute {name!r}")
    return getattr(import_module(f"moonvit3d.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
