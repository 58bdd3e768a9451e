"""The fastest building blocks that this CPU has: our compiled kernels or their references, and matrix products."""

import platform
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d_kernels.cpu import build, library, ops, reference


@cache
def load_kernels(instruction_set: str | None) -> ops.Kernels:
    if instruction_set is None:
        return cast(ops.Kernels, reference)  # the module has the same functions
    return ops.Kernels(build.library_path(instruction_set))


def cpu_kernels() -> ops.Kernels:
    return load_kernels(library.chosen())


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


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On the weights as they are: a prepacked copy doubles the memory, and could go stale."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output


@cache
def _prefers_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN's product is right and, in float32, clearly faster than torch's own, which is MKL's.

    MKL leads by a tenth on some CPUs, and has under half of oneDNN's speed on others. The margin is far from both, so
    that timing noise does not change the choice from one run to the next.
    """

    def probe() -> bool:
        values = (torch.arange(1024 * 256, device="cpu") % 3 - 1).view(-1, 256).to(dtype)
        x, weight, bias = values[:512], values[512:], values[:2].flatten()
        if not torch.equal(_onednn_linear(x[:4], weight, bias), F.linear(x[:4], weight, bias)):
            return False
        if dtype != torch.float32:
            return True
        products = [partial(each, x, weight, bias) for each in (_onednn_linear, F.linear)]
        rounds = [[timeit.timeit(each, number=1) for each in products] for _ in range(8)]
        onednn_seconds, torch_seconds = map(min, zip(*rounds, strict=True))
        return bool(1.3 * onednn_seconds < torch_seconds)

    return dtype in (torch.float32, torch.bfloat16) and passes_probe(probe)


def _is_tuned(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are a linear layer's usual arguments. torch handles, or refuses, all others."""
    return (
        bool(torch.backends.mkldnn.enabled)
        and x.ndim >= weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and all(each is None or (each.is_cpu and each.dtype == x.dtype and each.numel()) for each in (x, weight, bias))
        and all(each is None or (each.layout == torch.strided and each.is_contiguous()) for each in (weight, bias))
    )


def takes_own_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return library.chosen() in ops.PRODUCT_DTYPES and _is_tuned(x, weight, bias) and cpu_kernels().multiplies(x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for inference on a CPU."""
    if takes_own_product(x, weight, bias):
        rows, output = reference.Rows(x.flatten(0, -2).contiguous()), x.new_empty(*x.shape[:-1], len(weight))
        cpu_kernels().product(rows, weight, bias, out=output.flatten(0, -2))
        return output
    if _is_tuned(x, weight, bias) and _prefers_onednn(x.dtype):
        return _onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)
