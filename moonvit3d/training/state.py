"""The training checkpoint: one safetensors file with the trained weights, the optimizer and the step."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from moonvit3d._utils.tensor_files import save_tensors
from moonvit3d._utils.validation import check_format_version
from moonvit3d.errors import CheckpointError

FORMAT = "moonvit3d.training"
FORMAT_VERSION = 1

Parameters = Mapping[str, nn.Parameter]


def save_state(
    path: Path, step: int, settings: Mapping[str, Any], parameters: Parameters, optimizer: torch.optim.Optimizer
) -> None:
    tensors = {f"weights/{name}": parameter.data for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        tensors |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "step": str(step),
        "settings": json.dumps(settings),
    }
    save_tensors(path, tensors, metadata)


def load_state(
    path: Path, settings: Mapping[str, Any], parameters: Parameters, optimizer: torch.optim.Optimizer
) -> int:
    """Restores the weights and the optimizer, and gives the number of steps that are done."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{path}: is damaged ({error}). Delete it to train from the start.") from error
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{path}: is not a training checkpoint. Use another output folder.")
    check_format_version(metadata.get("format_version"), FORMAT_VERSION, path, CheckpointError)
    for name, stored in json.loads(metadata["settings"]).items():
        if settings[name] != stored:
            raise CheckpointError(
                f"{path}: belongs to a run with other {name} ({stored!r}, not {settings[name]!r}). "
                "Resume with the same, or use another output folder."
            )

    state: dict[int, dict[str, torch.Tensor]] = {}
    numbers = {name: number for number, name in enumerate(parameters)}
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "weights":
            parameters[name].detach().copy_(tensor)
        else:
            state.setdefault(numbers[name], {})[kind] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(metadata["step"])
