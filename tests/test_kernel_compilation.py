"""What the compiler makes of the kernels, for GPUs that need not be here."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT, needs_triton, run_python

pytestmark = needs_triton

# The card's shared memory in KiB, and its tensor-core instruction.
TARGETS = {
    "sm_80": (163, "mma.sync"),
    "sm_89": (99, "mma.sync"),
    "sm_90": (227, "wgmma.mma_async"),
    "sm_100": (227, "tcgen05.mma"),
    "gfx942": (64, "v_mfma"),
}


@pytest.fixture(scope="module")
def compiled():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_for(target):
        return json.loads(run_python(ROOT / "tests" / "compile_kernels.py", target, env=environment).stdout)

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(TARGETS, pool.map(compile_for, TARGETS), strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_generated_code(compiled, target):
    shared_kib, instruction = TARGETS[target]
    assert len({report["kernel"] for report in compiled[target]}) == 7
    for report in compiled[target]:
        assert report["shared_bytes"] <= shared_kib * 1024, report
        assert report["wide_loads"] > 0, report
        assert report["narrow_loads"] == 0, report
        assert not report["atomics"], report
        assert not report["tf32"], report
        if report["kernel"] not in ("attention_dq_kernel", "attention_dkv_kernel"):
            assert report["spills"] == 0, report
        if report["kernel"].startswith("attention") and report["dtype"] == "torch.bfloat16":
            assert instruction in report["tensor_core"], report
            assert report["pipelined"] or target == "gfx942", report
