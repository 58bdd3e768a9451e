"""The files of SigLIP's text tower, which are fetched only when text is encoded or the model is saved."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from moonvit3d._utils.tensor_files import save_tensors
from moonvit3d.checkpoints.families.family import Tensors
from moonvit3d.checkpoints.families.inflated import convert_text_tower
from moonvit3d.checkpoints.files import CheckpointFiles, Json
from moonvit3d.checkpoints.shards import read_shard, read_tensors
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError

SUBFOLDER = "text"
_CALIBRATION = ("logit_scale", "logit_bias")
_CALIBRATION_FILE = "calibration.safetensors"
_SETTINGS_FILE = "tokenizer_config.json"
_OPTIONAL_TOKENIZER_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "special_tokens_map.json")


@dataclass(frozen=True)
class TextEncoderFiles:
    files: CheckpointFiles
    config: Json  # transformers' SiglipTextConfig
    in_subfolder: bool  # as `save` leaves it, rather than beside the vision tensors

    def tensors(self) -> Tensors:
        if self.in_subfolder:
            path = self.files.require(f"{SUBFOLDER}/model.safetensors")
            self.files.mapped[path] = path.stat()  # a save may have replaced it, and `require` has checked its checksum
            return read_shard(path, lambda name: True)
        return read_tensors(self.files, lambda name: name.startswith("text_model."))

    def read(self) -> tuple[MoonViT3DConfig, Tensor, Tensors]:
        """The blocks' config, the table of token embeddings, and the other tensors under our names. All are mapped."""
        theirs = self.tensors()
        try:
            return convert_text_tower(self.config, theirs)
        except (ValueError, KeyError, TypeError) as error:
            raise self.mismatch(error) from error

    def mismatch(self, error: Exception) -> CheckpointError:
        cause = " ".join(str(error).split())[:200]
        return CheckpointError(
            f"{self.files.source}: its text tensors are missing or do not fit its config ({cause}). Download it again."
        )

    def calibration(self) -> Tensors:
        """`logit_scale` and `logit_bias`. Empty for a folder that was saved without them."""
        if not self.in_subfolder:
            return read_tensors(self.files, lambda name: name in _CALIBRATION)
        path = self.find(_CALIBRATION_FILE)
        return read_shard(path, lambda name: name in _CALIBRATION) if path else {}

    def scale_and_bias(self) -> tuple[float, float]:
        """A text matches a picture with probability sigmoid(scale * cosine + bias)."""
        tensors = self.calibration()
        if len(tensors) < len(_CALIBRATION):
            raise CheckpointError(
                f"{self.files.source}: lacks SigLIP's logit scale and bias, which moonvit3d 0.1.0 did not save. "
                "Use the SigLIP checkpoint that it came from, or save that again with `moonvit3d extract`."
            )
        return tensors["logit_scale"].double().exp().item(), tensors["logit_bias"].item()

    def find(self, name: str) -> Path | None:
        return self.files.find(f"{SUBFOLDER}/{name}" if self.in_subfolder else name)

    def tokenizer_settings(self) -> Path:
        return self.files.require(f"{SUBFOLDER}/{_SETTINGS_FILE}" if self.in_subfolder else _SETTINGS_FILE)

    def tokenizer_files(self) -> list[Path]:
        """Local paths, all in one folder."""
        return [self.tokenizer_settings(), *filter(None, map(self.find, _OPTIONAL_TOKENIZER_FILES))]

    def save(self, checkpoint_folder: Path) -> None:
        folder = checkpoint_folder / SUBFOLDER
        folder.mkdir()
        for path in self.tokenizer_files():
            shutil.copyfile(path, folder / path.name)
        save_tensors(folder / "model.safetensors", self.tensors())
        save_tensors(folder / _CALIBRATION_FILE, self.calibration())  # even if empty: it replaces an earlier save's
