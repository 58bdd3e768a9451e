"""Each kernel against its reference in float64: on a GPU if there is one, else under Triton's interpreter."""

from itertools import accumulate, product
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from helpers import KERNEL_DEVICE, relative_error, small_config
from moonvit3d.model.layout import packed_layout
from moonvit3d_kernels import add_norm, attention, pool_merge, reference, rope, tiles

pytestmark = pytest.mark.gpu

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if KERNEL_DEVICE == "cuda" else [])]
ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
MARGIN = 2**16


@pytest.fixture
def nan_around_every_buffer(monkeypatch):
    """Everything that a launcher allocates starts as NaN inside NaN, and the margins must stay so."""
    margins = []

    def new_empty(self, *shape, dtype=None, device=None):
        if device:  # the interpreter's own bookkeeping
            return torch.empty(*shape, dtype=self.dtype, device=device)
        shape = torch.Size(shape[0] if isinstance(shape[0], tuple) else shape)
        memory = self.new_full((shape.numel() + 2 * MARGIN,), torch.nan, dtype=dtype)
        margins.extend([memory[:MARGIN], memory[-MARGIN:]])
        return memory[:0].set_(memory.untyped_storage(), MARGIN, shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    yield lambda values: new_empty(values, values.shape).copy_(values)
    assert margins
    assert all(margin.isnan().all() for margin in margins)


@pytest.fixture
def randn(nan_around_every_buffer):
    def make(*shape, dtype=torch.float32, scale=1):
        return nan_around_every_buffer((scale * torch.randn(shape)).to(KERNEL_DEVICE, dtype))

    return make


def check_with_gradient(kernel, plain, x, randn, *arguments, tolerance=None):
    exact = x.double().requires_grad_()
    actual, expected = kernel(x.requires_grad_(), *arguments), plain(exact, *arguments)
    upstream = randn(*actual.shape, dtype=x.dtype)
    actual.backward(upstream)
    expected.backward(upstream.double())
    tolerance = tolerance or TOLERANCE[x.dtype]
    assert actual.dtype == x.dtype
    assert relative_error(actual, expected) < tolerance
    assert relative_error(x.grad, exact.grad) < tolerance
    return x.grad, exact.grad


def offsets(*lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def check_attention(randn, lengths, head_size, dtype=torch.float32, *, heads=2):
    qkv = randn(sum(lengths), 3, heads, head_size, dtype=dtype)
    actual, expected = check_with_gradient(attention.attention, reference.attention, qkv, randn, offsets(*lengths))
    for part in range(3 if max(lengths) > 1 else 0):  # alone in its group, a patch's q and k have no gradient
        assert relative_error(actual[:, part], expected[:, part]) < TOLERANCE[dtype]


@pytest.mark.parametrize(("length", "head_size"), [(1, 72), (63, 64), (64, 72), (65, 128)])
def test_attention_on_one_sequence(randn, length, head_size):
    check_attention(randn, [length], head_size)


@pytest.mark.parametrize("head_size", [64, 72, 128])
def test_attention_on_packed_sequences(randn, head_size):
    check_attention(randn, [129, 1, 64, 7], head_size, heads=2 if head_size == 72 else 1)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("head_size", [64, 72, 128])
def test_attention_in_half_precision_past_256_keys(randn, dtype, head_size):
    """A GPU's 3-stage pipeline first reuses a buffer at the fourth block of keys. Only there does more length tell."""
    lengths, heads = ([3, 321], 1) if tiles.INTERPRETED else ([3, 321, 256, 257, 2049], 4)
    check_attention(randn, lengths, head_size, dtype, heads=heads)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("head_size", [8, 36, 112])
def test_attention_in_every_dtype_and_odd_head_sizes(randn, dtype, head_size):
    check_attention(randn, [65], head_size, dtype)


def tile_shapes():
    """Each pair of forward and backward shapes in the table. The interpreter ignores warps, stages and registers."""
    found = {}
    for arch, head_size, dtype in product(ARCHITECTURES, (72, 128), DTYPES[:2]):
        with patch.object(tiles, "architecture", return_value=arch):
            pair = tiles.forward_tile(head_size, dtype), tiles.backward_tile(head_size, dtype)
        name = "-".join(f"{tile.block_m}x{tile.block_n}" for tile in pair)
        found.setdefault(name, pytest.param(*pair, head_size, dtype, id=name))
    return list(found.values())


@pytest.mark.skipif(not tiles.INTERPRETED, reason="a GPU runs its own tiles in the other tests")
@pytest.mark.parametrize(("forward", "backward", "head_size", "dtype"), tile_shapes())
def test_every_tile_in_the_table(randn, monkeypatch, forward, backward, head_size, dtype):
    monkeypatch.setattr(attention, "forward_tile", lambda *_: forward)
    monkeypatch.setattr(attention, "backward_tile", lambda *_: backward)
    check_attention(randn, [2, max(forward.block_m, backward.block_m) + 3], head_size, dtype, heads=1)


@pytest.mark.parametrize("sign", [1, -1])
def test_attention_with_large_logits(randn, sign):
    """Logits near +-300 overflow or vanish in a plain exp. float32 holds them to 3e-5, which bounds the error."""
    qkv = randn(70, 3, 2, 72)
    qkv[:, 0] += 6
    qkv[:, 1] += 6 * sign
    check_with_gradient(attention.attention, reference.attention, qkv, randn, offsets(70), tolerance=3e-4)


def test_attention_does_not_read_its_neighbours(randn):
    qkv = randn(100, 3, 1, 72)
    qkv[:30] = qkv[95:] = torch.nan
    output = attention.attention(qkv.requires_grad_(), offsets(30, 65, 5))[30:95]
    output.sum().backward()
    assert output.isfinite().all()
    assert qkv.grad[30:95].isfinite().all()


def test_attention_backward_is_deterministic(randn):
    qkv, upstream, groups = randn(150, 3, 1, 72).requires_grad_(), randn(150, 1, 72), offsets(150)
    first, second = (torch.autograd.grad(attention.attention(qkv, groups), qkv, upstream)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_small_groups_beside_a_huge_one_launch_no_idle_programs():
    table = tiles.block_table((*range(0, 64001, 64), 64000 + 16384), 128, torch.device("cpu"))
    assert len(table) == 1000 + 16384 // 128
    assert (table[:, 2] < table[:, 1]).all()
    assert table[0].tolist() == [64000, 16384, 0]


def test_a_planted_indexing_fault_is_caught(randn, monkeypatch):
    def one_patch_too_long(*arguments):
        return tiles.block_table(*arguments) + torch.tensor([0, 1, 0], dtype=torch.int32, device=KERNEL_DEVICE)

    monkeypatch.setattr(attention, "block_table", one_patch_too_long)
    qkv, groups = randn(66, 3, 2, 72), offsets(65)
    monkeypatch.setattr(attention, "check_attention", lambda *_: None)
    output = attention.attention(qkv, groups)[:65]  # the spare row keeps the faulty write inside the buffer
    assert relative_error(output, reference.attention(qkv[:65].double(), groups)) > 100 * TOLERANCE[torch.float32]


def random_rotary(patches, head_size):
    angles = 7 * torch.rand(patches, head_size // 2, device=KERNEL_DEVICE)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("patches", "head_size"), [(1, 64), (63, 72), (64, 128), (65, 72), (131, 8)])
def test_rope(randn, nan_around_every_buffer, patches, head_size, dtype):
    qkv, rotary = (
        randn(patches, 3, 3, head_size, dtype=dtype),
        nan_around_every_buffer(random_rotary(patches, head_size)),
    )
    expected, in_place = reference.rope(qkv.double(), rotary), nan_around_every_buffer(qkv)
    rope.rope_in_place_op(in_place, rotary)
    assert relative_error(in_place, expected) < TOLERANCE[dtype]
    assert torch.equal(in_place[:, 2], qkv[:, 2])
    check_with_gradient(rope.rope, reference.rope, qkv, randn, rotary)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("grids", "merge"),
    [
        ([(1, 1, 1)], 1),
        ([(1, 7, 9), (2, 8, 8), (3, 5, 13)], 1),
        ([(4, 4, 6), (4, 4, 6), (1, 2, 2), (3, 10, 8)], 2),
        ([(2, 4, 12)], 4),
    ],
    ids=str,
)
def test_pool_merge(randn, grids, merge, dtype):
    x = randn(sum(t * h * w for t, h, w in grids), 144, dtype=dtype)
    layout = packed_layout(torch.tensor(grids), len(x), small_config(merge_size=merge), x.device)
    check_with_gradient(pool_merge.pool_merge, reference.pool_merge, x, randn, layout.pool_index, layout.pool_offsets)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize(("patches", "width"), [(1, 1152), (63, 72), (64, 64), (65, 144), (130, 100)])
def test_add_norm(randn, patches, width, rms, dtype):
    x, update = randn(patches, width, dtype=dtype, scale=300), randn(patches, width, dtype=dtype).add_(100)
    weight, bias = randn(width, dtype=dtype), None if rms else randn(width, dtype=dtype)
    actual = add_norm.add_norm(x, update, weight, bias, 1e-5, rms)
    expected = reference.add_norm(
        x.double(), update.double(), weight.double(), None if rms else bias.double(), 1e-5, rms
    )
    for ours, exact in zip(actual, expected, strict=True):
        assert relative_error(ours, exact) < TOLERANCE[dtype]


def test_add_norm_uses_its_eps(randn):
    x, weight = randn(3, 64, scale=1e-3), randn(64)
    arguments = x, x, weight, None, 1e-5, True
    assert relative_error(add_norm.add_norm(*arguments)[1], reference.add_norm(*arguments)[1]) < 1e-5


def op_calls():
    def randn(*shape):
        return torch.randn(shape, device=KERNEL_DEVICE)

    cu_seqlens, qkv, rotary = offsets(20), randn(20, 3, 1, 72), random_rotary(20, 72)
    saved = qkv, cu_seqlens, *attention.attention_op(qkv, cu_seqlens)
    slots = torch.randperm(20, device=KERNEL_DEVICE), torch.arange(0, 21, 4, device=KERNEL_DEVICE)
    return {
        "attention": (qkv.clone().requires_grad_(), cu_seqlens),
        "attention_backward": (*saved, randn(20, 1, 72)),
        "rope": (qkv.clone().requires_grad_(), rotary, False),
        "rope_": (qkv, rotary),
        "pool_merge": (randn(20, 16).requires_grad_(), *slots),
        "pool_merge_backward": (randn(5, 16), *slots),
        "add_norm": (randn(20, 16), randn(20, 16), randn(16), randn(16), 1e-5, False),
    }


@pytest.mark.parametrize(
    "name", ["attention", "attention_backward", "rope", "rope_", "pool_merge", "pool_merge_backward", "add_norm"]
)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.moonvit3d, name).default, op_calls()[name])
    assert set(results.values()) == {"SUCCESS"}
