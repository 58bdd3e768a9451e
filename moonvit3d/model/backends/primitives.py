"""The fastest building blocks that this CPU has: our compiled kernels or their references, and oneDNN's products."""

import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d_kernels.cpu import build, library, ops, reference


@cache
def _load(instruction_set: str | None) -> ops.Kernels:
    if instruction_set is None:
        return cast(ops.Kernels, reference)  # the module has the same functions
    return ops.Kernels(build.library_path(instruction_set))


def cpu_kernels() -> ops.Kernels:
    return _load(library.chosen())


def describe_kernels() -> str:
    return library.chosen() or ("off, using torch's ops" if library.available() else "not compiled, using torch's ops")


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Without that it is 8 times slower than float32."""
    if library.available():
        return library.chosen() in ("avx512_bf16", "avx512_vnni")
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # 2.14


def passes_probe(probe: Callable[[], bool]) -> bool:
    """Tries a private torch op, which any release may drop or change.

    Off x86-64, oneDNN may fall back to a slow reference. A fresh thread is free of the caller's torch modes.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(probe).result()
    except (AttributeError, RuntimeError):
        return False


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On the weights as they are: a prepacked copy doubles the memory, and could go stale."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


@cache
def _works(dtype: torch.dtype) -> bool:
    def probe() -> bool:
        x, weight, bias = (torch.arange(9 * 32, device="cpu") % 5 - 2).view(9, 32).to(dtype).split([4, 4, 1])
        return torch.equal(_linear(x, weight, bias[0, :4]), F.linear(x, weight, bias[0, :4]))

    return dtype in (torch.float32, torch.bfloat16) and passes_probe(probe)


@cache
def _mkl_is_faster() -> bool:
    """In float32 it leads by a tenth on Intel's CPUs, and reaches under half of oneDNN's speed on AMD's."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""  # 2.14
    return torch.backends.mkl.is_available() and "Intel" in name


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for inference on a CPU."""
    if x.dtype == torch.float32 and _mkl_is_faster():
        return F.linear(x, weight, bias)
    usable = torch.backends.mkldnn.enabled and x.dtype == weight.dtype and x.ndim >= weight.ndim == 2 and x.numel()
    return _linear(x, weight, bias) if usable and _works(x.dtype) else F.linear(x, weight, bias)
