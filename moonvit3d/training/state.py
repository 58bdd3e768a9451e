"""The training checkpoint: one safetensors file with the trained weights, the optimizer and the step."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from moonvit3d._utils.checks import require_int
from moonvit3d._utils.tensor_files import load_tensors, save_tensors
from moonvit3d.config import VIDEO_LIMITS
from moonvit3d.errors import CheckpointError

FORMAT = "moonvit3d.training"
FORMAT_VERSION = 3
# What version 2 adds, with the values that version 1 implies.
LATER_SETTINGS = {"objective": "answers", "toggle_tokens": None, "toggle_every": None}
_REMEDY = "Restore it, or delete it to train from the start."
_ADAMW_STATE = ("step", "exp_avg", "exp_avg_sq")

Parameters = Mapping[str, nn.Parameter]


@dataclass(frozen=True)
class RunIdentity:
    """What a resumed run must share with its checkpoint.

    Attributes:
        settings: The options, and digests of the tower and the data file.
        contents: Digests of the media and of the language model or text encoder. Release 0.1.0 stored none.
        video_limits: The model's limits on a whole video. Release 0.1.0 applied none.
        method: The fields of the `Method` that it trains with. Empty before version 3.
    """

    settings: dict[str, Any]
    contents: dict[str, str]
    video_limits: dict[str, int | None]
    method: dict[str, bool]


def save_state(
    path: Path,
    step: int,
    run: RunIdentity,
    parameters: Parameters,
    optimizer: torch.optim.Optimizer,
    buffers: Mapping[str, Tensor],
) -> None:
    """Replace the checkpoint atomically.

    Args:
        path: The file.
        step: How many steps are done.
        run: Which run it belongs to.
        parameters: The trained parameters by name.
        optimizer: Their AdamW.
        buffers: Other state, by name.

    Raises:
        OSError: The file cannot be written.
    """
    tensors = {f"weights/{name}": parameter.data for name, parameter in parameters.items()} | dict(buffers)
    for name, parameter in parameters.items():
        tensors |= {f"{kind}/{name}": value for kind, value in optimizer.state.get(parameter, {}).items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "step": str(step)}
    save_tensors(path, tensors, metadata | {name: json.dumps(values) for name, values in vars(run).items()})


@dataclass(frozen=True)
class SavedState:
    """A checkpoint in memory: its file, the steps that are done, the run it belongs to, and its tensors."""

    path: Path
    step: int
    run: RunIdentity
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and check a checkpoint.

        Args:
            path: The file.

        Returns:
            Its content.

        Raises:
            CheckpointError: It is damaged, of another kind or of a later format version.
        """
        tensors, metadata = load_tensors(
            path, FORMAT, FORMAT_VERSION, kind="a training checkpoint", remedy=_REMEDY, error=CheckpointError
        )
        try:
            limits = json.loads(metadata.get("video_limits", "{}"))
            run = RunIdentity(
                settings={**LATER_SETTINGS, **json.loads(metadata["settings"])},
                contents={**json.loads(metadata.get("contents", "{}"))},
                video_limits={name: limits.get(name) for name in VIDEO_LIMITS},
                method={**json.loads(metadata.get("method", "{}"))},
            )
            return cls(path, require_int("step", int(metadata["step"])), run, tensors)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"{path}: has a damaged header ({error!r}). {_REMEDY}") from error

    def restore(
        self, run: RunIdentity, parameters: Parameters, optimizer: torch.optim.Optimizer, buffers: Mapping[str, Tensor]
    ) -> None:
        """Load the weights and the optimizer's state.

        Args:
            run: The run that resumes.
            parameters: Its trained parameters by name, in the optimizer's order.
            optimizer: Their AdamW.
            buffers: Its other state, which is filled in place.

        Raises:
            CheckpointError: The checkpoint belongs to another run, or its tensors do not fit.
        """
        self._check_run(run)
        self._check_tensors(parameters, buffers)

        for name, buffer in buffers.items():
            buffer.copy_(self.tensors[name])
        state = {}
        for number, (name, parameter) in enumerate(parameters.items()):
            parameter.detach().copy_(self.tensors[f"weights/{name}"])
            if f"step/{name}" in self.tensors:
                state[number] = {kind: self.tensors[f"{kind}/{name}"] for kind in _ADAMW_STATE}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _check_run(self, run: RunIdentity) -> None:
        if self.run.settings.keys() != run.settings.keys():
            raise CheckpointError(f"{self.path}: has a damaged header (its settings are not all there). {_REMEDY}")

        remedy = "Resume with the same, or use another output folder."
        for name, stored in self.run.settings.items():
            if run.settings[name] != stored:
                values = f"{stored!r}, not {run.settings[name]!r}"
                raise CheckpointError(f"{self.path}: belongs to a run with other {name} ({values}). {remedy}")
        for name, stored in self.run.contents.items():
            if run.contents.get(name) != stored:
                raise CheckpointError(f"{self.path}: belongs to a run with other {name.replace('_', ' ')}. {remedy}")

    def _check_tensors(self, parameters: Parameters, buffers: Mapping[str, Tensor]) -> None:
        expected = {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in buffers.items()}
        for name, parameter in parameters.items():
            has_state = f"step/{name}" in self.tensors  # a parameter that never had a gradient has none
            for kind in ("weights", *(_ADAMW_STATE if has_state else ())):
                expected[f"{kind}/{name}"] = (() if kind == "step" else tuple(parameter.shape), torch.float32)

        found = {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in self.tensors.items()}
        if wrong := [key for key in sorted(expected | found) if expected.get(key) != found.get(key)]:
            raise CheckpointError(f"{self.path}: is damaged, since {wrong[0]!r} does not fit the model. {_REMEDY}")
