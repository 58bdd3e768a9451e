"""Vectors with gradients, and the trained vector head."""

import pytest
import torch

from helpers import noise, small_config
from moonvit3d import Clip, Encoder, MoonViT3D, pack
from moonvit3d.model.heads import AttentionPool

MEDIA = [Clip(noise(7, 56, 84), fps=2), noise(28, 56, seed=1), Clip(noise(2, 56, 56, seed=2), fps=2)]


@pytest.mark.parametrize("trained", [{}, {"vector_head_size": 8, "frames_apart": True}], ids=["plain", "trained"])
@pytest.mark.parametrize("pooling", ["mean", "attention"])
def test_embed_gives_the_vectors_of_encode_with_gradients(pooling, trained):
    model = MoonViT3D(small_config(vector_pooling=pooling, **trained))
    vectors = model.embed(pack(MEDIA, model.config).to("cpu"))
    embeddings = Encoder(model).encode(MEDIA)
    torch.testing.assert_close(vectors.per_group, torch.cat([each.vectors for each in embeddings]))
    torch.testing.assert_close(vectors.per_input, torch.stack([each.vector for each in embeddings]))

    vectors.per_input[:, 0].sum().backward()
    untouched = {name.split(".")[0] for name, p in model.named_parameters() if p.grad is None or not p.grad.any()}
    assert untouched == {"projector"}


def test_a_packed_batch_moves_only_its_pixels():
    moved = pack(MEDIA, small_config()).to("meta")
    assert [name for name, tensor in vars(moved).items() if getattr(tensor, "is_meta", False)] == ["pixel_values"]


@pytest.mark.parametrize("is_global", [False, True])
def test_the_attention_pools_shortcut_gives_way_to_a_hook_and_agrees_with_it(is_global):
    pool = AttentionPool(config := small_config()).double()
    x, mask = torch.randn(3, 7, config.hidden_size).double(), torch.arange(7) < torch.tensor([7, 4, 1]).view(3, 1, 1, 1)
    calls = []
    with torch.no_grad():
        short = pool(x, mask)
        register = torch.nn.modules.module.register_module_forward_hook if is_global else pool.kv.register_forward_hook
        with register(lambda module, *_: calls.append(module)):
            torch.testing.assert_close(short, pool(x, mask), atol=1e-12, rtol=0)
        assert pool.kv in calls
        pool.kv.bias = None
        without_bias = pool(x, mask)
    torch.testing.assert_close(without_bias, pool(x, mask))
