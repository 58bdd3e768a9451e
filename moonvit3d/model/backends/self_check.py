"""Compares a GPU back end with torch's ops on a small input, before "auto" relies on it."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.backends.triton import TritonBackend
from moonvit3d.model.layout import packed_layout

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # relative L2 error
# One group ends inside a tile. The other has 540 keys, which wraps attention's 3-stage pipeline twice.
_GRIDS, _PATCHES, _HEADS = [(3, 10, 18), (1, 2, 2)], 544, 2


@cache
def passes_self_check(
    candidate: type[TritonBackend], device: torch.device, dtype: torch.dtype, head_size: int, gradients: bool
) -> bool:
    """Runs once. Warns if an op fails or disagrees."""

    def largest_error() -> float:
        actual = _run_ops(candidate(device, dtype), device, dtype, head_size, gradients)
        expected = _run_ops(Backend(), device, torch.float32, head_size, gradients)
        errors = [(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
        return torch.stack(errors).max().item()

    try:
        # A fresh thread has none of the caller's autocast, inference mode or checkpointing hooks.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(largest_error).result()
        if error <= TOLERANCE[dtype]:  # false for NaN
            return True
        problem = f"differs from torch by {error:.1e}"
    except Exception as failure:  # a compiler or driver that has never met this card can raise anything
        problem = f"failed ({type(failure).__name__}: {failure})"
    warnings.warn(f"The {candidate.name} back end {problem} on {device}, so it is not used.", stacklevel=2)
    return False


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
    weighted = backend.attend(qkv, sequences._replace(key_weights=randn(_PATCHES).exp())).flatten(1)
    outputs = [attended, weighted, backend.pool_merge(attended + weighted, layout.pool_index, layout.pool_offsets)]
    if gradients:
        outputs += torch.autograd.grad(outputs[-1].float().square().sum(), qkv)

    x, update = attended.detach(), qkv.detach()[:, 2].flatten(1)
    weight, bias = randn(2, _HEADS * head_size).to(dtype)
    outputs += backend.add_norm(x, update, weight, bias, 1e-5, False)
    outputs += backend.add_norm(x, update, weight, None, 1e-5, True)
    return [output.detach() for output in outputs]
