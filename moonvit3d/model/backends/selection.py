"""Which back end a model runs with."""

import torch

from moonvit3d._utils.checks import require_choice
from moonvit3d.model.backends.cpu import CpuBackend, cpu_limitation
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.backends.self_check import TOLERANCE, passes_self_check
from moonvit3d.model.backends.triton import TritonBackend, VarlenBackend

BACKENDS = ("auto", "cpu", "triton", "torch")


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
        for candidate in gpu_candidates(device, dtype, head_size):
            if passes_self_check(candidate, device, dtype, head_size, torch.is_grad_enabled()):  # type: ignore[arg-type]
                return candidate(device, dtype)
    return Backend()


def gpu_candidates(device: torch.device, dtype: torch.dtype, head_size: int) -> list[type[TritonBackend]]:
    """Best first. Only on Hopper, at head size 128 in half precision, is cuDNN's attention expected to beat ours."""
    hopper = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    if hopper and head_size == 128 and dtype != torch.float32 and _varlen_uses_cudnn(device):
        return [VarlenBackend, TritonBackend]
    return [TritonBackend]


def _varlen_uses_cudnn(device: torch.device) -> bool:
    """In torch 2.10 and 2.11 it is always FlashAttention-2. torch has no public way to ask."""
    try:
        from torch.nn.attention.varlen import _should_use_cudnn

        return bool(_should_use_cudnn(device.index))
    except (ImportError, TypeError):
        return False
