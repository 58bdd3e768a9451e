"""The training checkpoint. It identifies its run by content and not by paths, so the run's files may move."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moonvit3d._utils.checks import require_int
from moonvit3d._utils.tensor_files import load_tensors, save_tensors
from moonvit3d.checkpoints.families.family import TIME_TABLE, TIME_WEIGHT
from moonvit3d.config import TIME_GAIN, VIDEO_LIMITS, MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks

FORMAT = "moonvit3d.training"
FORMAT_VERSION = 4
# The settings that version 2 added, with the values that they have in a run of version 1.
_LATER_SETTINGS = {"objective": "answers", "toggle_tokens": None, "toggle_every": None}
_REMEDY = "Restore it, or delete it to train from the start."
_ADAMW_STATE = ("step", "exp_avg", "exp_avg_sq")
_FIXED_OPTIONS = ("lm", "batch_size", "merge", "seed")
_VALUES_PER_TENSOR = 251
_BLOCKS_PER_FILE, _BLOCK_BYTES = 16, 2**18  # files up to 4 MiB are read whole


@dataclass(frozen=True)
class RunIdentity:
    """What a resumed run must share with its checkpoint."""

    settings: dict[str, Any]  # the options, and digests of the tower and the data file
    contents: dict[str, str]  # digests of the media and the frozen model; empty in version 1
    video_limits: dict[str, int | None]  # the model's; version 1 applied none
    method: dict[str, bool]  # the config's `frames_apart` and `single_frames`


@dataclass(frozen=True)
class Checkpoint:
    """A run's state, and the file that keeps it. The optimizer holds the parameters in the same order."""

    path: Path
    run: RunIdentity
    parameters: dict[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    buffers: dict[str, Tensor]

    def save(self, step: int) -> None:
        """Replaces the file atomically."""
        tensors = self._weights_and_buffers()
        for name, parameter in self.parameters.items():
            tensors |= {f"{kind}/{name}": value for kind, value in self.optimizer.state.get(parameter, {}).items()}
        metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "step": str(step)}
        save_tensors(self.path, tensors, metadata | {name: json.dumps(each) for name, each in vars(self.run).items()})

    def restore(self) -> int:
        """Loads the file into the run's state, and gives the number of steps that are done."""
        step, run, tensors = read_checkpoint(self.path)
        self._check_run(run)
        self._check_tensors(tensors)
        for name, tensor in self._weights_and_buffers().items():
            tensor.copy_(tensors[name])
        stepped = {number: name for number, name in enumerate(self.parameters) if f"step/{name}" in tensors}
        state = {number: {kind: tensors[f"{kind}/{name}"] for kind in _ADAMW_STATE} for number, name in stepped.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        return step

    def _weights_and_buffers(self) -> dict[str, Tensor]:
        return {f"weights/{name}": parameter.detach() for name, parameter in self.parameters.items()} | self.buffers

    def _check_run(self, saved: RunIdentity) -> None:
        if saved.settings.keys() != self.run.settings.keys():
            raise CheckpointError(f"{self.path}: has a damaged header (its settings are not all there). {_REMEDY}")

        remedy = "Resume with the same, or use another output folder."
        for name, stored in saved.settings.items():
            if self.run.settings[name] != stored:
                values = f"{stored!r}, not {self.run.settings[name]!r}"
                raise CheckpointError(f"{self.path}: belongs to a run with other {name} ({values}). {remedy}")
        for name, stored in saved.contents.items():
            if self.run.contents.get(name) != stored:
                raise CheckpointError(f"{self.path}: belongs to a run with other {name.replace('_', ' ')}. {remedy}")

    def _check_tensors(self, tensors: dict[str, Tensor]) -> None:
        expected = {name: (tuple(each.shape), each.dtype) for name, each in self._weights_and_buffers().items()}
        for name, parameter in self.parameters.items():
            if f"step/{name}" in tensors:  # a parameter that never had a gradient has no optimizer state
                for kind in _ADAMW_STATE:
                    expected[f"{kind}/{name}"] = (() if kind == "step" else tuple(parameter.shape), torch.float32)

        found = {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
        if wrong := [key for key in sorted(expected | found) if expected.get(key) != found.get(key)]:
            raise CheckpointError(f"{self.path}: is damaged, since {wrong[0]!r} does not fit the model. {_REMEDY}")


def read_checkpoint(path: Path) -> tuple[int, RunIdentity, dict[str, Tensor]]:
    """The steps that are done, the run, and the tensors, all in today's format."""
    tensors, metadata = load_tensors(
        path, FORMAT, FORMAT_VERSION, kind="a training checkpoint", remedy=_REMEDY, error=CheckpointError
    )
    try:
        limits = json.loads(metadata.get("video_limits", "{}"))
        run = RunIdentity(
            settings={**_LATER_SETTINGS, **json.loads(metadata["settings"])},
            contents={**json.loads(metadata.get("contents", "{}"))},
            video_limits={name: limits.get(name) for name in VIDEO_LIMITS},
            method={**json.loads(metadata.get("method", "{}"))},
        )
        if int(metadata["format_version"]) < 4:
            run, tensors = _upgrade(run, tensors)
        return require_int("step", int(metadata["step"])), run, tensors
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{path}: has a damaged header ({error!r}). {_REMEDY}") from error


def _upgrade(run: RunIdentity, tensors: dict[str, Tensor]) -> tuple[RunIdentity, dict[str, Tensor]]:
    """Up to version 3, a run could use methods that are gone, always pooled groups, and held the time table itself."""
    settings = run.settings | {"sampling": Sampling.from_stored(run.settings["sampling"]).to_dict()}
    method = {"single_frames": False}
    if run.method:
        method["frames_apart"] = run.method["frames_apart"]
    elif settings["train"] != "head":  # before version 3, only a head was trained with the tower's own attention
        method["frames_apart"] = bool(settings["sampling"].get("frames_apart"))
    tensors = {key.replace(TIME_TABLE, TIME_WEIGHT): tensor for key, tensor in tensors.items()}
    if (key := f"weights/{TIME_WEIGHT}") in tensors:
        tensors[key] = tensors[key] / TIME_GAIN
    return replace(run, settings=settings, method=method), tensors


def identify_run(
    options: Options, config: MoonViT3DConfig, fingerprint: str, lines: object, media: Sequence[Path], **frozen: str
) -> RunIdentity:
    """Every rank must call this, since they share the reading of the media.

    `fingerprint` is that of the model that training starts from, `lines` are the samples' texts and base names, and
    `frozen` is the digest of the language model or text encoder.
    """
    settings = {name: getattr(options, name) for name in (*_FIXED_OPTIONS, *_LATER_SETTINGS)}
    settings |= {"train": options.trained_part, "learning_rate": options.head_learning_rate}
    settings["tower_learning_rate"] = options.tower_rate
    settings |= {"data": _json_digest(lines), "model": fingerprint, "sampling": options.sampling.to_dict()}
    method = {"frames_apart": config.frames_apart, "single_frames": config.single_frames}
    return RunIdentity(settings, {"media": _media_digest(media), **frozen}, config.video_limits, method)


def settle_sampling(options: Options, model: MoonViT3D, resumed: RunIdentity | None) -> Sampling:
    """The run's sampling. A tower is trained on joint groups by default. A resumed run goes on as it began."""
    given, model.tower.warns_of_order = options.sampling, False
    if resumed:
        model.config = replace(model.config, **resumed.video_limits | resumed.method)  # type: ignore[arg-type]
    elif options.train == "tower":
        given = given.over(Sampling(frames_apart=False))
    return given


def _json_digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    """Hashes only the size and evenly spaced blocks, so that long videos do not slow every start."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_PER_FILE)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()


def _media_digest(paths: Sequence[Path]) -> str:
    distinct, ranks = list(dict.fromkeys(paths)), Ranks()
    with ThreadPoolExecutor(4) as pool:
        digests = dict(zip(distinct, ranks.join_shares(pool.map(_file_digest, ranks.share(distinct))), strict=True))
    return _json_digest([digests[path] for path in paths])


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """Hashes a sample of every tensor, in bfloat16, so that it is quick and the same on a CPU and a GPU.

    Names and order do not count, since they change between versions of transformers.
    """
    samples = (p.detach().flatten()[:: p.numel() // _VALUES_PER_TENSOR + 1] for p in tensors)
    return _json_digest(sorted(_json_digest(values.to(torch.bfloat16).tolist()) for values in samples))
