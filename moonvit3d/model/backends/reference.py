"""The "torch" back end: plain PyTorch that calls every submodule. The others must give its result."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from torch import Tensor, nn

from moonvit3d.model.layout import Sequences
from moonvit3d_kernels import reference


class Backend:
    """Differentiable, and runs on any device in any dtype."""

    name = "torch"
    kernels: str | None = None  # which build of its kernels a back end uses, where there are several

    def run_block(self, block: nn.Module, x: Tensor, sequences: Sequences) -> Tensor:
        for_drop_path = [sequences.cu_seqlens] if getattr(block, "drops_paths", False) else []
        output: Tensor = block(x, partial(self.attend, sequences=sequences), *for_drop_path)
        return output

    def linear_layers(self) -> AbstractContextManager[object]:
        """A context in which `F.linear` runs as fast as this back end can make it."""
        return nullcontext()

    def attend(self, qkv: Tensor, sequences: Sequences) -> Tensor:
        """RoPE, then attention: (patches, 3, heads, d) -> (patches, heads, d)."""
        if sequences.rotary is not None:
            qkv = self.rope(qkv, sequences.rotary)
        return self.attention(qkv, sequences)

    def rope(self, qkv: Tensor, rotary: Tensor) -> Tensor:
        return reference.rope(qkv, rotary)

    def attention(self, qkv: Tensor, sequences: Sequences) -> Tensor:
        return reference.attention(qkv, sequences.cu_seqlens)

    def add_norm(
        self, x: Tensor, update: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
    ) -> tuple[Tensor, Tensor]:
        return reference.add_norm(x, update, weight, bias, eps, rms)

    def pool_merge(self, x: Tensor, index: Tensor, offsets: Tensor) -> Tensor:
        return reference.pool_merge(x, index, offsets)
