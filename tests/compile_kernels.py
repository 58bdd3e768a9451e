"""Compiles every kernel for one GPU, without that GPU, and prints what came out as JSON.

The real launchers run on CPU tensors, with each launch turned into a warm-up, so that the tiles and the alignment
hints are the real ones. It needs a process in which TRITON_INTERPRET is not set.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moonvit3d_kernels import add_norm, attention, pool_merge, rope

FLOAT32_TARGETS = ("sm_89", "gfx942")  # each vendor has one float32 tile, and these have the least shared memory


class StandInDriver:
    def __init__(self, name):
        self.target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(compiled):
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        spills, registers = (
            int(re.search(rf"\.{key}:\s+(\d+)", code)[1]) for key in ("vgpr_spill_count", "vgpr_count")
        )
        wide_loads, narrow_loads = r"(global|buffer)_load_dwordx4", r"(global|buffer)_load_(ushort|short)"
    else:
        code = compiled.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        spills, registers = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("STACK", "REG"))
        wide_loads, narrow_loads = r"ld\.global\S*\.v4\.b32|cp\.async\.cg", r"ld\.global(\.nc)?\.[bu]16"
    return {
        "tensor_core": sorted(set(re.findall(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma", code))),
        "tf32": "tf32" in code or "xf32" in code,
        "atomics": bool(re.search(r"\batom\.global|\bred\.global|_atomic_", code)),
        "wide_loads": len(re.findall(wide_loads, code)),
        "narrow_loads": len(re.findall(narrow_loads, code)),
        "pipelined": "cp.async" in code,
        "spills": spills,
        "registers": registers,
        "shared_bytes": compiled.metadata.shared,
    }


def main(target):
    triton.runtime.driver.set_active(StandInDriver(target))
    reports, case, real_run = [], {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        reports.append(
            {"kernel": self.__name__, **case, **describe(real_run(self, *arguments, grid=grid, warmup=True, **options))}
        )

    JITFunction.run = compile_only
    cu_seqlens, half = torch.tensor([0, 400, 404], dtype=torch.int32), torch.bfloat16
    for head_size, dtype, with_backward in [  # each tile at the largest head that it serves
        (64, half, False),
        (72, half, True),
        (128, half, True),
        *[(128, torch.float32, True)] * (target in FLOAT32_TARGETS),
    ]:
        case = {"head_size": head_size, "dtype": str(dtype)}
        qkv = torch.zeros(404, 3, 16, head_size, dtype=dtype)
        output, log_sum_exp = attention.launch_forward(qkv, cu_seqlens)
        if with_backward:
            attention.launch_backward(qkv, cu_seqlens, output, log_sum_exp, output)

    case = {"head_size": 72, "dtype": "torch.bfloat16"}
    x = torch.zeros(404, 1152, dtype=torch.bfloat16)
    rope.launch_in_place(torch.zeros(404, 3, 16, 72, dtype=x.dtype), torch.zeros(404, 36, 2))
    index, offsets = torch.arange(404), torch.arange(0, 405, 4)
    for rows in (x, x.float()):  # under autocast the residual stream is float32
        case = {"head_size": 72, "dtype": str(rows.dtype)}
        pool_merge.pool_merge_backward_op(pool_merge.pool_merge_op(rows, index, offsets), index, offsets)
    case = {"head_size": 72, "dtype": "torch.bfloat16"}
    add_norm.add_norm(x, x, x[0], x[0], 1e-5, False)
    add_norm.add_norm(x, x, x[0], None, 1e-5, True)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(sys.argv[1])
