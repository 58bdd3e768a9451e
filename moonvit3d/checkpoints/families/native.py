"""The folder that `save_pretrained` writes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.tensor_files import open_tensors, save_tensors
from moonvit3d.checkpoints.families.family import Family
from moonvit3d.checkpoints.files import CheckpointFiles, Json
from moonvit3d.checkpoints.manifest import write_manifest
from moonvit3d.checkpoints.shards import read_shard
from moonvit3d.checkpoints.text_encoder import TextEncoderFiles
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError

FORMAT_VERSION = 4
MODEL_TYPE = "moonvit3d"
VLM_DESCRIPTION = "video_lm.json"  # there if the encoder was saved with a language model
TIME_TABLE = "tower.positions.time"


def with_learned_groups(config: MoonViT3DConfig, tensors: Mapping[str, Tensor]) -> MoonViT3DConfig:
    """Only training on joint groups moves a time table from zero."""
    return replace(config, learned_groups=True) if TIME_TABLE in tensors and tensors[TIME_TABLE].any() else config


def upgrade_config(config: MoonViT3DConfig, files: CheckpointFiles) -> MoonViT3DConfig:
    """Up to version 3, `learned_groups` was not stored, and a projector was trained on joint groups with no record."""
    if config.attends_jointly or config.trained_apart:
        return config
    description = files.find(VLM_DESCRIPTION, unknown_is_absent=True)
    if config.projector == "prenorm_mlp" or (description and not files.read_json(description).get("knows_only_frames")):
        return replace(config, learned_groups=True)
    if (weights := files.folder / "model.safetensors").is_file():  # otherwise it shows once they are fetched
        return with_learned_groups(config, read_shard(weights, lambda name: name == TIME_TABLE))
    return config


NATIVE = Family(
    read_config=lambda raw, _: MoonViT3DConfig.from_dict(raw["config"]),
    is_vision=lambda name: name.startswith(("tower.", "projector.", "vector_head.")),
    convert=lambda config, tensors: (with_learned_groups(config, tensors), tensors),
    their_name=lambda name: name,
)


def recognises(raw: Json) -> bool:
    return raw.get("model_type") == MODEL_TYPE and "format_version" in raw  # extracts may use the same model_type


def _is_our_weight_file(path: Path) -> bool:
    try:
        with open_tensors(path) as file:
            return "tower.positions.space" in file.keys() and all(map(NATIVE.is_vision, file.keys()))  # noqa: SIM118
    except (SafetensorError, OSError):
        return False


def check_save_folder(folder: StrPath, *, for_vlm: bool = False) -> None:
    """Refuses a folder that holds someone else's model. It may hold other things, or an earlier save or part of one."""
    folder = expand_home(folder)
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder}: is a file. Give a folder to save into.")
    if (config := folder / "config.json").exists():
        is_free = recognises(CheckpointFiles(folder).read_json(config))
    else:
        is_free = all(map(_is_our_weight_file, folder.glob("model.safetensors*")))
    if not is_free or ((folder / VLM_DESCRIPTION).exists() and not for_vlm):
        raise CheckpointError(f"{folder}: holds another model, which saving would overwrite. Choose a new folder.")


def save_checkpoint(
    folder: StrPath,
    config: MoonViT3DConfig,
    tensors: Mapping[str, Tensor],
    text_encoder_files: TextEncoderFiles | None,
    rounded_from: Mapping[str, str] | None = None,
) -> None:
    check_save_folder(folder)
    config = with_learned_groups(config, tensors)
    description = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "config": config.to_dict(),
        "text_config": None if text_encoder_files is None else text_encoder_files.config,
        **({"rounded_from": rounded_from} if rounded_from else {}),
    }
    with atomic_folder(folder) as staged:
        save_tensors(staged / "model.safetensors", tensors)
        if text_encoder_files:
            text_encoder_files.save(staged)
        write_manifest(staged / "config.json", description, (path for path in staged.rglob("*") if path.is_file()))
