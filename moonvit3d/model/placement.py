"""Chooses the device and precision that a model runs with."""

import torch

from moonvit3d._utils.checks import require_choice
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.backends.cpu_kernels import has_bfloat16
from moonvit3d.model.backends.int8 import has_fast_int8

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"The device '{device}' cannot be used ({reason}). Leave it unset, or use 'cpu'.") from error


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it. Otherwise float32: a CPU without it is 8 times slower in bfloat16."""
    if dtype is None:
        is_supported = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_supported else torch.float32
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def fastest_cpu_precision(config: MoonViT3DConfig, backend: str) -> tuple[torch.dtype, str | None]:
    """The dtype and the quantization. int8 keeps SigLIP's vectors, but is too rough for a language model's tokens."""
    is_siglip = config.vector_pooling == "attention" and config.projector == "none"
    if is_siglip and backend != "torch" and has_fast_int8():
        return torch.float32, "int8"
    return torch.bfloat16 if has_bfloat16() else torch.float32, None
