"""How attention is cut into programs: tile sizes per architecture, and the list of blocks to launch."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


class Tile(NamedTuple):
    block_m: int  # rows that one program writes
    block_n: int  # rows of the other operand that it reads per loop step
    warps: int
    stages: int
    registers: int | None = None  # a cap per thread


def architecture() -> str:
    """For example "sm_90" or "gfx942"."""
    if INTERPRETED:
        return "interpreter"
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


# A table, not `triton.autotune`: tuning needs a GPU, and would make results depend on timing.
def forward_tile(head_size: int, dtype: torch.dtype) -> Tile:
    arch = architecture()
    if arch == "interpreter":
        return Tile(128, 64, 4, 1)
    if dtype == torch.float32:  # exact products run without tensor cores, and need twice the memory
        return Tile(16, 16, 4 if arch.startswith("gfx") else 8, 2)  # AMD's warps are twice as wide
    if arch.startswith("gfx"):  # 64 KiB of shared memory
        return Tile(128, 64, 4, 1)
    if arch == "sm_90" and head_size <= 80:  # with 128 registers, two programs share a multiprocessor
        return Tile(128, 64, 8, 3, registers=128)
    if arch in ("sm_80", "sm_90", "sm_100"):
        return Tile(128, 64, 8, 3)
    return Tile(128, 64 if head_size <= 80 else 32, 8, 3)  # 99 KiB on sm_86, sm_89 and sm_120


def backward_tile(head_size: int, dtype: torch.dtype) -> Tile:
    arch = architecture()
    if arch == "interpreter":
        return Tile(128, 64, 4, 1)
    if dtype == torch.float32:
        return Tile(32, 16, 8, 1)
    if arch.startswith("gfx"):
        return Tile(64, 32, 4, 1)
    if arch in ("sm_80", "sm_90", "sm_100"):
        return Tile(128, 32, 8, 3)
    return Tile(128, 32, 8, 2) if head_size <= 80 else Tile(64, 32, 4, 2)


def split_head(head_size: int) -> tuple[int, int]:
    """Two power-of-two widths that cover a head: 72 runs as 64 + 16, 37.5% less work than padding it to 128."""
    main = max(16, 1 << (head_size.bit_length() - 1))
    return main, max(16, triton.next_power_of_2(head_size - main)) if head_size > main else 0


@lru_cache(maxsize=64)
def block_table(cu_seqlens: tuple[int, ...], block_m: int, device: torch.device) -> Tensor:
    """int32 (blocks, 3): the sequence's first patch, its length, and the block's first row inside it.

    There is one row per block that has work, so short sequences beside a huge one launch no idle programs.
    The longest come first, so that the short programs fill the tail of the launch.
    """
    blocks = [
        (start, end - start, first) for start, end in pairwise(cu_seqlens) for first in range(0, end - start, block_m)
    ]
    blocks.sort(key=lambda block: -block[1])
    table = torch.tensor(blocks, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)
