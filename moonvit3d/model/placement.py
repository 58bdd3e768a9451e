"""Chooses the device and dtype that a model runs with."""

import torch

from moonvit3d._utils.validation import require_choice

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
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float32
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPES)
    return _DTYPES[name]
