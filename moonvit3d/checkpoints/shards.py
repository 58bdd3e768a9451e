"""Reads chosen tensors, touching only the safetensors files that hold them."""

import sys
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from moonvit3d._utils.tensor_files import open_tensors
from moonvit3d.checkpoints.files import CheckpointFiles, conversion_error, refuse_gguf
from moonvit3d.errors import CheckpointError

INDEX = "model.safetensors.index.json"
_MAX_UNINDEXED_DOWNLOADS = 4  # an extract has one or two files; more would be a whole language model


def _shard_names(files: CheckpointFiles, wanted: Callable[[str], bool]) -> list[str]:
    if "model.safetensors" in files.checksums:  # our own folder, where a training checkpoint may lie beside it
        return ["model.safetensors"]
    if files.find(INDEX) or INDEX in (names := files.names()):  # the hub may list an index, and fail to serve it
        weight_map = files.read_json(index := files.require(INDEX)).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise CheckpointError(f"{index}: has no weight_map of file names. Download it again.")
        return sorted({shard for name, shard in weight_map.items() if wanted(name)})
    shards = [name for name in names if name.endswith(".safetensors")]
    if not shards and any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in names):
        raise CheckpointError(
            f"{files.source}: has only pickle weights, which can run code when loaded. Convert them to safetensors."
        )
    if not shards:
        refuse_gguf(files.source, names)
        files.require("model.safetensors")  # says whether it is absent or out of reach
    if files.on_hub and len(shards) > _MAX_UNINDEXED_DOWNLOADS:
        raise CheckpointError(
            f"{files.source}: has {len(shards)} weight files and no index to say which are needed. "
            "Download the vision files and config.json to a folder, and pass that."
        )
    return shards


def read_shard(path: Path, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    try:
        with open_tensors(path) as shard:
            if (shard.metadata() or {}).get("format") == "mlx":
                raise conversion_error(path, "an MLX")
            mapped = {name: shard.get_tensor(name) for name in shard.keys() if wanted(name)}  # noqa: SIM118
            # Windows cannot replace a file that is mapped, so a model could not be saved where it was loaded from.
            return {name: tensor.clone() for name, tensor in mapped.items()} if sys.platform == "win32" else mapped
    except SafetensorError as error:
        raise CheckpointError(f"{path}: is truncated or not safetensors ({error}). Fetch or copy it again.") from error


def read_tensors(files: CheckpointFiles, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """The tensors with these names, still mapped from their files. Only the shards that hold them are fetched."""
    tensors: dict[str, Tensor] = {}
    for path in [files.require(name) for name in _shard_names(files, wanted)]:
        files.require_unchanged(path)
        shard = read_shard(path, wanted)
        if twice := shard.keys() & tensors.keys():
            raise CheckpointError(f"{path}: holds {min(twice)}, and so does another file. Remove the stale one.")
        tensors |= shard
    return tensors
