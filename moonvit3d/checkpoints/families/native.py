"""The folder that `save_pretrained` writes."""

import json
from collections.abc import Mapping

from torch import Tensor

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.paths import StrPath, expand_home
from moonvit3d._utils.tensor_files import save_tensors
from moonvit3d.checkpoints.families.family import Family
from moonvit3d.checkpoints.files import CheckpointFiles, Json
from moonvit3d.checkpoints.text_encoder import TextEncoderFiles
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError

FORMAT_VERSION = 1
MODEL_TYPE = "moonvit3d"
VLM_DESCRIPTION = "video_lm.json"  # there if the encoder was saved with a language model

NATIVE = Family(
    read_config=lambda raw, _: MoonViT3DConfig.from_dict(raw["config"]),
    is_vision=lambda name: name.startswith(("tower.", "projector.", "vector_head.")),
    convert=lambda config, tensors: (config, tensors),
    their_name=lambda name: name,
)


def recognises(raw: Json) -> bool:
    return raw.get("model_type") == MODEL_TYPE and "format_version" in raw  # extracts may use the same model_type


def check_save_folder(folder: StrPath, *, for_vlm: bool = False) -> None:
    """A folder may be new, hold other things, or hold an earlier save. It may not hold someone else's model."""
    folder = expand_home(folder)
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder}: is a file. Give a folder to save into.")
    config = folder / "config.json"
    taken = config.exists() or any(folder.glob("model.safetensors*"))
    ours = config.exists() and recognises(CheckpointFiles(folder).read_json(config))
    if (taken and not ours) or ((folder / VLM_DESCRIPTION).exists() and not for_vlm):
        raise CheckpointError(f"{folder}: holds another model, which saving would overwrite. Choose a new folder.")


def save_checkpoint(
    folder: StrPath,
    config: MoonViT3DConfig,
    tensors: Mapping[str, Tensor],
    text_encoder_files: TextEncoderFiles | None,
    rounded_from: Mapping[str, str] | None = None,
) -> None:
    check_save_folder(folder)
    description = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "config": config.to_dict(),
        "text_config": None if text_encoder_files is None else text_encoder_files.config,
        **({"rounded_from": rounded_from} if rounded_from else {}),
    }
    with atomic_folder(folder) as staged:
        (staged / "config.json").write_text(json.dumps(description, indent=2) + "\n")
        save_tensors(staged / "model.safetensors", tensors)
        if text_encoder_files:
            text_encoder_files.save(staged)
