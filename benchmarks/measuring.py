"""What the benchmarks share: interleaved timing, and the results folder."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from moonvit3d.benchmark.isolation import isolated
from moonvit3d.benchmark.results import hardware, write_json

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def seconds_of(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    """Seconds per round. The order alternates, so that a machine whose speed drifts favours nobody."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            time.sleep(0.05)  # until the last contender's threads have stopped spinning
            seconds[name].append(seconds_of(contenders[name], clock))
    return seconds


def timing_options(usage: str, cases: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--inputs", type=Path, required=True, help="a folder that keeps the inputs between runs")
    parser.add_argument("--prepare", action="store_true", help="make the inputs, and time nothing")
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier release, with its kernels compiled")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def start_python(*arguments: object, checkout: Path = ROOT, **options: Any) -> subprocess.Popen[bytes]:
    """On that checkout's sources, with a pipe from its output."""
    checkout = checkout.resolve()
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'kernels'}"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, **options)


def in_own_process(measure: Callable[[], Any], memory_limit_bytes: float = 1e10) -> Any:
    """For a peak memory of its own. `measure` must be picklable."""
    (result,) = isolated(partial(starmap, measure, [()]), memory_limit_bytes)
    return result


def spread(values: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 4), "min": round(min(values), 4), "max": round(max(values), 4)}


def ratio(numerators: list[float], denominators: list[float]) -> dict[str, float]:
    """Taken round by round."""
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def publish(name: str, results: Mapping[str, Any], *, per_cpu: bool = False) -> None:
    """With `per_cpu`, a CPU with AVX2 and one with AVX-512 each have a file of their own."""
    name += f"-{torch.backends.cpu.get_cpu_capability().lower()}" if per_cpu else ""
    machine = hardware(torch.device("cpu")) | {"transformers": version("transformers")}
    write_json(RESULTS / f"{name}.json", {"hardware": machine, **results})
    print((RESULTS / f"{name}.json").read_text(), flush=True)
