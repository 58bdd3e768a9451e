"""Checks a model on this machine: our float32 reference against transformers, and each back end against that reference.

Each block is given the expected input, so that its error is its own and the first wrong block can be named.
"""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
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
from moonvit3d.model.loading import resolve_device, resolve_dtype, resolve_running
from moonvit3d.preprocess.packing import Packed, PackInput, pack_each
from moonvit3d.sampling import Sampling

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

    def add(self, kind: str, where: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
        self.checks.append(Check(kind, where, _error(actual, expected), tolerance))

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


@torch.no_grad()
def verify(
    source: StrPath, file: StrPath | None = None, *, device: str | None = None, max_patches: int = 256
) -> Iterator[Result]:
    """Yield the comparison with transformers, and then a result for each back end and precision on this machine.

    The arguments are those of `moonvit3d verify`. Preprocessing is compared at the checkpoint's own size, and the model
    at `max_patches`.
    """
    require_int("max_patches", max_patches)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [resolve_device(each) for each in ([device] if device else ["cpu", accelerator]) if each]
    checkpoint = None if is_architecture(source) else open_checkpoint(source)
    config = checkpoint.config if checkpoint else ARCHITECTURES[str(source)]
    inputs = _make_inputs(config, file)
    model = MoonViT3D.from_pretrained(source, device="cpu") if checkpoint else MoonViT3D(config).eval()
    reference = _Reference(model, _pack(inputs, model.config, max_patches))

    result = Result("our float32 reference, against transformers")
    try:
        original = load_original(checkpoint) if checkpoint else "random weights have no checkpoint to compare with."
        if isinstance(original, str):
            result.skipped = original
        else:
            reference.compare_with_original(result, original, inputs)
        del original
    except Exception as error:
        result.exception = f"{type(error).__name__}: {error}"
    yield result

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
    """Which "auto" options choose this setting. Python's default is the first, and most commands pass the second."""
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


def _stage_tolerance(config: MoonViT3DConfig, precision: str) -> float:
    """Independent errors add in squares, and sums are kept in float32. The factor 2 is the margin."""
    longest_sum = max(config.intermediate_size, config.merged_size)
    return 2 * math.sqrt(_ROUNDINGS_PER_BLOCK * (_ROUNDING[precision] ** 2 + longest_sum * _ROUNDING["float32"] ** 2))


class _Stages:
    """A model with one back end on one batch, whose stages can each be run on any input."""

    def __init__(self, model: MoonViT3D, backend: Backend, batch: Packed) -> None:
        self.model, self.backend, self.batch = model, backend, batch
        vars(model.tower)["resolve_backend"] = lambda: backend  # "auto" has candidates that cannot be asked for by name
        self.embedded, self._layout = model.tower.embed(batch.pixel_values, batch.grid_thw, None, backend)
        self.blocks: Any = model.tower.blocks

    def run_block(self, block: nn.Module, x: Tensor) -> Tensor:
        return self.backend.run_block(block, x.to(self.embedded), self._layout.sequences)

    def run_heads(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and vectors, from the last block's output."""
        pooled, patches = self.model.tower.pool(x.to(self.embedded), self._layout, self.backend)
        with self.backend.linear_layers():
            vectors = self.model.vector_head.group_vectors(patches, pooled, self.batch.grid_thw)
            return self.model.projector(pooled), vectors

    def run_all(self, noise: float = 0.0) -> Outputs:
        """`noise` is the size of a random relative error in each block's input."""
        states, generator = [self.embedded], torch.Generator().manual_seed(0)
        for block in self.blocks:
            error = noise * torch.randn(self.embedded.shape, generator=generator)
            states.append(self.run_block(block, states[-1] * (1 + error)))
        return Outputs(states, *self.run_heads(states[-1]))

    def run_near_eps(self, x: Tensor) -> dict[str, Tensor]:
        """The first block on `x` scaled to a variance of eps, where a kernel's wrong eps changes the whole result."""
        block, x = self.blocks[0], F.normalize(x) * math.sqrt(x.shape[1] * self.model.config.norm_eps)
        zero = nn.Linear(block.wo.in_features, block.wo.out_features, bias=False).to(self.embedded)
        nn.init.zeros_(zero.weight)
        mlp_only = copy.deepcopy(block)  # so that the second norm gets the same input
        mlp_only.wo = Int8Linear(zero) if isinstance(block.wo, Int8Linear) else zero
        return {"norm0": self.run_block(block, x), "norm1": self.run_block(mlp_only, x)}

    @torch.enable_grad()
    def gradients(self, states: list[Tensor]) -> list[tuple[str, Tensor]]:
        """Of each block, by its input and by `wqkv`, which isolates attention. Then of the pooling and projector."""
        found: list[tuple[str, Tensor]] = []
        generator = torch.Generator().manual_seed(0)

        def differentiate(where: str, output: Tensor, *leaves: Tensor) -> None:
            gradients = torch.autograd.grad(output, leaves, torch.randn(output.shape, generator=generator).to(output))
            found.extend((f"gradient of {where}", each.flatten().cpu()) for each in gradients)

        *inputs, last = (state.detach().requires_grad_() for state in states)
        for index, (block, x) in enumerate(zip(self.blocks, inputs, strict=True)):
            differentiate(f"block {index}", self.run_block(block, x), x, block.wqkv.weight)
        differentiate("the projector", self.run_heads(last)[0], last)
        return found


class _Reference:
    """What the torch back end gives for one batch, in float32 on the CPU, and the comparisons with that."""

    def __init__(self, model: MoonViT3D, batch: Packed) -> None:
        self.model, self.stages = model, _Stages(model, Backend(), batch)
        self.outputs = self.stages.run_all()
        self.near_eps = self.stages.run_near_eps(self.stages.embedded)
        # How much a small error in every block grows on its way to the tokens. That depends on the weights.
        growth = _error(self.stages.run_all(noise=1e-3).tokens, self.outputs.tokens) / 1e-3
        self.error_growth = max(growth, math.sqrt(len(self.outputs.states) + 1))

    @cached_property
    def gradients(self) -> list[Tensor]:
        return [gradient for _, gradient in self.stages.gradients(self.outputs.states)]

    def compare_with_original(self, result: Result, original: Original, inputs: list[Pixels]) -> None:
        config, is_2d = self.model.config, self.model.config.resize == "stretch"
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
        norms = [(name, module) for name, module in self.model.named_modules() if isinstance(module, nn.LayerNorm)]
        for (name, norm), theirs in zip(norms, original.norms(), strict=True):
            result.checks.append(Check("eps", f"eps of {name}", abs(norm.eps / theirs.eps - 1), 0.0))

        stages = _Stages(self.model, Backend(), ours) if is_2d else self.stages
        expected = original.run(stages.batch.pixel_values, stages.batch.grid_thw)
        self._compare_outputs(result, stages, expected, _stage_tolerance(config, "float32"))

    def check(self, setting: _Setting) -> Result:
        result = Result(f"{setting.backend.name} back end, {setting.precision}, on {setting.device}")
        try:
            backend = setting.make_backend()
            if setting.precision == "int8":
                check_int8(setting.device, setting.dtype, backend.name)
        except (ValueError, ImportError) as error:  # this machine does not have it
            result.skipped = str(error)
            return result
        try:
            result.picked_by = list(_picked_by(setting, self.model.config))
            model = copy.deepcopy(self.model).to(setting.device, setting.dtype)
            if setting.precision == "int8":
                quantize_blocks(model.tower.blocks)
            stages = _Stages(model, backend, self.stages.batch)
            tolerance = _stage_tolerance(model.config, setting.precision)
            self._compare_outputs(result, stages, self.outputs, tolerance)
            for norm, actual in stages.run_near_eps(self.stages.embedded).items():
                result.add("eps", f"eps of {norm} in block 0", actual, self.near_eps[norm], tolerance)
            if setting.device.type != "cpu" or isinstance(backend, TritonBackend):
                # Forward and backward together have three times the products of a forward pass.
                for (where, actual), right in zip(stages.gradients(self.outputs.states), self.gradients, strict=True):
                    result.add("gradients", where, actual, right, math.sqrt(3) * tolerance)
        except Exception as error:  # a compiler or a driver can raise anything
            result.exception = f"{type(error).__name__}: {error}"
        return result

    def _compare_outputs(self, result: Result, stages: _Stages, expected: Outputs, tolerance: float) -> None:
        result.add("blocks", "patch embedding", stages.embedded, expected.states[0], tolerance)
        for index, (block, (before, after)) in enumerate(zip(stages.blocks, pairwise(expected.states), strict=True)):
            result.add("blocks", f"block {index}", stages.run_block(block, before), after, tolerance)
        tokens, vectors = stages.run_heads(expected.states[-1])
        result.add("heads", "projector", tokens, expected.tokens, tolerance)
        if expected.vectors is not None:
            result.add("heads", "vector head", vectors, expected.vectors, tolerance)

        start = time.perf_counter()  # the stages above have compiled the kernels
        tokens = stages.model(stages.batch.pixel_values, stages.batch.grid_thw).cpu()
        result.seconds = time.perf_counter() - start
        result.add("tokens", "whole model", tokens, expected.tokens, tolerance * self.error_growth)
