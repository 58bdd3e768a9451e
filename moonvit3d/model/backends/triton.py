"""The "triton" back end: our GPU kernels around torch's matrix products."""

import torch
from torch import Tensor, nn

from moonvit3d.model.backends.fusing import is_plain_inference, is_stock, norm_arguments
from moonvit3d.model.backends.reference import Backend
from moonvit3d.model.layout import Sequences, upload


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        try:
            from moonvit3d_kernels import add_norm, attention, launch, pool_merge, rope
        except ImportError as error:
            raise ValueError(f"Triton cannot be imported ({error}). Use backend='torch'.") from error
        launch.check_runnable(device, dtype)
        self._add_norm, self._attention = add_norm.add_norm, attention.attention
        self._pool_merge, self._rope, self._rope_in_place = pool_merge.pool_merge, rope.rope, rope.rope_in_place_op

    def run_block(self, block: nn.Module, x: Tensor, sequences: Sequences) -> Tensor:
        if not (is_plain_inference(x) and is_stock(block)):
            return super().run_block(block, x, sequences)

        # `Block.forward`, with RoPE in place and the first residual add inside the norm.
        qkv = block.wqkv(block.norm0(x)).unflatten(-1, block.qkv_shape)
        if sequences.rotary is not None:
            self._rope_in_place(qkv, sequences.rotary)
        update = block.wo(self.attend(qkv, sequences._replace(rotary=None)).flatten(1))
        x, normed = self.add_norm(x, update, *norm_arguments(block.norm1))
        return x.add_(block.mlp(normed))

    def rope(self, qkv: Tensor, rotary: Tensor) -> Tensor:
        return self._rope(qkv, rotary)

    def attention(self, qkv: Tensor, sequences: Sequences) -> Tensor:
        return self._attention(qkv, sequences.cu_seqlens)

    def add_norm(
        self, x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, update, weight, bias, eps, rms)

    def pool_merge(self, x: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
        return self._pool_merge(x, index, offsets)


class SdpaBackend(TritonBackend):
    """Our kernels around torch's `scaled_dot_product_attention`."""

    name = "triton+sdpa"
    attention = Backend.attention


class VarlenBackend(TritonBackend):
    """Our kernels around torch's own packed attention."""

    name = "triton+varlen_attn"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        from torch.nn.attention.varlen import varlen_attn

        super().__init__(device, dtype)
        self._varlen_attn = varlen_attn

    def attention(self, qkv: Tensor, sequences: Sequences) -> Tensor:
        q, k, v = qkv.unbind(1)
        offsets, longest = upload(sequences.cu_seqlens, qkv.device), sequences.max_seqlen
        output = self._varlen_attn(q, k, v, offsets, offsets, longest, longest)
        assert isinstance(output, Tensor)
        return output
