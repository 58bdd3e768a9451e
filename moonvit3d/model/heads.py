"""What follows the tower: the projector, which gives tokens, and the pooling that gives one vector per group."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig
from moonvit3d.model.backends.fusing import is_plain_inference, is_untouched
from moonvit3d.model.block import Mlp
from moonvit3d.model.layout import frame_sizes, offsets_of, upload


@runtime_checkable
class PackedInputs(Protocol):
    """What the model reads of the result of `pack`."""

    @property
    def pixel_values(self) -> Tensor: ...
    @property
    def grid_thw(self) -> Tensor: ...
    @property
    def groups_per_input(self) -> Tensor: ...
    @property
    def start_seconds(self) -> Tensor: ...
    @property
    def end_seconds(self) -> Tensor: ...
    @property
    def frames_apart(self) -> bool | None: ...


class Vectors(NamedTuple):
    """float32 unit vectors.

    Attributes:
        per_group: (groups, width), as `Embedding.vectors`.
        per_input: (inputs, width), as `Embedding.vector`.
    """

    per_group: Tensor
    per_input: Tensor


class Projector(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        kind, merged, width, eps = config.projector, config.merged_size, config.token_size, config.projector_eps
        self.pre_norm = nn.LayerNorm(config.hidden_size, eps=eps) if kind == "prenorm_mlp" else nn.Identity()
        self.joined_norm = nn.LayerNorm(merged, eps=eps) if kind == "joined_norm_mlp" else nn.Identity()
        self.proj: nn.Module
        if kind == "none":
            self.proj = nn.Identity()
        elif kind == "linear":
            self.proj = nn.Linear(merged, width, bias=False)
        else:  # exact GELU here, unlike the blocks
            hidden = width if kind == "joined_norm_mlp" else merged
            self.proj = Mlp(merged, hidden, width, bias=kind != "mlp_postnorm", approximate="none")
        self.post_norm = nn.RMSNorm(width, eps=eps) if kind == "mlp_postnorm" else nn.Identity()

    def forward(self, pooled: Tensor) -> Tensor:
        """(tokens, merge^2, D) -> (tokens, width)."""
        tokens: Tensor = self.post_norm(self.proj(self.joined_norm(self.pre_norm(pooled).flatten(1))))
        return tokens


class AttentionPool(nn.Module):
    """SigLIP's pool: one learned query attends to the patches. The names are those of timm's `AttentionPoolLatent`."""

    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.latent = nn.Parameter(nn.init.uniform_(torch.empty(1, 1, width), -(width**-0.5), width**-0.5))
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, eps=config.norm_eps)
        self.mlp = Mlp(width, config.intermediate_size, width)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        """(batch, patches, D) -> (batch, D). The mask, (batch, 1, 1, patches), is False for padding."""
        q = rearrange(self.q(self.latent.expand(x.shape[0], -1, -1)), "b n (h d) -> b h n d", h=self.heads)
        is_plain = type(self.kv) is nn.Linear and self.kv.bias is not None
        if x.is_cpu and is_plain_inference(x) and is_plain and is_untouched(self.kv):
            # With one query, it is cheaper to turn that into the patches' space, and only their mean into a value.
            to_k, to_v = rearrange(self.kv.weight, "(two h d) c -> two h d c", two=2, h=self.heads)
            probes, x = torch.einsum("bhnd,hdc->bnhc", q, to_k), x[:, None]
            means = F.scaled_dot_product_attention(probes, x, x, attn_mask, scale=q.shape[-1] ** -0.5)
            attended = torch.einsum("bnhc,hdc->bnhd", means, to_v).flatten(1) + self.kv.bias[x.shape[-1] :]
        else:
            k, v = rearrange(self.kv(x), "b n (two h d) -> two b h n d", two=2, h=self.heads).unbind()
            attended = F.scaled_dot_product_attention(q, k, v, attn_mask).flatten(1)
        x = self.proj(attended)
        pooled: Tensor = x + self.mlp(self.norm(x))
        return pooled


class VectorHead(nn.Module):
    """Pools a group into one vector. Once trained for retrieval, it also reads how the group's frames change."""

    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        self.attention = AttentionPool(config) if config.vector_pooling == "attention" else None
        width = config.vector_head_size
        self.projection: nn.Module | None = nn.Linear(2 * config.hidden_size, width, bias=False) if width else None

    def group_vectors(self, patches: Tensor, pooled: Tensor, grid_thw: Tensor) -> Tensor:
        """float32 unit vectors, (groups, width), from the features before and after the mean over time."""
        pools_frames = self.attention is not None or self.projection is not None
        frames = self(patches[:, None], frame_sizes(grid_thw)) if pools_frames else None
        if frames is None or self.attention is None:
            vectors: Tensor = self(pooled, grid_thw[:, 1:].prod(1) // pooled.shape[1])
        else:  # the pool was trained on single frames, and features that are averaged over time blur what moves
            vectors = mean_direction(frames, grid_thw[:, 0])
        if frames is None or self.projection is None:
            return vectors
        return self.project(torch.cat([vectors, _motion(frames, grid_thw[:, 0])], dim=1))

    def project(self, appearance_and_motion: Tensor) -> Tensor:
        """(groups, 2 D) -> float32 unit vectors, (groups, width). The input's length does not matter."""
        assert self.projection is not None
        like = next(self.projection.parameters(), appearance_and_motion)
        return F.normalize(self.projection(appearance_and_motion.to(like.dtype)).float(), dim=1)

    def forward(self, features: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
        """Pools each run of rows: (rows, merge^2, D) -> float32 unit vectors, (runs, D). `lengths` is on the host."""
        patches, lengths = features.flatten(0, 1), torch.as_tensor(lengths, device="cpu") * features.shape[1]
        if self.attention is None:
            return mean_direction(patches, lengths)

        # Runs of about the same length share a padded batch, so that padding at most doubles the work.
        starts, buckets = offsets_of(lengths)[:-1], lengths.log2().ceil()
        batches = [(buckets == bucket).nonzero()[:, 0] for bucket in buckets.unique()]
        vectors = []
        for runs in batches:
            steps = torch.arange(int(lengths[runs].max()), device="cpu")
            inside = steps < lengths[runs, None]  # (runs, longest)
            padded = patches[upload(starts[runs, None] + steps * inside, patches.device)]
            mask = None if inside.all() else upload(inside[:, None, None], patches.device)
            vectors.append(self.attention(padded, attn_mask=mask))
        in_order = torch.cat(vectors)[upload(torch.cat(batches).argsort(), patches.device)]
        return F.normalize(in_order.float(), dim=1)


def motion_weights(frame: Tensor, frames: Tensor) -> Tensor:
    """A ramp from -1 to 1 over a group's frames, so that a still gives no motion and a reversal negates it."""
    return (2 * frame + 1 - frames) / (frames - 1).clamp(min=1)


def _motion(frame_vectors: Tensor, frames: Tensor) -> Tensor:
    """(all frames, D) -> (groups, D). A mean over time cannot tell a clip from its reverse; this can."""
    steps = torch.arange(MAX_GROUP_FRAMES, device="cpu")
    inside = steps < frames[:, None]  # (groups, 4)
    rows, weights = offsets_of(frames)[:-1, None] + steps * inside, motion_weights(steps, frames[:, None]) * inside
    device = frame_vectors.device
    return (frame_vectors[upload(rows, device)] * upload(weights, device)[..., None]).sum(1)


def mean_direction(rows: Tensor, lengths: Tensor) -> Tensor:
    """The mean of each run of rows, as a float32 unit vector: (rows, D) -> (runs, D). `lengths` is on the host."""
    offsets = upload(offsets_of(lengths)[:-1], rows.device)
    return F.normalize(F.embedding_bag(torch.arange(len(rows), device=rows.device), rows.float(), offsets), dim=1)


def input_vectors(per_group: Tensor, seconds: Tensor, groups_per_input: Tensor) -> Tensor:
    """The mean of each input's groups, weighted by their duration: (groups, D) -> (inputs, D)."""
    weights = torch.cat([each if each.sum() > 0 else each + 1 for each in seconds.split(groups_per_input.tolist())])
    return mean_direction(per_group * upload(weights.float(), per_group.device)[:, None], groups_per_input)
