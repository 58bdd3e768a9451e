"""Time and memory against the number of frames."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from moonvit3d._utils.checks import require_choice
from moonvit3d.benchmark.isolation import peak_memory_bytes, reset_peak_memory, run_isolated
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.checkpoints.families.architectures import ARCHITECTURES
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.planning import Plan, plan
from moonvit3d.inference.speed import TYPICAL_EFFICIENCY
from moonvit3d.media import Clip
from moonvit3d.media.source import check_size
from moonvit3d.model import MoonViT3D
from moonvit3d.model.backends.int8 import check_int8
from moonvit3d.model.backends.selection import BACKENDS
from moonvit3d.model.placement import resolve_device, resolve_dtype
from moonvit3d.sampling import Sampling

_REPEAT_SECONDS, _MAX_REPEATS = 3.0, 7  # a point is repeated until it has taken this long
_STARTUP_SECONDS = 10.0  # importing torch and building the model, per point


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model and a frame size to measure. The other fields are the options of `Encoder.from_pretrained`.

    Raises:
        ValueError: The size or an option is invalid.
    """

    model: str  # a hub id, a folder, or the name of an architecture to build with random weights
    width: int
    height: int
    device: str | None = None
    dtype: str | None = None
    backend: str = "auto"
    quantize: str | None = None
    keep_output: bool = False  # `encode` instead of `stream`

    def __post_init__(self) -> None:
        check_size("--size", self.width, self.height)
        require_choice("backend", self.backend, BACKENDS)
        require_choice("quantize", self.quantize, (None, "int8"))
        if self.quantize:
            check_int8(*self.placement, self.backend)

    @property
    def random_weights(self) -> bool:
        return self.model in ARCHITECTURES

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        device = resolve_device(self.device or ("cpu" if self.quantize else None))
        return device, resolve_dtype(self.dtype, device)

    @cached_property
    def config(self) -> MoonViT3DConfig:
        return ARCHITECTURES[self.model] if self.random_weights else open_checkpoint(self.model).config

    @property
    def sampling(self) -> Sampling:
        """Frames keep the size that was asked for, whatever the checkpoint's own limit."""
        patch = self.config.patch_size
        return Sampling(max_patches=max(1, self.width // patch) * max(1, self.height // patch))

    def clip(self, frames: int) -> Clip:
        """Repeat one frame of noise without copies, so that the input takes no memory.

        Args:
            frames: How many.

        Returns:
            The clip.
        """
        noise = np.random.default_rng(0).integers(0, 256, (self.height, self.width, 3), dtype=np.uint8)
        return Clip(np.broadcast_to(noise, (frames, *noise.shape)), fps=2)

    def plan(self, frames: int) -> Plan:
        """Count the work without loading weights.

        Args:
            frames: The clip's length.

        Returns:
            Its plan.
        """
        return plan(self.clip(frames), self.config, self.sampling)

    def load(self) -> Encoder:
        """Load the model, or build it with random weights.

        Returns:
            Its encoder.

        Raises:
            CheckpointError: The model cannot be loaded.
        """
        device, dtype = self.placement
        if not self.random_weights:
            return Encoder.from_pretrained(
                self.model, device=device, dtype=dtype, backend=self.backend, quantize=self.quantize
            )
        model = MoonViT3D(self.config, backend=self.backend).to(device, dtype).eval()
        if self.quantize:
            model._quantize()
        return Encoder(model)


@dataclass(frozen=True)
class Timing:
    """The measurements of one frame count."""

    seconds: list[float]  # one per repeat
    peak_memory_bytes: int  # resident, after loading; on a GPU, what torch allocated there


def time_repeatedly(work: Callable[[], object], device: torch.device) -> Timing:
    """Repeat a call for a few seconds.

    Args:
        work: Must end by reading its result back, so that the device has finished.
        device: Whose memory is measured.

    Returns:
        Each repeat's time, and the peak memory.
    """
    on_gpu = device.type == "cuda"
    torch.cuda.reset_peak_memory_stats(device) if on_gpu else reset_peak_memory()
    seconds: list[float] = []
    while sum(seconds) < _REPEAT_SECONDS and len(seconds) < _MAX_REPEATS:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return Timing(seconds, torch.cuda.max_memory_allocated(device) if on_gpu else peak_memory_bytes())


def _measure(workload: Workload, frames: int) -> Timing:
    encoder, sampling = workload.load(), workload.sampling

    def work(clip: Clip) -> None:
        if workload.keep_output:
            encoder.encode(clip, sampling)
        else:
            for _ in encoder.stream(clip, sampling):
                pass

    device = encoder.model.device
    work(workload.clip(1 if device.type == "cpu" else min(frames, 256)))  # a GPU compiles its kernels now
    return time_repeatedly(partial(work, workload.clip(frames)), device)


def describe(planned: Plan, timing: Timing | None) -> dict[str, Any]:
    """Make one row of the results.

    Args:
        planned: The work that was done.
        timing: None for an out-of-memory run.

    Returns:
        The counts, with the median time and the rates if there is a timing.
    """
    row = {"frames": planned.frames, "groups": planned.groups, "tokens": planned.tokens, "flops": planned.flops}
    if timing is None:
        return row | {"out_of_memory": True}
    seconds = statistics.median(timing.seconds)
    return row | {
        "out_of_memory": False,
        "seconds": seconds,
        "all_seconds": timing.seconds,
        "frames_per_second": planned.frames / seconds,
        "flops_per_second": planned.flops / seconds,
        "peak_memory_bytes": timing.peak_memory_bytes,
    }


def measure_points(
    workload: Workload, frame_counts: Sequence[int], memory_limit_bytes: int
) -> Iterator[dict[str, Any]]:
    """Measure each frame count in its own process. An out-of-memory run is recorded, and the rest continue.

    Args:
        workload: What to run.
        frame_counts: The clip lengths.
        memory_limit_bytes: For each process.

    Returns:
        One row from `describe` for each, as it finishes.

    Raises:
        ChildProcessError: A process died of another cause.
    """
    for frames in frame_counts:
        yield describe(workload.plan(frames), run_isolated(partial(_measure, workload, frames), memory_limit_bytes))


def expected_seconds(workload: Workload, frame_counts: Sequence[int], rate: float) -> list[float]:
    """Estimate how long the benchmark takes, without downloads.

    Args:
        workload: What to run.
        frame_counts: The clip lengths.
        rate: The device's matrix-multiply FLOPs per second.

    Returns:
        The seconds for each frame count.
    """
    once = [workload.plan(frames).flops / (TYPICAL_EFFICIENCY * rate) for frames in frame_counts]
    return [_STARTUP_SECONDS + repeated_seconds(seconds) for seconds in once]


def repeated_seconds(once: float) -> float:
    """How long `time_repeatedly` takes over work of this many seconds."""
    return max(once, min(_REPEAT_SECONDS, _MAX_REPEATS * once))
