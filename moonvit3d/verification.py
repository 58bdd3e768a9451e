"""Checks a model on this machine: our float32 reference against transformers, and each back end against that reference.

Each block is given the expected input, so that its error is its own and the first wrong block can be named.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from moonvit3d._utils.checks import require_int
from moonvit3d._utils.files import StrPath
from moonvit3d.architectures import ARCHITECTURES, is_architecture
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.checkpoints.original import Original, Outputs, load_original
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.media import Clip, Pixels, read_frames
from moonvit3d.model import MoonViT3D
from moonvit3d.model.backends.cpu import CpuBackend, cpu_limitation
from moonvit3d.model.backends.int8 import Int8Linear, check_int8, quantize_blocks
from moonvit3d.model.backends.primitives import has_bfloat16
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.backends.selection import choose_backend, gpu_candidates
from moonvit3d.model.backends.triton import TritonBackend
from moonvit3d.model.layout import Sequences
from moonvit3d.model.loading import resolve_device, resolve_dtype, resolve_running
from moonvit3d.preprocess.packing import Packed, PackInput, pack_each
from moonvit3d.sampling import Sampling

Step = Callable[[Any, Tensor, Sequences], Tensor]  # runs one block, as `Backend.run_block` does
# The relative error of one rounding. int8 has 127 levels on each side of zero.
_ROUNDING = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8, "int8": 2**-7}
_ROUNDINGS_PER_BLOCK = 16  # of weights and of intermediate results
_PIXEL_TOLERANCE = math.sqrt(4 / 12)  # in grey levels: two resizers round twice each, and a rounding's variance is 1/12


class Check(NamedTuple):
    kind: str  # such as "blocks" or "gradients"
    where: str  # such as "block 3"
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


@dataclass
class Result:
    """One comparison: with transformers, or of one back end in one precision."""

    name: str
    checks: list[Check] = field(default_factory=list)
    seconds: float | None = None
    picked_by: list[str] = field(default_factory=list)  # the "auto" options that choose this back end and precision
    skipped: str | None = None
    exception: str | None = None

    @property
    def failure(self) -> str | None:
        first = next((check for check in self.checks if not check.passed), None)
        return f"first difference: {first.where}" if first else self.exception


class _Setting(NamedTuple):
    device: torch.device
    precision: str
    backend: type[Backend]

    @property
    def dtype(self) -> torch.dtype:
        return resolve_dtype("float32" if self.precision == "int8" else self.precision, self.device)

    def make_backend(self) -> Backend:
        if issubclass(self.backend, TritonBackend):
            return self.backend(self.device, self.dtype)
        return CpuBackend(self.dtype) if self.backend is CpuBackend else Backend()


def verify(
    source: StrPath, file: StrPath | None = None, *, device: str | None = None, max_patches: int = 256
) -> Iterator[Result]:
    """Run every comparison that this machine allows.

    Args:
        source: A hub id, a folder, or the name of an architecture, which gets random weights.
        file: An image or a video. By default an image and a clip are made.
        device: Check only this device. By default the CPU, and a GPU if there is one.
        max_patches: The size of a frame in the model. Preprocessing is compared at the checkpoint's own size.

    Yields:
        The comparison with transformers, and then one result for each back end and precision.

    Raises:
        CheckpointError: The checkpoint cannot be loaded.
        MediaError: The file cannot be read.
    """
    require_int("max_patches", max_patches)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [resolve_device(each) for each in ([device] if device else ["cpu", accelerator]) if each]
    checkpoint = None if is_architecture(source) else open_checkpoint(source)
    config = checkpoint.config if checkpoint else ARCHITECTURES[str(source)]
    inputs = _make_inputs(config, file)
    model = MoonViT3D.from_pretrained(source, device="cpu") if checkpoint else MoonViT3D(config).eval()

    result = Result("torch, float32, cpu, against transformers")
    try:
        original = load_original(checkpoint) if checkpoint else "random weights have no checkpoint to compare with."
        if isinstance(original, str):
            result.skipped = original
        else:
            _compare_with_original(result, model, original, inputs, max_patches)
        del original
    except Exception as error:
        result.exception = f"{type(error).__name__}: {error}"
    yield result

    reference = _Reference(model, _pack(inputs, model.config, max_patches))
    for each in devices:
        for setting in _settings(each, model.config):
            yield reference.check(setting)


def _make_inputs(config: MoonViT3DConfig, file: StrPath | None) -> list[Pixels]:
    """The frames, (T, H, W, 3), of an image and of a clip whose last group is short. An image file gives no clip."""
    count = config.frames_per_group + max(1, config.frames_per_group // 2)
    if file is None:  # large enough that K2.5 shrinks them, and no multiple of a patch
        return [_texture(1, 2203, 1711), _texture(count, 1283, 719)]
    frames = [Image.fromarray(frame.pixels) for frame in read_frames(file, Sampling(num_frames=count))]
    clip = np.stack([np.asarray(frame.resize(frames[0].size)) for frame in frames])  # a video can change its size
    return [clip[:1], clip] if len(clip) > 1 else [clip]


def _texture(frames: int, width: int, height: int) -> Pixels:
    """Noise with detail at every scale, so that a wrong filter shows at any size. It drifts from frame to frame."""
    generator, size = np.random.default_rng(frames), (width + 16 * frames, height)
    layers = (generator.integers(0, 64, (height // cell, width // cell, 3), np.uint8) for cell in (2, 8, 32, 256))
    resized = [np.asarray(Image.fromarray(layer).resize(size)) for layer in layers]
    picture = np.sum(resized, axis=0, dtype=np.uint16).clip(0, 255).astype(np.uint8)
    return np.stack([picture[:, 16 * frame : 16 * frame + width] for frame in range(frames)])


def _pack(inputs: list[Pixels], config: MoonViT3DConfig, max_patches: int | None) -> Packed:
    media = [inputs[0][0], *(Clip(frames, fps=config.fps) for frames in inputs[1:])]
    return pack_each([PackInput(each, Sampling(max_patches=max_patches)) for each in media], config)


@torch.no_grad()
def _compare_with_original(
    result: Result, model: MoonViT3D, original: Original, inputs: list[Pixels], max_patches: int
) -> None:
    config, is_2d = model.config, model.config.resize == "stretch"
    if is_2d:  # transformers takes only a square image, and only at the trained size
        side = min(inputs[0].shape[1:3])
        inputs = [inputs[0][:, :side, :side]]
    ours, (patches, grid_thw) = _pack(inputs, config, None), original.preprocess(inputs)
    levels = math.inf
    if torch.equal(ours.grid_thw, grid_thw):
        difference = (ours.pixel_values - patches) * 255 * torch.tensor(config.image_std)[:, None, None]
        levels = max(each.square().mean().sqrt().item() for each in difference.split(grid_thw.prod(1).tolist()))
    result.checks.append(Check("pixels", "preprocessing", levels, _PIXEL_TOLERANCE))

    # A wrong eps can move the tokens less than rounding does, so the values themselves are compared.
    norms = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.LayerNorm)]
    for (name, norm), theirs in zip(norms, original.norms(), strict=True):
        result.checks.append(Check("eps", f"eps of {name}", abs(norm.eps / theirs.eps - 1), 0.0))

    batch = ours if is_2d else _pack(inputs, config, max_patches)
    reference = _Reference(model, batch, original.run(batch.pixel_values, batch.grid_thw))
    reference.compare(result, model, Backend(), "float32")


def _settings(device: torch.device, config: MoonViT3DConfig) -> Iterator[_Setting]:
    if device.type != "cpu":
        has_narrow = resolve_dtype(None, device) == torch.bfloat16 or device.type != "cuda"
        for precision in ("float32", "float16", *(["bfloat16"] if has_narrow else [])):
            kernels = gpu_candidates(device, resolve_dtype(precision, device)) if device.type == "cuda" else []
            yield _Setting(device, precision, Backend)
            yield from (_Setting(device, precision, backend) for backend in kernels)
        return
    backends = [Backend] if cpu_limitation(device, torch.float32, config.head_size) else [Backend, CpuBackend]
    for precision, backend in product(("float32", *(["bfloat16"] if has_bfloat16() else []), "int8"), backends):
        yield _Setting(device, precision, backend)


def _picked_by(setting: _Setting, config: MoonViT3DConfig) -> Iterator[str]:
    """Loading with no options is exact on a CPU. The commands also pass `quantize="auto"`."""
    for option, asked in (('backend="auto"', None), ('quantize="auto"', "auto")):
        device, dtype, quantize = resolve_running(lambda: config, setting.device, None, "auto", asked)
        is_same = (dtype, quantize == "int8") == (setting.dtype, setting.precision == "int8")
        if is_same and type(choose_backend("auto", device, dtype, config.head_size)) is setting.backend:
            yield option


def _error(actual: Tensor, expected: Tensor) -> float:
    """The root mean square of the rows' relative errors, so that a few very large rows do not hide the others."""
    actual, expected = actual.detach().cpu().double(), expected.detach().double()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return float(errors.square().mean().sqrt())


