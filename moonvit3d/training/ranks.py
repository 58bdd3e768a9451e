"""The collectives that training needs. With no process group there is one rank, and they do nothing."""

import heapq
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moonvit3d.model.loading import resolve_device

Value = TypeVar("Value")
_BUCKET_BYTES = 25 * 2**20  # as in DistributedDataParallel
_BUCKETS_IN_FLIGHT = 4  # each is a copy of its gradients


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
        """Wait for all ranks."""
        self.all_gather(None)

    def all_to_all(
        self, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[int]], like: Tensor
    ) -> list[Tensor]:
        """Sends each rank its tensors, and receives tensors of the `incoming` lengths, in order of rank.

        `like` has no rows, and gives the rest of the shape, the dtype and the device.
        """
        if self.world_size == 1:
            return list(outgoing[0])
        sent = torch.cat([like, *(tensor.to(like) for tensors in outgoing for tensor in tensors)])
        received = like.new_empty(sum(map(sum, incoming)), *like.shape[1:])
        sent_rows = [sum(map(len, tensors)) for tensors in outgoing]
        dist.all_to_all_single(received, sent, list(map(sum, incoming)), sent_rows, group=self._group)
        return list(torch.split(received, [rows for counts in incoming for rows in counts]))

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

        pending: deque[tuple[Any, Tensor, list[Tensor]]] = deque()
        for bucket in buckets(gradients, _BUCKET_BYTES):
            flat = torch.cat([gradient.flatten() for gradient in bucket]).div_(self.world_size)
            pending.append((dist.all_reduce(flat, group=self._group, async_op=True), flat, bucket))
            if len(pending) == _BUCKETS_IN_FLIGHT:
                _copy_back(*pending.popleft())
        for each in pending:
            _copy_back(*each)


def buckets(tensors: Iterable[Tensor], limit_bytes: int) -> Iterator[list[Tensor]]:
    """Runs of tensors of one dtype that stay within the limit. A larger tensor is a bucket of its own."""
    bucket, size = list[Tensor](), 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > limit_bytes or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


def _copy_back(work: Any, flat: Tensor, bucket: list[Tensor]) -> None:
    work.wait()
    for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
        tensor.copy_(values.view_as(tensor))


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
