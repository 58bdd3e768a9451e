"""Replaces the vision tower of transformers' Kimi K2.5."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from einops import rearrange
from torch import Tensor, nn
from transformers import Kimi_K25VisionModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.modeling_utils import ModuleUtilsMixin

from moonvit3d._utils.checks import is_peft_model, require_merged
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model import MoonViT3D
from moonvit3d.model.tower import Tower

Model = TypeVar("Model", bound=nn.Module)
_TOWER_FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_size", "patch_size", "norm",
    "norm_eps", "bias", "position_table_size", "position_interpolation", "time_embedding", "rope_theta", "merge_size",
    "frames_apart",
)  # fmt: skip


class _AttentionProjections(nn.Module):
    """The four projections of transformers' attention. Calling it gives what the fused `wqkv` gives."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.heads, self.proj = attention.num_heads, attention.proj
        self.q_proj, self.k_proj, self.v_proj = attention.q_proj, attention.k_proj, attention.v_proj

    def forward(self, x: Tensor) -> Tensor:
        """transformers' RoPE pairs channel i with i + d/2, where Moonshot's pairs neighbours."""
        interleave = "n (heads two pairs) -> n (heads pairs two)"
        q, k = (rearrange(layer(x), interleave, heads=self.heads, two=2) for layer in (self.q_proj, self.k_proj))
        return torch.cat([q, k, self.v_proj(x)], dim=1)


def _layers_of(layer: Any) -> nn.ModuleDict:
    """Without the class of transformers' block, which FSDP would shard and then expect to be called."""
    mlp = nn.ModuleDict({"fc1": layer.mlp.fc1, "fc2": layer.mlp.fc2})
    attention = _AttentionProjections(layer.attn)
    return nn.ModuleDict({"norm1": layer.norm1, "norm2": layer.norm2, "attn": attention, "mlp": mlp})


class KimiVisionTower(nn.Module, ModuleUtilsMixin):
    """Replaces `Kimi_K25VisionModel`, and keeps its layers' names, so that checkpoints and adapters fit both."""

    tower: Tower  # runs those layers, and is not a submodule

    def __init__(self, original: Any, backend: str) -> None:
        super().__init__()
        self.config, self.merge_kernel_size = original.config, original.merge_kernel_size
        self.patch_embed = original.patch_embed
        self.layers: Any = nn.ModuleList(map(_layers_of, original.layers))
        self.final_layernorm = original.final_layernorm
        self.train(original.training)
        self.gradient_checkpointing = original.is_gradient_checkpointing  # transformers sets this by name

        config = moonshot.read_config({"model_type": "kimi_k25", "vision_config": original.config.to_dict()}, {})
        with torch.device("meta"):
            vars(self)["tower"] = Tower(replace(config, projector="none"), backend)
        self._bind_layers()

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, **language_options: Any) -> BaseModelOutputWithPooling:
        """Gives only `pooler_output`, (tokens, 4, hidden). transformers passes on the language model's options."""
        self._bind_layers()  # peft replaces layers, and so does merging
        self.tower.grad_checkpointing = self.gradient_checkpointing
        return BaseModelOutputWithPooling(pooler_output=self.tower(pixel_values, grid_thw))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _bind_layers(self) -> None:
        tower: Any = self.tower
        tower.patch_embed, tower.final_norm = self.patch_embed.proj, self.final_layernorm
        tower.positions._parameters["space"] = self.patch_embed.pos_emb.position_embeddings  # may be a plain tensor
        for block, layer in zip(tower.blocks, self.layers, strict=True):
            block.norm0, block.wqkv, block.wo, block.norm1 = layer.norm1, layer.attn, layer.attn.proj, layer.norm2
            block.mlp.fc1, block.mlp.fc2 = layer.mlp.fc1, layer.mlp.fc2


def swap_vision_tower(model: Model, encoder: Encoder | MoonViT3D | None = None, *, backend: str = "auto") -> Model:
    """Replace Kimi's tower in place, keeping its weights, adapters, device and dtype, and return the model.

    Args:
        model: A `Kimi_K25ForConditionalGeneration`.
        encoder: One that was extracted from this Kimi and trained. Its tower's and projector's weights are copied in.
        backend: The back end that runs the new tower.

    Raises:
        ValueError: It is another kind of model, its tower is quantized, offloaded or split over devices, or the
            encoder does not fit it.
    """
    base = model.get_base_model() if is_peft_model(model) else model  # type: ignore[operator]
    owner: Any = getattr(base, "model", base)
    original = getattr(owner, "vision_tower", None)
    if not isinstance(original, Kimi_K25VisionModel | KimiVisionTower):
        raise ValueError(f"The model is a {type(model).__name__}, not Kimi K2.5. For other models, use VideoLM.attach.")

    devices = {parameter.device for parameter in original.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise ValueError("The vision tower is offloaded or split over devices. Put it on one device in device_map.")
    if not all(parameter.is_floating_point() and parameter.element_size() > 1 for parameter in original.parameters()):
        raise ValueError("The vision tower is quantized. Leave it out of the quantization.")

    tower = original if isinstance(original, KimiVisionTower) else KimiVisionTower(original, backend)
    if encoder is not None:
        _copy_weights(encoder.model if isinstance(encoder, Encoder) else encoder, tower, owner.mm_projector)
    owner.vision_tower = tower
    return model


def _copy_weights(source: MoonViT3D, tower: KimiVisionTower, projector: nn.Module) -> None:
    """Everything is checked before anything is copied."""
    halves = nn.ModuleDict({"vision_tower": tower, "mm_projector": projector})
    ours, kimis = source.config, tower.tower.config
    require_merged(source, "The encoder")
    require_merged(halves, "Kimi's tower or projector")
    if name := next((name for name in _TOWER_FIELDS if getattr(ours, name) != getattr(kimis, name)), None):
        raise ValueError(f"The encoder has {name}={getattr(ours, name)}, and Kimi's tower {getattr(kimis, name)}.")
    if source.identity.quantize:
        raise ValueError("The encoder is quantized. Load it without quantize.")

    tensors, targets = moonshot.to_transformers(ours, source.state_dict()), halves.state_dict()
    if {name: each.shape for name, each in tensors.items()} != {name: each.shape for name, each in targets.items()}:
        warnings.warn("The encoder has no projector for this language model, so Kimi keeps its own.", stacklevel=3)
        tensors = {name: each for name, each in tensors.items() if name.startswith("vision_tower.")}
    halves.load_state_dict(targets | tensors)
