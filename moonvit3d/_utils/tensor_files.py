"""Reading and writing safetensors files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.files import StrPath, data_checksum, holds_checksum, utf8_path

_CHECKSUM = "checksum"


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """`safe_open` for any path. Its tensors are mapped from the file: copy those that are kept."""
    path.open("rb").close()  # safetensors reports a file that may not be read as absent
    with utf8_path(path) as alias, safe_open(alias, framework="pt") as file:
        yield file


def save_tensors(path: StrPath, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a file whole or not at all. Any metadata gets a checksum of itself and the tensors."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if metadata is not None:
        metadata = metadata | {_CHECKSUM: data_checksum(metadata, on_cpu)}
    with atomic_file(path) as staged:
        save_file(on_cpu, staged, metadata)


def load_tensors(
    path: Path, format_name: str, newest_version: int, *, kind: str, remedy: str, error: type[ValueError] = ValueError
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read and check one of our own files. Messages call it `kind`, and offer `remedy` if it is damaged."""
    try:
        with open_tensors(path) as file:
            metadata: dict[str, str] = file.metadata() or {}
            if metadata.get("format") != format_name:
                raise error(f"{path}: is not {kind}. Check the path.")
            check_format_version(metadata.get("format_version"), newest_version, path, error)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as cause:
        raise error(f"{path}: is truncated, damaged or not {kind} ({cause}). {remedy}") from cause

    if _CHECKSUM in metadata or holds_checksum(metadata):
        covered = {key: value for key, value in metadata.items() if key != _CHECKSUM}
        if metadata.get(_CHECKSUM) != data_checksum(covered, tensors):
            raise error(f"{path}: is damaged, since its checksum does not match. {remedy}")
    return tensors, metadata
