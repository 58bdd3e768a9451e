"""The collectives that training needs. With no process group there is one rank, and they do nothing."""

import heapq
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moonvit3d.model.placement import resolve_device

Value = TypeVar("Value")


class Ranks:
    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self._group = process_group
        self.rank = dist.get_rank(process_group) if joined else 0
        self.size = dist.get_world_size(process_group) if joined else 1

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. It also serves as a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def exchange(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[int]], like: Tensor
    ) -> list[Tensor]:
        """Send `outgoing[r]` to rank r, and receive from it tensors of `incoming[r]` rows, in order of rank.

        `like` has no rows. It gives the rest of the shape, the dtype and the device, also to a rank that sends nothing.
        """
        if self.size == 1:
            return list(outgoing[0])
        sent = torch.cat([like, *(tensor.to(like) for tensors in outgoing for tensor in tensors)])
        received = like.new_empty(sum(map(sum, incoming)), *like.shape[1:])
        sent_rows = [sum(map(len, tensors)) for tensors in outgoing]
        dist.all_to_all_single(received, sent, list(map(sum, incoming)), sent_rows, group=self._group)
        return list(torch.split(received, [rows for counts in incoming for rows in counts]))

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """As DistributedDataParallel does. A parameter that no rank used keeps None, as it would in one process."""
        if self.size == 1:
            return
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        used = zip(*self.gather([parameter.grad is not None for parameter in parameters]), strict=True)
        pending = []
        for parameter, by_rank in zip(parameters, used, strict=True):
            if any(by_rank):
                parameter.grad = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.div_(self.size)
                )
                pending.append(dist.all_reduce(parameter.grad, group=self._group, async_op=True))
        for work in pending:
            assert work is not None
            work.wait()


@contextmanager
def join_torchrun(device: str | None) -> Iterator[torch.device]:
    """Yields this process's device, inside a process group if `torchrun` started it."""
    chosen = resolve_device(device)
    if "TORCHELASTIC_RUN_ID" not in os.environ or dist.is_initialized():
        yield chosen
        return
    if chosen.type == "cuda":
        chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(chosen)
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield chosen
    finally:
        dist.destroy_process_group()


def assign_ranks(costs: Sequence[int], ranks: int) -> list[int]:
    """The rank for each cost: most expensive first, each to the rank with the least so far.

    The busiest rank was the least busy when it got its last group, so it ends at most one group above the mean.
    """
    loads = [(0, rank) for rank in range(ranks)]
    assigned = [0] * len(costs)
    for group in sorted(range(len(costs)), key=lambda group: -costs[group]):
        load, assigned[group] = loads[0]
        heapq.heapreplace(loads, (load + costs[group], assigned[group]))
    return assigned
