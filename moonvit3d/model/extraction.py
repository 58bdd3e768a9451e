"""Copies the vision encoder out of a larger checkpoint."""

from pathlib import Path

from moonvit3d._utils.files import StrPath
from moonvit3d.checkpoints import check_save_folder, open_checkpoint, save_checkpoint
from moonvit3d.model.loading import read_strictly
from moonvit3d.model.moonvit import MoonViT3D


def extract_encoder(source: StrPath, folder: StrPath) -> None:
    """Like loading and then saving, but the tensors keep the dtype that they were stored in."""
    if Path(folder).resolve() == Path(source).resolve():
        raise ValueError(f"{folder}: the output would overwrite the source. Choose another folder.")
    check_save_folder(folder)
    checkpoint = open_checkpoint(source)
    _, config, stored = read_strictly(checkpoint, MoonViT3D)
    tensors = {name: tensor.clone() for name, tensor in stored.items()}
    save_checkpoint(folder, config, tensors, checkpoint.text_encoder_files, checkpoint.rounded_from)
