"""The CPU back end with oneDNN's float32 matrix products, for the CPUs on which torch's default is the slower."""

import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from moonvit3d.model.backends.cpu import CpuOps
from moonvit3d.model.backends.int8 import Int8Linear


@cache
def _is_amd_with_avx512() -> bool:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def onednn_is_faster() -> bool:
    """torch's default is MKL, which on AMD runs well below what AVX-512 allows. With AVX2 the two are level."""
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled) and _is_amd_with_avx512()


def onednn_linear(x: Tensor, layer: nn.Linear, gelu: bool = False) -> Tensor:
    """On the weights as they are: a prepacked copy is barely faster, doubles the memory, and could go stale."""
    activation, variant = ("gelu", "tanh") if gelu else ("none", "")
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, activation, [], variant)
    return output


class OneDnnOps(CpuOps):
    # oneDNN cannot write into a buffer. A piece of this size stays under the 32 MB up to which malloc reuses memory.
    chunk_rows = 1024

    def _linear_into(self, x: Tensor, layer: nn.Linear | Int8Linear, out: Tensor) -> Tensor:
        if isinstance(layer, Int8Linear):
            return super()._linear_into(x, layer, out)
        for rows, output_rows in self._chunks(x, out):
            output_rows.copy_(onednn_linear(rows, layer))
        return out

    def _linear_gelu(self, x: Tensor, layer: nn.Linear | Int8Linear) -> Tensor:
        return super()._linear_gelu(x, layer) if isinstance(layer, Int8Linear) else onednn_linear(x, layer, gelu=True)
