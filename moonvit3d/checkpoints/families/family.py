"""What the converters share: tensor names that can be traced back to the checkpoint, and joining q, k and v."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moonvit3d.checkpoints.files import Json
from moonvit3d.config import TIME_GAIN, MoonViT3DConfig

Tensors = dict[str, Tensor]
TIME_TABLE, TIME_WEIGHT = "tower.positions.time", "tower.positions.time_weight"


def with_time_table(tensors: Mapping[str, Tensor]) -> Tensors:
    """Files and fingerprints hold the time table itself, where a model holds the weight that it is scaled from."""
    stored = dict(tensors)
    if TIME_WEIGHT in stored:
        stored[TIME_TABLE] = stored.pop(TIME_WEIGHT) * TIME_GAIN
    return stored


def with_time_weight(tensors: Mapping[str, Tensor]) -> Tensors:
    """The inverse of `with_time_table`."""
    held = dict(tensors)
    if TIME_TABLE in held:
        table = held.pop(TIME_TABLE)
        held[TIME_WEIGHT] = table.to(torch.promote_types(table.dtype, torch.float32)) / TIME_GAIN
    return held


class Renaming:
    """Pairs of (their prefix, our prefix), where `*` is a layer number. The first match counts."""

    def __init__(self, *pairs: tuple[str, str]) -> None:
        self._pairs = pairs

    def to_ours(self, name: str) -> str:
        return self._translate(name, self._pairs)

    def to_theirs(self, name: str) -> str:
        return self._translate(name, ((ours, theirs) for theirs, ours in self._pairs))

    @staticmethod
    def _translate(name: str, pairs: Iterable[tuple[str, str]]) -> str:
        for source, target in pairs:
            if match := re.match(re.escape(source).replace(r"\*", r"(\d+)") + r"(?=\.|$)", name):
                return target.replace("*", "".join(match.groups())) + name[match.end() :]
        return name


@dataclass(frozen=True)
class Family:
    """One way of storing a model. The functions are pure, and raise ValueError for what they cannot take."""

    read_config: Callable[[Json, Json], MoonViT3DConfig]  # from config.json and preprocessor_config.json
    is_vision: Callable[[str], bool]
    convert: Callable[[MoonViT3DConfig, Tensors], tuple[MoonViT3DConfig, Tensors]]
    their_name: Callable[[str], str]  # for messages


def fuse_qkv(tensors: Tensors, their_name: Callable[[str], str]) -> Tensors:
    """Join `wqkv.q.weight`, `wqkv.k.weight` and `wqkv.v.weight` into `wqkv.weight`, and so for the biases."""
    fused = {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*\.wqkv)\.[qkv]\.(weight|bias)", name)):
            fused[name] = tensor
            continue
        parts = [f"{match[1]}.{part}.{match[2]}" for part in "qkv"]
        if absent := [part for part in parts if part not in tensors]:
            raise ValueError(f"the tensor {their_name(absent[0])} is missing")
        if len({tensors[part].shape for part in parts}) > 1:
            shapes = ", ".join(f"{their_name(part)} {tuple(tensors[part].shape)}" for part in parts)
            raise ValueError(f"q, k and v differ in shape: {shapes}")
        if name == parts[0]:
            fused[f"{match[1]}.{match[2]}"] = torch.cat([tensors[part] for part in parts])
    return fused


def expect(values: Json, key: str, *supported: object) -> None:
    """Refuse a setting that would change the arithmetic in a way that the model does not have."""
    if values.get(key) is not None and values[key] not in supported:
        raise ValueError(f"{key} is {values[key]!r}, and only {' or '.join(map(repr, supported))} is supported")
