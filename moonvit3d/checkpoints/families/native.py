"""The folder that `save_pretrained` writes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.tensor_files import open_tensors, save_tensors
from moonvit3d.checkpoints.families.family import TIME_TABLE, TIME_WEIGHT, Family, with_time_table
from moonvit3d.checkpoints.files import CheckpointFiles, Json, write_manifest
from moonvit3d.checkpoints.shards import read_tensors
from moonvit3d.checkpoints.text_encoder import TextEncoderFiles
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError

FORMAT_VERSION = 5
MODEL_TYPE, VLM_MODEL_TYPE = "moonvit3d", "moonvit3d_vlm"
VLM_DESCRIPTION = "video_lm.json"  # beside an encoder, it makes the folder a VLM of format 1
_FINGERPRINTED_RECORDS = ("trained_on_groups", "trained_with_reuse")  # config fields up to version 4


def read_config(raw: Json, files: CheckpointFiles | None = None) -> MoonViT3DConfig:
    """Versions 1 to 4 lack `frames_apart` and `single_frames`. They get the values that release 0.3 ran them with."""
    values = dict(raw["config"])
    if "frames_apart" in values:
        return MoonViT3DConfig.from_dict(values)
    trained_on_groups, learned_groups = values.pop("trained_on_groups", None), values.pop("learned_groups", None)
    values.pop("trained_with_reuse", None)
    config = MoonViT3DConfig.from_dict(values)
    if trained_on_groups is not None:
        return replace(config, frames_apart=not trained_on_groups)
    if learned_groups or config.time_embedding != "learned":
        return config

    description = files and files.find(VLM_DESCRIPTION)
    reads_groups = bool(files and description and not files.read_json(description).get("knows_only_frames"))
    # Versions 1 to 3 lack `learned_groups`. Their training was always joint, so any sign of training decides.
    if learned_groups is None and (reads_groups or config.projector == "prenorm_mlp" or _has_time_table(files)):
        return config
    return replace(config, frames_apart=True, single_frames=not reads_groups)


def _has_time_table(files: CheckpointFiles | None) -> bool:
    tables = read_tensors(files, lambda name: name == TIME_TABLE) if files else {}
    return any(table.any() for table in tables.values())


def fingerprinted_records(raw: Json) -> Json:
    """The fields that configs no longer have, but which are part of this folder's fingerprint."""
    return {name: raw["config"][name] for name in _FINGERPRINTED_RECORDS if raw["config"].get(name) is not None}


NATIVE = Family(
    read_config=lambda raw, _: read_config(raw),
    is_vision=lambda name: name.startswith(("tower.", "projector.", "vector_head.")),
    convert=lambda config, tensors: (config, tensors),
    their_name=lambda name: TIME_TABLE if name == TIME_WEIGHT else name,
)


def recognises(raw: Json) -> bool:
    """Third-party extracts may have the same model_type, but no format version."""
    return raw.get("model_type") in (MODEL_TYPE, VLM_MODEL_TYPE) and "format_version" in raw


def _is_our_weight_file(path: Path, for_vlm: bool) -> bool:
    try:
        with open_tensors(path) as file:
            names = file.keys()
        is_encoder = "tower.positions.space" in names and all(map(NATIVE.is_vision, names))
        return is_encoder or (for_vlm and "vision.tower.positions.space" in names)
    except (SafetensorError, OSError):
        return False


def check_save_folder(folder: StrPath, *, for_vlm: bool = False) -> None:
    """Refuse a folder that holds another model. It may hold other files, or an earlier save or a part of one."""
    folder = expand_home(folder)
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder}: is a file. Give a folder to save into.")
    if (config := folder / "config.json").exists():
        raw = CheckpointFiles(folder).read_json(config)
        is_free = recognises(raw) and (for_vlm or raw["model_type"] == MODEL_TYPE)
    else:
        is_free = all(_is_our_weight_file(path, for_vlm) for path in folder.glob("model.safetensors*"))
    if not is_free or ((folder / VLM_DESCRIPTION).exists() and not for_vlm):
        raise CheckpointError(f"{folder}: holds another model, which saving would overwrite. Choose a new folder.")


def save_checkpoint(
    folder: StrPath,
    config: MoonViT3DConfig,
    tensors: Mapping[str, Tensor],
    text_encoder_files: TextEncoderFiles | None,
    rounded_from: Mapping[str, str],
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
        save_tensors(staged / "model.safetensors", with_time_table(tensors))
        if text_encoder_files:
            text_encoder_files.save(staged)
        write_manifest(staged / "config.json", description, (path for path in staged.rglob("*") if path.is_file()))
