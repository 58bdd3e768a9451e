"""Run under torchrun by test_decoupled: each rank checks its loss and gradients against one plain process."""

import copy

import psutil
import torch
import torch.distributed as dist
from torch import nn

from helpers import listening_hosts, noise, relative_error, small_config
from moonvit3d import Clip, MoonViT3D, pack
from moonvit3d.training import DecoupledEncoder, ranks

IMAGE, SMALL, LONG = noise(56, 84), noise(28, 28, seed=1), Clip(noise(23, 56, 56), fps=2)
# The media of each sample. Rank r of n owns samples r, r + n, and so on.
BATCHES = {
    "skewed": [[LONG, IMAGE], [SMALL], [IMAGE], [SMALL, SMALL], [], [Clip(noise(2, 28, 56), fps=2)]],
    "one rank has all the media": [[], [LONG, SMALL], [], [], [], []],
    "fewer groups than ranks": [[], [IMAGE], [], [], [], []],
    "no media at all": [[], [], [], [], [], []],
    "images only, so the time table is unused": [[IMAGE], [SMALL], [SMALL], [], [], []],
}


def loss_of(language, samples, packed, tokens):
    """Every token's place matters, so that any mix-up in routing shows."""
    groups = iter(packed.tokens_per_group.split(packed.groups_per_input.tolist()) if len(tokens) else ())
    counts = [sum(int(next(groups).sum()) for _ in media) for _, media in samples]
    total = 0
    for (index, _), own in zip(samples, tokens.split(counts), strict=True):
        sequence = torch.cat([torch.full((2, 24), index / 3), own])
        total += (language(sequence).sin() * torch.arange(1, len(sequence) + 1)[:, None].sqrt()).square().mean()
    return total / len(samples)


def check(batch, rank, size, process_group):
    torch.manual_seed(0)
    plain = nn.ModuleList([MoonViT3D(small_config(time_embedding="learned")), nn.Linear(24, 5)])
    ours = copy.deepcopy(plain)
    decoupled = DecoupledEncoder(ours[0], process_group=process_group, piece_patches=100)
    language = (
        nn.parallel.DistributedDataParallel(ours[1], process_group=process_group) if dist.is_initialized() else ours[1]
    )
    samples = list(enumerate(batch))
    everything, own = (
        pack([m for _, media in each for m in media], plain[0].config) for each in (samples, samples[rank::size])
    )

    for _ in range(2):  # the second step accumulates onto the first
        tokens = plain[0](everything.pixel_values, everything.grid_thw) if any(batch) else torch.zeros(0, 24)
        expected = loss_of(plain[1], samples, everything, tokens)
        expected.backward()

        tokens = decoupled.forward(own if len(own.grid_thw) or rank % 2 else None)
        outputs = language(torch.zeros(1, 24)) * 0  # one pass through the wrapper arms its gradient averaging
        loss = loss_of(ours[1], samples[rank::size], own, tokens) + outputs.sum()
        loss.backward()
        decoupled.backward()
        loss = loss.detach() / size
        if size > 1:
            dist.all_reduce(loss, group=process_group)
        assert relative_error(loss, expected) < 1e-5

    for (name, parameter), reference in zip(ours.named_parameters(), plain.parameters(), strict=True):
        assert (parameter.grad is None) == (reference.grad is None), name
        if reference.grad is not None and not torch.equal(parameter.grad, reference.grad):  # an unused table's is 0
            assert relative_error(parameter.grad, reference.grad) < 1e-5, name


if __name__ == "__main__":
    dist.init_process_group("gloo")
    ranks._BUCKET_BYTES = 10_000  # many buckets, and tensors that are larger than one
    assert listening_hosts(psutil.Process().parent()) == {"127.0.0.1"}
    for batch in BATCHES.values():
        check(batch, dist.get_rank(), dist.get_world_size(), None)
    if dist.get_world_size() == 3:
        last_two = dist.new_group([1, 2])
        if dist.get_rank() > 0:
            check(BATCHES["skewed"], dist.get_rank() - 1, 2, last_two)
    dist.barrier()
    print("all equal", flush=True)
    dist.destroy_process_group()
