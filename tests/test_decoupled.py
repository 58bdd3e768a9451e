import random
import weakref

import numpy as np
import pytest
import torch

import motion
from decoupled_ranks import BATCHES, check
from helpers import ROOT, noise, relative_error, small_config, torchrun
from moonvit3d import Clip, MoonViT3D, pack
from moonvit3d.training import DecoupledEncoder
from moonvit3d.training.ranks import assign_ranks, runs_within


@pytest.mark.parametrize("processes", [2, 3])
def test_several_ranks_equal_one_plain_process(processes):
    assert torchrun(processes, ROOT / "tests" / "decoupled_ranks.py").stdout.count("all equal") == processes


@pytest.mark.parametrize("name", BATCHES)
def test_one_process_equals_plain_training(name):
    check(BATCHES[name], 0, 1, None)


@pytest.mark.parametrize("seed", range(20))
def test_the_busiest_rank_has_at_most_the_mean_and_one_group(seed):
    rng = random.Random(seed)
    ranks, costs = rng.choice([2, 3, 8, 1024]), [round(100 ** rng.uniform(1, 2)) for _ in range(rng.randint(1, 3000))]
    assert np.bincount(assign_ranks(costs, ranks), costs).max() <= sum(costs) / ranks + max(costs)


def test_a_bucket_or_chunk_stays_within_its_limit():
    assert list(runs_within([4, 6, 1, 30, 2, 1], lambda size: size, 10)) == [[4, 6], [1], [30], [2, 1]]


def test_vectors_and_their_gradients_equal_the_plain_models():
    model = MoonViT3D(small_config(vector_pooling="attention", vector_head_size=8))
    decoupled, weight = DecoupledEncoder(model, piece_patches=50), model.tower.patch_embed.weight
    packed = pack([Clip(noise(7, 56, 56), fps=2), noise(28, 56)], model.config)
    ours, plain = decoupled.embed(packed).per_input, model.embed(packed).per_input
    (expected,) = torch.autograd.grad(plain[0] @ plain[1], weight)
    (ours[0] @ ours[1]).backward()
    decoupled.backward()
    assert max(relative_error(ours, plain), relative_error(weight.grad, expected)) < 1e-5


def peak_saved_bytes(frames):
    """The most that autograd holds for the backward pass at any moment of a step."""
    model, held = MoonViT3D(small_config()), {"now": 0, "peak": 0}

    class Saved:
        def __init__(self, tensor):
            self.tensor, size = tensor.detach(), tensor.nbytes
            held.update(now=held["now"] + size, peak=max(held["peak"], held["now"] + size))
            weakref.finalize(self, lambda: held.update(now=held["now"] - size))

    decoupled = DecoupledEncoder(model)
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        decoupled.forward(pack([Clip(noise(frames, 112, 112), fps=2)], model.config)).sum().backward()
        decoupled.backward()
    return held["peak"]


def test_activation_memory_does_not_grow_with_frames():
    assert 0 < peak_saved_bytes(256) <= peak_saved_bytes(16)


def test_the_recomputation_repeats_the_forward_passs_autocast():
    model = MoonViT3D(small_config())
    decoupled, packed = DecoupledEncoder(model), pack([noise(56, 56)], model.config)
    with torch.autocast("cpu", torch.bfloat16):
        tokens, plain = decoupled.forward(packed), model(packed.pixel_values, packed.grid_thw)
    weight = model.tower.patch_embed.weight
    (expected,) = torch.autograd.grad(plain.sum(), weight)
    tokens.sum().backward()
    decoupled.backward()
    assert relative_error(weight.grad, expected) < 1e-5


def test_backward_needs_a_forward():
    with pytest.raises(RuntimeError, match="needs a forward"):
        DecoupledEncoder(MoonViT3D(small_config())).backward()


def test_a_tower_learns_motion_only_through_its_time_term():
    assert motion.held_out_accuracy(side=16, steps=250) >= 0.95
    assert motion.held_out_accuracy(side=16, steps=120, time_embedding="none") == pytest.approx(0.5, abs=0.06)


def test_the_recomputation_draws_the_masks_of_the_forward_pass():
    model, packed = MoonViT3D(small_config()).train(), pack(list(noise(8, 28, 28)), small_config())
    for block in model.tower.blocks:
        block.drop_path_rate = 0.5
    torch.manual_seed(1)
    model(packed.pixel_values, packed.grid_thw).square().sum().backward()
    expected, next_draw = model.tower.patch_embed.weight.grad.clone(), torch.rand(2)

    model.zero_grad()
    torch.manual_seed(1)
    (decoupled := DecoupledEncoder(model)).forward(packed).square().sum().backward()
    decoupled.backward()
    assert relative_error(model.tower.patch_embed.weight.grad, expected) < 1e-5
    assert torch.equal(torch.rand(2), next_draw)
