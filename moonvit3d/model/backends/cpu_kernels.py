"""The compiled kernels for this CPU, or their PyTorch references where there are none."""

from functools import cache
from typing import cast

import torch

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
        return library.chosen() == "avx512_bf16"
    return hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # 2.14
