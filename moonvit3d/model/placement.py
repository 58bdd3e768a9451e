"""Chooses the device and dtype that a model runs with."""

from collections.abc import Mapping
from typing import Any

import torch

from moonvit3d._utils.validation import require_choice
from moonvit3d.model.backends.cpu_kernels import has_bfloat16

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


def with_fastest_dtype(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `from_pretrained` where speed comes first: if no dtype is given, bfloat16 on a CPU that has it."""
    backend = options.get("backend")
    if options.get("dtype") or options.get("quantize") or backend == "triton":  # Triton's interpreter has no bfloat16
        return dict(options)
    on_cpu = backend == "cpu" or resolve_device(options.get("device")).type == "cpu"
    return {**options, "dtype": "bfloat16" if on_cpu and has_bfloat16() else None}
