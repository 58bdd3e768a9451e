"""The two commands for a GPU machine, `benchmarks/gpu.py` and `pytest -m gpu`, checked without one."""

import json
import os
import time
from functools import partial

from helpers import ROOT, needs_triton, run_python
from supervising import run_cases


@needs_triton
def test_the_gpu_tests_are_collected_without_the_optional_libraries():
    absent = [
        "av",
        "decord",
        "num2words",
        "sentencepiece",
        "dask",
        "distributed",
        "duckdb",
        "polars",
        "skvideo",
        "onnxruntime",
    ]
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main())"
    listed = run_python("-c", code, "-m", "gpu", "--collect-only", cwd=ROOT).stdout
    assert all(name in listed for name in ("match_moonshot", "swapped_tower", "training_step", "test_kernels.py"))


@needs_triton
def test_every_kind_of_row_passes_in_cpu_mode(tmp_path):
    run_python(ROOT / "benchmarks" / "gpu.py", "--cpu", "--output", tmp_path / "gpu.json")
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert all(row["passed"] for row in rows)
    assert {row["op"] for row in rows} == {"attention", "rope", "pool_merge", "add_norm", "pipeline", "sweep"}
    assert "failure" in rows[0]["cudnn"]  # a peer that cannot run leaves the comparison to those that can
    assert rows[0]["forward_speedup"]["over"] in ("torch", "flash")


def test_a_row_that_raises_crashes_or_hangs_loses_no_other():
    works = [partial(int, "x"), partial(os._exit, 1), partial(time.sleep, 60), partial(dict, passed=True)]
    cases = [({"row": number}, work) for number, work in enumerate(works)]
    rows = list(run_cases(cases, row_seconds=2, total_seconds=600))
    assert [row["failure"].partition(":")[0] for row in rows[:3]] == ["ValueError", "BrokenProcessPool", "TimeoutError"]
    assert rows[3] == {"row": 3, "passed": True}
    assert [row["skipped"] for row in run_cases(cases, row_seconds=2, total_seconds=0)] == ["no time left"] * 4
