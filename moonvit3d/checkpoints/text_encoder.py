"""The files of SigLIP's text tower, which are fetched only when text is encoded or the model is saved."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from moonvit3d._utils.tensor_files import save_tensors
from moonvit3d.checkpoints.families.family import Tensors
from moonvit3d.checkpoints.files import CheckpointFiles, Json
from moonvit3d.checkpoints.shards import read_shard, read_tensors

SUBFOLDER = "text"
_PREFIX = "text_model."
_OPTIONAL_TOKENIZER_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "special_tokens_map.json")


@dataclass(frozen=True)
class TextEncoderFiles:
    files: CheckpointFiles
    config: Json  # transformers' SiglipTextConfig
    in_subfolder: bool  # as `save` leaves it, rather than beside the vision tensors

    def tensors(self) -> Tensors:
        if self.in_subfolder:
            return read_shard(self.files.require(f"{SUBFOLDER}/model.safetensors"), lambda name: True)
        return read_tensors(self.files, lambda name: name.startswith(_PREFIX))

    def tokenizer_files(self) -> list[Path]:
        """Local paths, all in one folder."""
        prefix = f"{SUBFOLDER}/" if self.in_subfolder else ""
        optional = [self.files.find(prefix + name, unknown_is_absent=True) for name in _OPTIONAL_TOKENIZER_FILES]
        return [self.files.require(prefix + "tokenizer_config.json"), *filter(None, optional)]

    def save(self, checkpoint_folder: Path) -> None:
        folder = checkpoint_folder / SUBFOLDER
        folder.mkdir()
        for path in self.tokenizer_files():
            shutil.copyfile(path, folder / path.name)
        save_tensors(folder / "model.safetensors", self.tensors())
