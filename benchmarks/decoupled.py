"""The decoupled encoder: step time beside plain data parallelism, balance at scale, and memory. About 3 minutes.

The tower is REDUCED (4 layers of width 256) and random, and a fixed MLP stands in for the language model.

Usage: python benchmarks/decoupled.py
"""

import os
import random
import statistics
import tempfile
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from measuring import in_own_process, interleave, publish, ratio, spread
from moonvit3d import Clip, MoonViT3D, MoonViT3DConfig, pack
from moonvit3d.benchmark.isolation import PeakMemory
from moonvit3d.preprocess import cost
from moonvit3d.training import DecoupledEncoder
from moonvit3d.training.ranks import assign_ranks

CONFIG = MoonViT3DConfig(
    hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4, text_hidden_size=256
)


def clips(*frame_counts: int) -> Any:
    return pack([Clip(np.zeros((frames, 168, 168, 3), np.uint8), fps=2) for frames in frame_counts], CONFIG)


def time_on_rank(rank: int, store: str, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = MoonViT3D(CONFIG)
    language = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256))
    decoupled, parallel = DecoupledEncoder(model), nn.parallel.DistributedDataParallel(model)

    def plain_step(packed: Any) -> None:
        language(parallel(packed.pixel_values, packed.grid_thw)).square().mean().backward()
        dist.barrier()

    def decoupled_step(packed: Any) -> None:
        language(decoupled.forward(packed)).square().mean().backward()
        decoupled.backward()
        dist.barrier()

    found = {}
    for name, frames in {"skewed": [(48, 1), (1, 1)], "even": [(24, 1), (24, 1)]}.items():
        packed = clips(*frames[rank])
        seconds = interleave({"plain": partial(plain_step, packed), "decoupled": partial(decoupled_step, packed)}, 5)
        found[name] = {"frames_per_rank": frames, "speedup": ratio(seconds["plain"], seconds["decoupled"])}
        found[name] |= {f"{side}_seconds": spread(values) for side, values in seconds.items()}
    if rank == 0:
        results.put(found)
    dist.destroy_process_group()


def step_time() -> dict[str, Any]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(time_on_rank, (f"{folder}/store", results), nprocs=2)
    return results.get()


def simulated_balance(ranks: int) -> dict[str, float]:
    """SIMULATED: the busiest rank's K2.5 FLOPs over the mean. Each rank has 4 samples: a quarter text, half images,
    a quarter videos of 1 to 64 groups, with sizes drawn evenly in the logarithm."""
    rng, config, found = random.Random(ranks), MoonViT3DConfig(), {"plain": [], "decoupled": []}

    def sample() -> list[int]:
        kind, side = rng.random(), 2 * round(8 * 4 ** rng.random())
        frames, groups = (1, 0) if kind < 0.25 else (1, 1) if kind < 0.75 else (4, round(64 ** rng.random()))
        return [cost.group_flops(config, (frames, side, side))] * groups

    for _ in range(20):
        owned = [[flops for _ in range(4) for flops in sample()] for _ in range(ranks)]
        costs = [flops for rank in owned for flops in rank]
        mean = sum(costs) / ranks
        found["plain"].append(max(map(sum, owned)) / mean)
        found["decoupled"].append(np.bincount(assign_ranks(costs, ranks), np.array(costs, float)).max() / mean)
    return {name: round(statistics.mean(values), 3) for name, values in found.items()}


def step_memory(frames: int, decouple: bool) -> int:
    """What a step adds to the resident memory, once the input and the gradients exist."""
    model = MoonViT3D(CONFIG)
    decoupled, packed, small = DecoupledEncoder(model), clips(frames), clips(1)
    model(small.pixel_values, small.grid_thw).sum().backward()
    before = psutil.Process().memory_info().rss
    with PeakMemory() as peak:
        tokens = decoupled.forward(packed) if decouple else model(packed.pixel_values, packed.grid_thw)
        tokens.square().mean().backward()
        if decouple:
            decoupled.backward()
    return peak.bytes - before


if __name__ == "__main__":
    memory = {
        name: {
            frames: in_own_process(partial(step_memory, frames, name == "decoupled"), 12 * 10**9)
            for frames in (16, 256)
        }
        for name in ("plain", "decoupled")
    }
    balance = {ranks: simulated_balance(ranks) for ranks in (8, 32, 128, 1024)}
    publish(
        "decoupled",
        {"two_gloo_ranks": step_time(), "simulated_busiest_over_mean": balance, "step_memory_bytes": memory},
    )
