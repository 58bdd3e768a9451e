"""One transformer block. The MLP's layers have timm's names, fc1 and fc2, where Moonshot has fc0 and fc1."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.layout import upload

Norm = nn.LayerNorm | nn.RMSNorm
Attend = Callable[[Tensor], Tensor]  # RoPE and attention: (..., 3, heads, d) -> (..., heads, d)


def make_norm(config: MoonViT3DConfig) -> Norm:
    return (nn.RMSNorm if config.norm == "rmsnorm" else nn.LayerNorm)(config.hidden_size, eps=config.norm_eps)


def dense_attention(qkv: Tensor) -> Tensor:
    """(batch, length, 3, heads, d) -> (batch, length, heads, d). It needs no mask, so runtimes can fuse it."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class Mlp(nn.Module):
    """The same as timm's. Importing that one takes seconds, since it brings in torchvision and the compiler."""

    def __init__(self, width: int, hidden: int, output: int, *, bias: bool = True, approximate: str = "tanh") -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden, bias=bias)
        self.act = nn.GELU(approximate)
        self.fc2 = nn.Linear(hidden, output, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.fc2(self.act(self.fc1(x)))
        return output


class Block(nn.Module):
    def __init__(self, config: MoonViT3DConfig) -> None:
        super().__init__()
        self.qkv_shape = 3, config.num_attention_heads, config.head_size
        width, inner = config.hidden_size, config.num_attention_heads * config.head_size
        self.drop_path_rate = 0.0
        self.norm0 = make_norm(config)
        self.wqkv = nn.Linear(width, 3 * inner, bias=config.bias)
        self.wo = nn.Linear(inner, width, bias=config.bias)
        self.norm1 = make_norm(config)
        self.mlp = Mlp(width, config.intermediate_size, width, bias=config.bias)

    @property
    def drops_paths(self) -> bool:
        return self.training and self.drop_path_rate > 0

    def forward(self, x: Tensor, attend: Attend, cu_seqlens: Tensor | None = None) -> Tensor:
        """(patches, D) -> (patches, D). `attend` knows which patches belong together; `cu_seqlens` is for drop path."""
        qkv = self.wqkv(self.norm0(x)).unflatten(-1, self.qkv_shape)
        x = x + self._drop_path(self.wo(attend(qkv).flatten(-2)), cu_seqlens)
        x = x + self._drop_path(self.mlp(self.norm1(x)), cu_seqlens)
        return x

    def _drop_path(self, update: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """Stochastic depth. Rows are patches, so a branch is dropped for a whole sequence, not for a row."""
        if cu_seqlens is None:
            return update
        lengths = upload(cu_seqlens.diff(), update.device)
        scales = F.dropout(update.new_ones(len(lengths), 1), self.drop_path_rate, self.training)
        return update * scales.repeat_interleave(lengths, dim=0, output_size=update.shape[0])
