"""What follows the tower: the projector, which gives tokens, and the pooling that gives one vector per group."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from timm.layers.attention_pool import AttentionPoolLatent
from timm.layers.mlp import Mlp
from torch import Tensor, nn

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.tower import TanhGelu


class Projector(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        kind, merged, width, eps = config.projector, config.merged_size, config.token_size, config.projector_eps
        self.pre_norm = nn.LayerNorm(config.hidden_size, eps=eps) if kind == "prenorm_mlp" else nn.Identity()
        self.proj: nn.Module
        if kind == "none":
            self.proj = nn.Identity()
        elif kind == "linear":
            self.proj = nn.Linear(merged, width, bias=False)
        else:  # exact GELU here, unlike the blocks
            self.proj = Mlp(merged, merged, width, act_layer=nn.GELU, bias=kind == "prenorm_mlp")
        self.post_norm = nn.RMSNorm(width, eps=eps) if kind == "mlp_postnorm" else nn.Identity()

    def forward(self, pooled: Tensor) -> Tensor:
        """(tokens, merge^2, D) -> (tokens, width)."""
        tokens: Tensor = self.post_norm(self.proj(self.pre_norm(pooled).flatten(1)))
        return tokens


class VectorHead(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        self.attention = None
        if config.vector_pooling == "attention":
            self.attention = AttentionPoolLatent(
                config.hidden_size,
                num_heads=config.num_attention_heads,
                mlp_ratio=(config.intermediate_size + 0.5) / config.hidden_size,  # timm rounds the product down
                norm_layer=partial(nn.LayerNorm, eps=config.norm_eps),  # type: ignore[arg-type]
                act_layer=TanhGelu,  # type: ignore[arg-type]
            )

    def forward(self, pooled: Tensor, tokens_per_group: Sequence[int]) -> Tensor:
        """(tokens, merge^2, D) -> float32 unit vectors, (groups, D)."""
        groups = [group.flatten(0, 1) for group in pooled.split(list(tokens_per_group))]
        if self.attention is None:
            vectors = torch.stack([patches.float().mean(0) for patches in groups])
        else:
            vectors = torch.cat([self.attention(patches[None]) for patches in groups])
        return F.normalize(vectors.float(), dim=1)
