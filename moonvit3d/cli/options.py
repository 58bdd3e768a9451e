"""Options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Option

import moonvit3d
from moonvit3d.architectures import ARCHITECTURES
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling

SOME_FILES_FAILED = 3  # an exit status

ModelOrArchitecture = Annotated[
    str, Option("--model", help=f"A hub id, a folder, or with no download one of: {', '.join(ARCHITECTURES)}.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. Default: a GPU if there is one.")]
Dtype = Annotated[
    str | None,
    Option(help="Such as float32 or bfloat16. Default: the fastest precision that keeps the results; embed is exact."),
]
SearchModel = Annotated[str, Option(help="Chooses the frames of a long video for SmolVLM; none spreads them evenly.")]
FramesApart = Annotated[
    bool | None, Option(help="Per-frame attention instead of joint attention. Default: the model's.")
]


def _sampling(
    fps: Annotated[float | None, Option(help="Samples per second. Default: the model's.")] = None,
    num_frames: Annotated[int | None, Option(help="Instead of --fps, this many frames, evenly spaced.")] = None,
    start_seconds: Annotated[float | None, Option(help="Where in the video to begin.")] = None,
    end_seconds: Annotated[float | None, Option(help="Where in the video to stop.")] = None,
    keyframes_only: Annotated[
        bool, Option("--keyframes-only", help="Decode only key frames: fast, and misses more.")
    ] = False,
    max_patches: Annotated[int | None, Option(help="Soft ceiling on patches per frame or image.")] = None,
    frames_per_group: Annotated[int | None, Option(help="Frames that are pooled together, 1 to 4.")] = None,
    max_tokens: Annotated[int | None, Option(help="Fit each input into this many tokens.")] = None,
    skip_unchanged: Annotated[bool, Option("--skip-unchanged", help="Skip groups that show nothing new.")] = False,
    split_at_cuts: Annotated[bool, Option("--split-at-cuts", help="Start a new group at each hard cut.")] = False,
    split_at_motion: Annotated[bool, Option("--split-at-motion", help="Pool only near-identical frames.")] = False,
    frames_apart: FramesApart = None,
) -> Sampling:
    return Sampling(**locals())


def sampling_flags(sampling: Sampling) -> list[str]:
    """The flags that give this sampling."""
    options = {name.replace("_", "-"): value for name, value in sampling.to_dict().items()}
    return [
        f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name}={value}"
        for name, value in options.items()
    ]


def search_model_or_none(name: str) -> str | None:
    return None if name.lower() == "none" else name


def media_or_embedding(path: str) -> "str | moonvit3d.Embedding":
    return moonvit3d.Embedding.load(path) if path.lower().endswith(".safetensors") else path


@dataclass(frozen=True)
class Loading:
    """How to load an encoder."""

    model: Annotated[str, Option(help="A hub id or a folder.")] = DEFAULT_MODEL
    device: Device = None
    dtype: Dtype = None
    backend: Annotated[str, Option(help="auto, cpu, triton or torch.")] = "auto"
    quantize: Annotated[str | None, Option(help="int8: faster on an x86-64 CPU, and approximate.")] = None
    decoder: Annotated[str, Option(help="pyav or decord.")] = "pyav"
    workers: Annotated[
        int | None, Option(help="Threads that open, decode and resize. Default: as many as torch uses, up to 8.")
    ] = None

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    @property
    def fastest_options(self) -> dict[str, Any]:
        """Unless a precision was given, these choose the fastest one that keeps the model's results."""
        return self.options | {"quantize": self.quantize or "auto"}

    def load(self, *, fastest: bool = False) -> "moonvit3d.Encoder":
        return moonvit3d.Encoder.from_pretrained(self.model, **self.fastest_options if fastest else self.options)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each parameter whose type is a dataclass into its options, and gathers them again for the call."""
    own = inspect.signature(command).parameters.values()
    builders: dict[str, Any] = {
        p.name: _sampling if p.annotation is Sampling else p.annotation for p in own if is_dataclass(p.annotation)
    }
    taken = {p.name for p in own}  # a command's own option replaces a group's of that name
    members = {
        name: {key: p for key, p in inspect.signature(builder).parameters.items() if key not in taken}
        for name, builder in builders.items()
    }

    @wraps(command)
    def gathered(**options: Any) -> None:
        groups = {name: build(**{key: options.pop(key) for key in members[name]}) for name, build in builders.items()}
        command(**options, **groups)

    spread = [p for p in own if p.name not in builders] + [p for group in members.values() for p in group.values()]
    keyword_only = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in spread]
    gathered.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return gathered