class _Reference:
    """The expected outputs for one batch. By default they are those of the torch back end in float32 on the CPU."""

    def __init__(self, model: MoonViT3D, batch: Packed, expected: Outputs | None = None) -> None:
        self.model, self.batch = model, batch
        self.expected = expected or self._run(model, Backend(), Backend().run_block)

    def check(self, setting: _Setting) -> Result:
        result = Result(f"{setting.backend.name}, {setting.precision}, {setting.device}")
        try:
            backend = setting.make_backend()
            if setting.precision == "int8":
                check_int8(setting.device, setting.dtype, backend.name)
        except (ValueError, ImportError) as error:  # this machine does not have it
            result.skipped = str(error)
            return result
        try:
            with torch.no_grad():
                result.picked_by = list(_picked_by(setting, self.model.config))
            model = copy.deepcopy(self.model).to(setting.device, setting.dtype)
            if setting.precision == "int8":
                quantize_blocks(model.tower.blocks)
            tolerance = self.compare(result, model, backend, setting.precision)
            for (where, actual), expected in zip(self._quiet(model, backend).items(), self._quiet_outputs, strict=True):
                result.checks.append(Check("eps", where, _error(actual, expected), tolerance))
            if setting.device.type != "cpu" or isinstance(backend, TritonBackend):
                self.compare_gradients(result, model, backend, tolerance)
        except Exception as error:  # a compiler or a driver can raise anything
            result.exception = f"{type(error).__name__}: {error}"
        return result

    def compare(self, result: Result, model: MoonViT3D, backend: Backend, precision: str) -> float:
        """Adds the checks of each stage and of the whole model, and the time. Returns the tolerance of one stage."""
        # Independent errors add in squares. Sums are kept in float32. The factor 2 is the margin.
        longest_sum = max(model.config.intermediate_size, model.config.merged_size)
        tolerance = 2 * math.sqrt(
            _ROUNDINGS_PER_BLOCK * (_ROUNDING[precision] ** 2 + longest_sum * _ROUNDING["float32"] ** 2)
        )
        stages = self._run(model, backend, backend.run_block, self.expected.states)
        for depth, (actual, expected) in enumerate(zip(stages.states, self.expected.states, strict=True)):
            where = f"block {depth - 1}" if depth else "patch embedding"
            result.checks.append(Check("blocks", where, _error(actual, expected), tolerance))
        result.checks.append(Check("heads", "projector", _error(stages.tokens, self.expected.tokens), tolerance))
        if stages.vectors is not None and self.expected.vectors is not None:
            error = _error(stages.vectors, self.expected.vectors)
            result.checks.append(Check("heads", "vector head", error, tolerance))

        start = time.perf_counter()  # the run above has compiled the kernels
        tokens = self._run(model, backend).tokens.cpu()
        result.seconds = time.perf_counter() - start
        error = _error(tokens, self.expected.tokens)
        result.checks.append(Check("tokens", "whole model", error, tolerance * self._error_growth))
        return tolerance

    def compare_gradients(self, result: Result, model: MoonViT3D, backend: Backend, tolerance: float) -> None:
        """A backward pass has twice the products of a forward pass, and starts from that one's rounded results."""
        for (where, actual), expected in zip(self._gradients(model, backend), self._expected_gradients, strict=True):
            result.checks.append(Check("gradients", where, _error(actual, expected), math.sqrt(3) * tolerance))

    def _run(
        self,
        model: MoonViT3D,
        backend: Backend,
        step: Step | None = None,
        forced: list[Tensor] | None = None,
        *,
        gradients: bool = False,
    ) -> Outputs:
        """With a `step`, that runs each block and the states are recorded. Each stage then reads `forced`, if given."""
        states: list[Tensor] = []

        def run_block(block: nn.Module, x: Tensor, sequences: Sequences) -> Tensor:
            assert step is not None
            states.extend([] if states else [x.detach().cpu()])
            output = step(block, forced[len(states) - 1].to(x) if forced else x, sequences)
            states.append(output.detach().cpu())
            return forced[len(states) - 1].to(output) if forced else output

        watched: Any = copy.copy(backend)
        if step:
            watched.run_block = run_block
        tower: Any = model.tower
        tower.resolve_backend = lambda: watched  # "auto" has candidates that cannot be asked for by name
        try:
            with torch.set_grad_enabled(gradients):
                vectors, tokens = model.vectors_and_tokens(self.batch.pixel_values, self.batch.grid_thw, None, True)
        finally:
            del tower.resolve_backend
        assert tokens is not None
        return Outputs(states, tokens, vectors)

    @cached_property
    def _error_growth(self) -> float:
        """How much a small error in every block grows on its way to the tokens. That depends on the weights."""
        size, generator = 1e-3, torch.Generator().manual_seed(0)

        def disturbed(block: nn.Module, x: Tensor, sequences: Sequences) -> Tensor:
            return Backend().run_block(block, x * (1 + size * torch.randn(x.shape, generator=generator)), sequences)

        # Real differences from transformers must not widen the tolerance, so both runs are ours.
        runs = (self._run(self.model, Backend(), step).tokens for step in (disturbed, None))
        return max(_error(*runs) / size, math.sqrt(len(self.expected.states) + 1))

    def _quiet(self, model: MoonViT3D, backend: Backend) -> dict[str, Tensor]:
        """The first block on an input whose variance is eps, where a kernel's wrong eps changes the whole result."""
        outputs: dict[str, Tensor] = {}

        def step(block: Any, x: Tensor, sequences: Sequences) -> Tensor:
            if not outputs:
                quiet = (F.normalize(self.expected.states[0]) * math.sqrt(x.shape[1] * model.config.norm_eps)).to(x)
                zero = nn.Linear(block.wo.in_features, block.wo.out_features, bias=False).to(x)
                nn.init.zeros_(zero.weight)
                mlp_only = copy.deepcopy(block)  # so that the second norm gets the same input
                mlp_only.wo = Int8Linear(zero) if isinstance(block.wo, Int8Linear) else zero
                for name, each in (("norm0", block), ("norm1", mlp_only)):
                    outputs[f"eps of {name} in block 0"] = backend.run_block(each, quiet, sequences)
            return x

        self._run(model, backend, step)
        return outputs

    @cached_property
    def _quiet_outputs(self) -> list[Tensor]:
        return list(self._quiet(self.model, Backend()).values())

    def _gradients(self, model: MoonViT3D, backend: Backend) -> list[tuple[str, Tensor]]:
        """Of each block, by its input and by `wqkv`, which isolates attention. Then of the pooling and projector."""
        found: list[tuple[str, Tensor]] = []
        randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))

        def differentiate(where: str, output: Tensor, *leaves: Tensor) -> None:
            gradients = torch.autograd.grad(output, leaves, randn(output.shape).to(output))
            found.extend((f"gradient of {where}", each.flatten().cpu()) for each in gradients)

        def step(block: Any, x: Tensor, sequences: Sequences) -> Tensor:
            x = x.detach().requires_grad_()
            differentiate(f"block {len(found) // 2}", backend.run_block(block, x, sequences), x, block.wqkv.weight)
            return x

        last = self.expected.states[-1].clone().requires_grad_()
        tokens = self._run(model, backend, step, [*self.expected.states[:-1], last], gradients=True).tokens
        differentiate("the projector", tokens, last)
        return found

    @cached_property
    def _expected_gradients(self) -> list[Tensor]:
        return [gradient for _, gradient in self._gradients(self.model, Backend())]
