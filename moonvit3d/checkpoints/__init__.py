"""Finds a checkpoint's files and turns any supported family into (config, tensors)."""

from moonvit3d.checkpoints.checkpoint import Checkpoint, open_checkpoint
from moonvit3d.checkpoints.families.native import check_save_folder, save_checkpoint
from moonvit3d.checkpoints.files import CheckpointFiles, write_manifest
from moonvit3d.checkpoints.shards import read_tensors
from moonvit3d.checkpoints.text_encoder import TextEncoderFiles

__all__ = [
    "Checkpoint",
    "CheckpointFiles",
    "TextEncoderFiles",
    "check_save_folder",
    "open_checkpoint",
    "read_tensors",
    "save_checkpoint",
    "write_manifest",
]
