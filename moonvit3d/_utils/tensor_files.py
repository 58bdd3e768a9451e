"""Writing safetensors files."""

from collections.abc import Mapping

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.paths import StrPath


def save_tensors(path: StrPath, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Whole or not at all. A full disk is an OSError, as for any other file."""
    try:
        with atomic_file(path) as staged:
            save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, staged, metadata)
    except SafetensorError as error:
        raise OSError(f"{path}: cannot be written ({error}). Check that the disk has room.") from error
