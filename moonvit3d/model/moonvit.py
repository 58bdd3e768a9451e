"""MoonViT-3D: the tower and its heads, with loading and saving."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from moonvit3d._utils.paths import StrPath
from moonvit3d._utils.validation import require_choice
from moonvit3d.checkpoints import Checkpoint, TextEncoderFiles, check_save_folder, open_checkpoint, save_checkpoint
from moonvit3d.checkpoints.identity import ModelIdentity, change_stamp, fingerprint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model.backends.int8 import check_int8, quantize_blocks
from moonvit3d.model.backends.selection import BACKENDS
from moonvit3d.model.heads import Projector, VectorHead
from moonvit3d.model.placement import resolve_device, resolve_dtype
from moonvit3d.model.tower import Tower


class MoonViT3D(nn.Module):
    """`MoonViT3D(config)` has random weights. `from_pretrained` loads trained ones."""

    def __init__(self, config: MoonViT3DConfig, *, backend: str = "auto") -> None:
        super().__init__()
        require_choice("backend", backend, BACKENDS)
        self.config = config
        self.tower = Tower(config, backend)
        self.projector = Projector(config)
        self.vector_head = VectorHead(config)
        self.text_encoder_files: TextEncoderFiles | None = None
        self._identity: ModelIdentity | None = None
        self._stamp: object = None  # the state of the weights when the identity was last right

    def forward(self, pixel_values: Tensor, grid_thw: Tensor) -> Tensor:
        """Normalised patches, (patches, 3, P, P), and their grids, (groups, 3) -> (tokens, width).

        Keep `grid_thw` on the CPU, and the pass never waits for the device.
        """
        tokens: Tensor = self.projector(self.tower(pixel_values, grid_thw))
        return tokens

    def forward_features(
        self, pixel_values: Tensor, grid_thw: Tensor, *, layers: Sequence[int] = (-1,)
    ) -> list[Tensor]:
        """The output of each of these blocks, (patches, hidden), before the final norm and any pooling."""
        return self.tower.forward_features(pixel_values, grid_thw, layers)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass instead of keeping its activations."""
        self.tower.grad_checkpointing = enable

    @property
    def device(self) -> torch.device:
        return self.tower.patch_embed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.tower.patch_embed.weight.dtype

    @property
    def identity(self) -> ModelIdentity:
        """The checkpoint's identity, until the weights change."""
        stamp = change_stamp(self)
        if self._identity is None or stamp != self._stamp:
            current = fingerprint(self.config, self.state_dict())
            if self._identity is None or current != self._identity.fingerprint:
                self._identity = ModelIdentity(current, quantize=self._identity.quantize if self._identity else None)
            self._stamp = stamp
        return self._identity

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        quantize: str | None = None,
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load from a hub id or a folder, strictly. Only files that hold vision tensors are fetched."""
        require_choice("backend", backend, BACKENDS)
        require_choice("quantize", quantize, (None, "int8"))
        device = resolve_device("cpu" if quantize and device is None else device)
        dtype = resolve_dtype(dtype, device)
        if quantize:
            check_int8(device, dtype, backend)
        checkpoint = open_checkpoint(
            source, revision=revision, cache_dir=cache_dir, token=token, local_files_only=local_files_only
        )
        model = cls._from_checkpoint(checkpoint, device, dtype, backend)
        if quantize:
            model._quantize()
        with torch.no_grad():
            model.tower.ops()  # a back end that cannot run says so now
        return model

    @classmethod
    def _from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, backend: str) -> Self:
        model, tensors = cls._read_strictly(checkpoint, backend)
        # Copies, because the tensors are mapped from files that may be replaced while the model lives.
        model.load_state_dict({name: t.to(device, dtype, copy=True) for name, t in tensors.items()}, assign=True)
        model.text_encoder_files, files = checkpoint.text_encoder_files, checkpoint.files
        model._identity = ModelIdentity(fingerprint(model.config, tensors), files.source, files.revision)
        model._stamp = change_stamp(model)
        return model.eval()

    @classmethod
    def _read_strictly(cls, checkpoint: Checkpoint, backend: str = "auto") -> tuple[Self, dict[str, Tensor]]:
        """A model without storage, and exactly the tensors that fill it."""
        config, tensors = checkpoint.read()
        with torch.device("meta"):
            model = cls(config, backend=backend)
        checkpoint.check(tensors, {name: tensor.shape for name, tensor in model.state_dict().items()})
        return model, tensors

    def _quantize(self) -> None:
        identity = replace(self.identity, quantize="int8")  # it stays the same model, less exactly computed
        quantize_blocks(self.tower.blocks)
        self._identity, self._stamp = identity, change_stamp(self)

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a standalone folder that loads back bit for bit, with the text encoder if there is one."""
        if self._identity and self._identity.quantize:
            raise ValueError("A quantized model cannot be saved. Save the float model, and quantize it when loading.")
        save_checkpoint(folder, self.config, self.state_dict(), self.text_encoder_files)


def extract_encoder(source: StrPath, folder: StrPath) -> None:
    """Like loading and then saving, but the tensors keep the dtype that they were stored in."""
    if Path(folder).resolve() == Path(source).resolve():
        raise ValueError(f"{folder}: the output would overwrite the source. Choose another folder.")
    check_save_folder(folder)
    checkpoint = open_checkpoint(source)
    model, tensors = MoonViT3D._read_strictly(checkpoint)
    save_checkpoint(
        folder, model.config, {name: t.clone() for name, t in tensors.items()}, checkpoint.text_encoder_files
    )
