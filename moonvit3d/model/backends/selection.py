"""Which back end, device and dtype a model runs with."""

import warnings
from functools import cache

import torch
from torch import Tensor, nn

from moonvit3d._utils.validation import require_choice
from moonvit3d.model.backends.cpu import CpuOps
from moonvit3d.model.backends.onednn import OneDnnOps, onednn_is_faster
from moonvit3d.model.backends.reference import Groups, Ops, TritonOps, VarlenOps

BACKENDS = ("auto", "triton", "torch")
_SELF_CHECK_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # relative L2 error


def choose_ops(backend: str, device: torch.device, dtype: torch.dtype, head_size: int) -> Ops:
    """A back end that is asked for by name runs or fails. Only "auto" chooses."""
    require_choice("backend", backend, BACKENDS)
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if backend == "triton":
        return TritonOps(device, dtype)
    if backend == "auto" and device.type == "cuda" and dtype in _SELF_CHECK_TOLERANCE:
        preferred = preferred_gpu_ops(device, dtype, head_size)
        if passes_self_check(preferred, device, dtype, head_size, torch.is_grad_enabled()):  # type: ignore[arg-type]
            return preferred(device, dtype)
    if device.type == "cpu" and dtype == torch.float32 and not torch.is_grad_enabled():
        return OneDnnOps() if onednn_is_faster() else CpuOps()
    return Ops()


def preferred_gpu_ops(device: torch.device, dtype: torch.dtype, head_size: int) -> type[TritonOps]:
    """Our attention, except at head size 128 in half precision on Hopper, where published figures favour torch's."""
    hopper = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    return VarlenOps if hopper and head_size == 128 and dtype != torch.float32 else TritonOps


@cache
def passes_self_check(
    candidate: type[TritonOps], device: torch.device, dtype: torch.dtype, head_size: int, gradients: bool
) -> bool:
    """Compare every op with torch's on a small input, once. Warns if they fail or disagree."""
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(gradients), torch.autocast(device.type, enabled=False):
            actual = _run_ops(candidate(device, dtype), device, dtype, head_size)
            expected = _run_ops(Ops(), device, torch.float32, head_size)
        error = torch.stack([(a.float() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]).max()
        if error <= _SELF_CHECK_TOLERANCE[dtype]:  # false for NaN
            return True
        problem = f"differs from torch by {error:.1e}"
    except Exception as failure:  # a compiler or driver that has never met this card can raise anything
        problem = f"failed ({type(failure).__name__}: {failure})"
    warnings.warn(f"The {candidate.name} back end {problem} on {device}, so torch's ops are used.", stacklevel=2)
    return False


def _run_ops(ops: Ops, device: torch.device, dtype: torch.dtype, head_size: int) -> list[Tensor]:
    """The ops' outputs and, where enabled, gradient, on groups that end inside a tile and span several."""
    groups, patches, heads = Groups([(3, 6, 10), (1, 2, 2)]), 184, 2
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone
    qkv = torch.randn(patches, 3, heads, head_size, generator=generator, device="cpu").to(device, dtype)
    qkv.requires_grad_(torch.is_grad_enabled())
    angles = torch.randn(patches, head_size // 2, generator=generator, device="cpu").to(device)
    rotated = ops.rope(qkv.clone(), torch.stack([angles.cos(), angles.sin()], dim=-1))
    attended = ops.attention(rotated, groups).flatten(1)
    outputs = [attended, ops.pool_merge(attended, groups, 2)]
    for norm in (nn.LayerNorm, nn.RMSNorm):
        layer = norm(heads * head_size, eps=1e-5, device=device, dtype=dtype)
        outputs += ops.add_norm(attended, qkv[:, 2].flatten(1), layer)
    if qkv.requires_grad:
        outputs += torch.autograd.grad(outputs[1].float().square().sum(), qkv)
    return [output.detach() for output in outputs]
