"""Which back end a model runs with. On a GPU, "auto" checks each candidate against torch, and keeps the fastest."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_choice
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.backends.cpu import CpuBackend, cpu_limitation
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.backends.triton import SdpaBackend, TritonBackend, VarlenBackend
from moonvit3d.model.layout import Sequences, offsets_of, packed_layout

BACKENDS = ("auto", "cpu", "triton", "torch")
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # relative L2 error
# One group ends inside a tile. The other has 540 keys, which wraps attention's 3-stage pipeline twice.
_GRIDS, _PATCHES, _HEADS = [(3, 10, 18), (1, 2, 2)], 544, 2
_TYPICAL_LENGTHS, _TYPICAL_HEADS = [4096, *[1024] * 4, 768, 256], 16  # groups at 448 and 224 pixels, and two short


def choose_backend(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> Backend:
    """A back end that is asked for by name runs or fails. Only "auto" chooses."""
    require_choice("backend", name, BACKENDS)
    if name == "torch" or torch.compiler.is_exporting():
        return Backend()

    limitation = cpu_limitation(device, dtype, head_size)
    if name == "cpu" and limitation:
        raise ValueError(f"The cpu back end cannot run this model: {limitation}. Use backend='auto'.")
    if name != "triton" and not limitation:
        return CpuBackend(dtype)

    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if name == "triton":
        return TritonBackend(device, dtype)
    if device.type == "cuda" and dtype in TOLERANCE:
        fastest = fastest_on_gpu(device, dtype, head_size, torch.is_grad_enabled())
        return fastest(device, dtype) if fastest else Backend()
    return Backend()


def gpu_candidates(device: torch.device, dtype: torch.dtype) -> list[type[TritonBackend]]:
    """They differ in their attention. torch's packed attention needs half precision, and Ampere or later."""
    has_varlen = (
        dtype != torch.float32 and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8
    )
    return [TritonBackend, SdpaBackend, *([VarlenBackend] if has_varlen else [])]


@cache
def fastest_on_gpu(
    device: torch.device, dtype: torch.dtype, head_size: int, gradients: bool
) -> type[TritonBackend] | None:
    """Runs once. A candidate that fails, or disagrees with torch, is named in a warning."""
    seconds = {}
    for candidate in gpu_candidates(device, dtype):
        try:
            # A fresh thread has none of the caller's autocast, inference mode or checkpointing hooks.
            with ThreadPoolExecutor(1) as thread:
                backend, case = candidate(device, dtype), (device, dtype, head_size, gradients)
                error = thread.submit(largest_error, backend, *case).result()
                if error <= TOLERANCE[dtype]:  # false for NaN
                    seconds[candidate] = thread.submit(attention_seconds, backend, *case).result()
                    continue
            problem = f"differs from torch by {error:.1e}"
        except Exception as failure:  # a compiler or driver that has never met this card can raise anything
            problem = f"failed ({type(failure).__name__}: {failure})"
        warnings.warn(f"The {candidate.name} back end {problem} on {device}, so it is not used.", stacklevel=2)
    return min(seconds, key=seconds.__getitem__, default=None)


def attention_seconds(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_size: int, gradients: bool
) -> float:
    """The least of three runs on a typical batch, after one that compiles.

    Each run has a group of a new length, as real batches do: cuDNN takes tens of milliseconds to plan for each.
    """
    generator, seconds = torch.Generator(device).manual_seed(0), []
    for run in range(4):
        lengths = [_TYPICAL_LENGTHS[0] + 16 * run, *_TYPICAL_LENGTHS[1:]]
        sequences = Sequences(offsets_of(torch.tensor(lengths, device="cpu")).int(), max(lengths), None)
        shape = sum(lengths), 3, _TYPICAL_HEADS, head_size
        qkv = torch.randn(shape, generator=generator, device=device, dtype=dtype, requires_grad=gradients)
        qkv.flatten()[0].item()  # waits for the device
        start = time.perf_counter()
        output = backend.attention(qkv, sequences)
        if gradients:
            (output,) = torch.autograd.grad(output.sum(), qkv)
        output.flatten()[0].item()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def largest_error(backend: Backend, device: torch.device, dtype: torch.dtype, head_size: int, gradients: bool) -> float:
    """Of any op on a small input, against torch's ops in float32."""
    actual = _run_ops(backend, device, dtype, head_size, gradients)
    expected = _run_ops(Backend(), device, torch.float32, head_size, gradients)
    errors = [(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def _run_ops(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_size: int, gradients: bool
) -> list[Tensor]:
    """Every op's output and, if asked, the gradient through them."""
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device)

    layout = packed_layout(torch.tensor(_GRIDS, device="cpu"), _PATCHES, MoonViT3DConfig(rope_theta=None), device)
    angles, qkv = randn(_PATCHES, head_size // 2), randn(_PATCHES, 3, _HEADS, head_size).to(dtype)
    sequences = layout.sequences._replace(rotary=torch.stack([angles.cos(), angles.sin()], dim=-1))
    attended = backend.attend(qkv.requires_grad_(gradients), sequences).flatten(1)
    outputs = [attended, backend.pool_merge(attended, layout.pool_index, layout.pool_offsets)]
    if gradients:
        outputs += torch.autograd.grad(outputs[-1].float().square().sum(), qkv)

    x, update = attended.detach(), qkv.detach()[:, 2].flatten(1)
    weight, bias = randn(2, _HEADS * head_size).to(dtype)
    outputs += backend.add_norm(x, update, weight, bias, 1e-5, False)
    outputs += backend.add_norm(x, update, weight, None, 1e-5, True)
    return [output.detach() for output in outputs]
