"""MoonViT-3D: the tower and its heads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from moonvit3d._utils.checks import require_choice
from moonvit3d._utils.files import StrPath
from moonvit3d.checkpoints import TextEncoderFiles, open_checkpoint, save_checkpoint
from moonvit3d.checkpoints.identity import IdentityTracker, fingerprint
from moonvit3d.config import ModelIdentity, MoonViT3DConfig, require_config
from moonvit3d.model.backends.int8 import quantize_blocks
from moonvit3d.model.backends.selection import BACKENDS
from moonvit3d.model.batches import pack_clips
from moonvit3d.model.heads import PackedInputs, Projector, VectorHead, Vectors, input_vectors
from moonvit3d.model.loading import identify, read_strictly, resolve_running
from moonvit3d.model.tower import Tower
from moonvit3d.sampling import Sampling, sampling_or_default


class MoonViT3D(nn.Module):
    """The network, with random weights. `from_pretrained` loads trained ones.

    Args:
        config: The architecture.
        backend: "auto", "cpu", "triton" or "torch".

    Raises:
        ValueError: The config is of another type, or the back end is unknown.
    """

    def __init__(self, config: MoonViT3DConfig, *, backend: str = "auto") -> None:
        super().__init__()
        require_config(config)
        require_choice("backend", backend, BACKENDS)
        self._config = config
        self.tower = Tower(config, backend)
        self.projector = Projector(config)
        self.vector_head = VectorHead(config)
        self.text_encoder_files: TextEncoderFiles | None = None
        self.saved_sampling = Sampling()  # of the VLM that it was loaded from
        self.identity_tracker = IdentityTracker()

    def forward(
        self, pixel_values: Tensor, grid_thw: Tensor | None = None, *, sampling: Sampling | None = None
    ) -> Tensor:
        """Encode packed groups, or a batch of clips, into tokens.

        Args:
            pixel_values: Normalised patches, (patches, 3, P, P). Without `grid_thw`, normalised clips, (B, T, 3, H, W),
                which are cut into groups. Their last rows and columns are ignored if they do not fill a token.
            grid_thw: (groups, 3): frames, patch rows and patch columns. On the CPU, nothing waits for the device.
            sampling: Its `frames_apart` overrides the config's, for inference only. Clips also take `frames_per_group`.

        Returns:
            (tokens, width), or for clips (B, tokens, width).

        Raises:
            ValueError: The input has another shape, or the override differs while gradients are on.
        """
        if isinstance(grid_thw, Sampling):
            raise ValueError("The second argument is grid_thw. Pass a Sampling by name: model(videos, sampling=...).")
        packed = pack_clips(pixel_values, self.config, sampling) if grid_thw is None else (pixel_values, grid_thw)
        pooled = self.tower(*packed, frames_apart=_override(sampling))
        with self.tower.resolve_backend().linear_layers():
            tokens: Tensor = self.projector(pooled)
        return tokens.unflatten(0, (len(pixel_values), -1)) if grid_thw is None else tokens

    def forward_features(
        self, pixel_values: Tensor, grid_thw: Tensor, *, layers: Sequence[int] = (-1,), sampling: Sampling | None = None
    ) -> list[Tensor]:
        """Give the outputs of blocks, (patches, hidden) each, before the final norm and any pooling.

        `layers` holds the blocks' indices; one that does not exist raises a ValueError. Later blocks do not run.
        The other arguments are those of `forward`, for packed patches.
        """
        return self.tower.forward_features(pixel_values, grid_thw, layers, _override(sampling))

    @torch.no_grad()
    def attention_maps(
        self,
        pixel_values: Tensor,
        grid_thw: Tensor,
        query: int,
        *,
        layers: Sequence[int] = (-1,),
        sampling: Sampling | None = None,
    ) -> list[Tensor]:
        """Give one patch's attention weights, with RoPE. Memory is linear in the patches.

        `query` is the patch's index in `pixel_values`, which in the first group is (frame * rows + row) * columns +
        column. The other arguments and the errors are those of `forward_features`.

        Returns:
            For each layer, float32 (heads, frames, rows, columns) over the query's group. Each head sums to 1.
        """
        return self.tower.attention_maps(pixel_values, grid_thw, query, layers, _override(sampling))

    def forward_vectors(self, pixel_values: Tensor, grid_thw: Tensor, *, sampling: Sampling | None = None) -> Tensor:
        """As `forward` on packed patches, but give the float32 unit vectors of `Encoder.encode`, (groups, width)."""
        grid_thw = torch.as_tensor(grid_thw).cpu()
        return self.vectors_and_tokens(pixel_values, grid_thw, _override(sampling), with_tokens=False)[0]

    def embed(self, packed: PackedInputs | Tensor, sampling: Sampling | None = None) -> Vectors:
        """Give the vectors that `Encoder.encode` gives, with gradients.

        Args:
            packed: From `pack`, or normalised clips, (B, T, 3, H, W), as for `forward`.
            sampling: As for `forward`. By default the one that `pack` was given.

        Returns:
            `per_group` and `per_input`.

        Raises:
            ValueError: The batch is empty, or has another shape.
        """
        if not isinstance(packed, PackedInputs):
            pixel_values, grid_thw = pack_clips(packed, self.config, sampling)
            per_group = self.forward_vectors(pixel_values, grid_thw, sampling=sampling)
            groups_per_clip = grid_thw.new_full((len(packed),), len(grid_thw) // len(packed))
            return Vectors(per_group, input_vectors(per_group, grid_thw[:, 0], groups_per_clip))

        sampling = sampling_or_default(sampling).over(Sampling(frames_apart=packed.frames_apart))
        per_group = self.forward_vectors(packed.pixel_values, packed.grid_thw, sampling=sampling)
        seconds = packed.end_seconds - packed.start_seconds
        return Vectors(per_group, input_vectors(per_group, seconds, packed.groups_per_input))

    def vectors_and_tokens(
        self, pixel_values: Tensor, grid_thw: Tensor, frames_apart: bool | None, with_tokens: bool
    ) -> tuple[Tensor, Tensor | None]:
        """(groups, width) and (tokens, width), from one run of the tower. `grid_thw` is on the host."""
        pooled, patches = self.tower(pixel_values, grid_thw, frames_apart=frames_apart, return_patches=True)
        with self.tower.resolve_backend().linear_layers():
            vectors = self.vector_head.group_vectors(patches, pooled, grid_thw)
            return vectors, self.projector(pooled) if with_tokens else None

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """With `enable`, recompute each block in the backward pass instead of keeping its activations."""
        self.tower.grad_checkpointing = enable

    @property
    def device(self) -> torch.device:
        return self.tower.patch_embed.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.tower.patch_embed.weight.dtype

    @property
    def config(self) -> MoonViT3DConfig:
        return self._config

    @config.setter
    def config(self, config: MoonViT3DConfig) -> None:
        self._config = self.tower.config = config

    def extra_repr(self) -> str:
        return f"frames_apart={self.config.frames_apart}"

    @property
    def identity(self) -> ModelIdentity:
        """The checkpoint's identity, until the weights change."""
        return self.identity_tracker.current(self.config, self)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        quantize: str | None = None,
        frames_apart: bool | None = None,
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a checkpoint strictly. Only files that hold vision tensors are fetched.

        Args:
            source: A hub id or a folder.
            device: By default a GPU if there is one.
            dtype: By default bfloat16 on a GPU that has it, and float32 otherwise.
            backend: "auto", "cpu", "triton" or "torch".
            quantize: "int8" for faster, approximate inference on a CPU. "auto", where no dtype is given, takes the
                fastest precision that keeps this model's results on this hardware.
            frames_apart: Sets `config.frames_apart`. False lets a released SigLIP or SmolVLM learn the order of frames.
            revision: A branch, tag or commit on the hub.
            cache_dir: Where hub files are kept.
            token: For a private or gated repository.
            local_files_only: Use only what is cached.

        Returns:
            The model, in evaluation mode.

        Raises:
            CheckpointError: The checkpoint cannot be found, read or matched to its config.
            ValueError: The options cannot run here.
        """
        hub: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir, "token": token}
        opened = cache(partial(open_checkpoint, source, local_files_only=local_files_only, **hub))
        device, dtype, quantize = resolve_running(lambda: opened().config, device, dtype, backend, quantize)
        checkpoint = opened()
        checkpoint.config = checkpoint.config.with_method(frames_apart)
        model, config, stored = read_strictly(checkpoint, lambda config: cls(config, backend=backend))
        # Copies, because the tensors are mapped from files that may be replaced while the model lives.
        model.load_state_dict({name: each.to(device, dtype, copy=True) for name, each in stored.items()}, assign=True)
        model.identity_tracker = identify(checkpoint, config, stored, model)
        del stored  # on Windows these are copies too, and quantizing needs memory
        model.tower.warns_of_order = frames_apart is None
        model.saved_sampling, model.text_encoder_files = checkpoint.sampling, checkpoint.text_encoder_files
        if quantize == "int8":
            model.quantize_int8()
        with torch.no_grad():
            model.tower.resolve_backend()  # a back end that cannot run says so now
        return model.eval()

    def quantize_int8(self) -> None:
        """What `quantize="int8"` does after loading. The model keeps its fingerprint."""
        identity = replace(self.identity, quantize="int8")
        quantize_blocks(self.tower.blocks)
        self.identity_tracker = IdentityTracker(identity, fingerprint(self.config, self.state_dict()), self)

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a standalone folder that loads back bit for bit, with the text encoder if there is one.

        Args:
            folder: May be new, hold other things, or hold an earlier save.

        Raises:
            CheckpointError: The folder holds another kind of model.
            ValueError: The model is quantized, or has unmerged adapters or other layers than its config describes.
        """
        if self.identity.quantize:
            raise ValueError("A quantized model cannot be saved. Save the float model, and quantize it when loading.")

        with torch.device("meta"):
            loadable = MoonViT3D(self.config).state_dict()
        tensors = self.state_dict()
        held, needed = ({(name, each.shape) for name, each in state.items()} for state in (tensors, loadable))
        if held != needed:
            raise ValueError(
                f"The model's tensors differ from its config's, such as {min(held - needed or needed - held)[0]}, so "
                "the saved folder could not be loaded. If it has adapters, call peft's merge_and_unload() first."
            )
        save_checkpoint(folder, self.config, tensors, self.text_encoder_files, self.identity_tracker.rounded_from)


def _override(sampling: Sampling | None) -> bool | None:
    return sampling_or_default(sampling).frames_apart
