"""The collectives that training needs. With no process group there is one rank, and they do nothing."""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moonvit3d.model.loading import resolve_device

Value = TypeVar("Value")
_BUCKET_BYTES = 25 * 2**20  # as in DistributedDataParallel


class Ranks:
    """This process's place in a process group, by default that of all ranks."""

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self._group = process_group
        self.rank = dist.get_rank(process_group) if joined else 0
        self.world_size = dist.get_world_size(process_group) if joined else 1

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's value, in order of rank. It must be picklable."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def share(self, items: list[Value]) -> list[Value]:
        """This rank's items, when they are dealt out in turn."""
        return items[self.rank :: self.world_size]

    def join_shares(self, own: Iterable[Value]) -> list[Value]:
        """Inverts `share`: takes a result for each of this rank's items, and gives those of all items, in order."""
        shares, size = self.all_gather(list(own)), self.world_size
        return [shares[index % size][index // size] for index in range(sum(map(len, shares)))]

    def exchange(
        self, own: dict[int, Tensor], sources: list[int], targets: list[int], rows: list[int], like: Tensor
    ) -> dict[int, Tensor]:
        """Moves each tensor `i`, which has `rows[i]` rows, from rank `sources[i]` to rank `targets[i]`.

        It takes this rank's tensors by their `i`, and gives those that arrive. `like` has no rows, and gives the rest
        of the shape, the dtype and the device.
        """
        if self.world_size == 1 or not rows:
            return own
        ranks, incoming = range(self.world_size), [i for i, target in enumerate(targets) if target == self.rank]
        leaving, arriving = sorted(own, key=lambda i: (targets[i], i)), sorted(incoming, key=lambda i: sources[i])
        sent_rows = [sum(rows[i] for i in leaving if targets[i] == rank) for rank in ranks]
        received_rows = [sum(rows[i] for i in arriving if sources[i] == rank) for rank in ranks]
        sent = torch.cat([like, *(own[i].to(like) for i in leaving)])
        received = like.new_empty(sum(received_rows), *like.shape[1:])
        dist.all_to_all_single(received, sent, received_rows, sent_rows, group=self._group)
        return dict(zip(arriving, received.split([rows[i] for i in arriving]), strict=True))

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """In place and in buckets, as DistributedDataParallel does. A parameter that no rank used keeps None."""
        if self.world_size == 1:
            return
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        used = zip(*self.all_gather([parameter.grad is not None for parameter in parameters]), strict=True)
        gradients = []
        for parameter, by_rank in zip(parameters, used, strict=True):
            if any(by_rank):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(parameter.grad)

        for bucket in runs_within(gradients, lambda gradient: gradient.nbytes, _BUCKET_BYTES):
            flat = torch.cat([gradient.flatten() for gradient in bucket]).div_(self.world_size)
            dist.all_reduce(flat, group=self._group)
            for gradient, mean in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(mean.view_as(gradient))


def runs_within(items: Iterable[Value], size: Callable[[Value], int], limit: int) -> Iterator[list[Value]]:
    """Cuts the items into runs whose sizes add up to at most `limit`. A larger item is a run of its own."""
    run, total = list[Value](), 0
    for item in items:
        if run and total + size(item) > limit:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run


@contextmanager
def join_torchrun(device: str | None) -> Iterator[torch.device]:
    """Yields this process's device. If `torchrun` started it, it is in the process group during the block."""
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
    """Each group's rank: most expensive first, each to the rank with the least load so far.

    The busiest rank was the least busy when it got its last group, so it ends at most one group above the mean.
    """
    loads = [(0, rank) for rank in range(ranks)]
    assigned = [0] * len(costs)
    for group in sorted(range(len(costs)), key=lambda group: -costs[group]):
        load, assigned[group] = loads[0]
        heapq.heapreplace(loads, (load + costs[group], assigned[group]))
    return assigned
