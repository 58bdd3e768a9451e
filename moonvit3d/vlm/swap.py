"""Replaces the vision tower of transformers' Kimi K2.5."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Kimi_K25VisionModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from moonvit3d.checkpoints.families import moonshot
from moonvit3d.model.tower import Tower

Model = TypeVar("Model", bound=nn.Module)


class KimiVisionTower(nn.Module):
    """Drop-in replacement for `Kimi_K25VisionModel`. Its state dict keeps transformers' names.

    Args:
        original: The tower whose weights it takes.
        backend: The back end that runs it.
    """

    def __init__(self, original: Any, backend: str) -> None:
        super().__init__()
        self.config, self.merge_kernel_size = original.config, original.merge_kernel_size
        config = moonshot.read_config({"model_type": "kimi_k25", "vision_config": original.config.to_dict()}, {})
        with torch.device("meta"):
            self.tower = Tower(replace(config, projector="none"), backend)
        self.load_state_dict(moonshot.convert(config, original.state_dict())[1], assign=True)
        self.requires_grad_(any(parameter.requires_grad for parameter in original.parameters()))
        self.train(original.training)
        self.gradient_checkpointing = original.is_gradient_checkpointing  # transformers sets this by name
        self.register_state_dict_post_hook(_export_transformers_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_import_transformers_names)  # type: ignore[no-untyped-call]

    @property
    def dtype(self) -> torch.dtype:
        return self.tower.patch_embed.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.tower.patch_embed.weight.device

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, **language_options: Any) -> BaseModelOutputWithPooling:
        """Encode packed patches.

        Args:
            pixel_values: (patches, 3, P, P).
            grid_thw: (groups, 3).
            **language_options: transformers passes on the language model's options, which are ignored.

        Returns:
            Only `pooler_output`, (tokens, 4, hidden).
        """
        self.tower.grad_checkpointing = self.gradient_checkpointing
        return BaseModelOutputWithPooling(pooler_output=self.tower(pixel_values, grid_thw))


def _take(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}


def _put(state: dict[str, Tensor], prefix: str, tensors: Mapping[str, Tensor]) -> None:
    state.update({prefix + name.removeprefix("vision_tower."): tensor for name, tensor in tensors.items()})


def _export_transformers_names(
    module: KimiVisionTower, state: dict[str, Tensor], prefix: str, _metadata: object
) -> None:
    _put(state, prefix, moonshot.to_transformers(_take(state, prefix), module.config.num_attention_heads))


def _import_transformers_names(module: KimiVisionTower, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    _put(state, prefix, moonshot.convert(module.tower.config, _take(state, prefix))[1])


def swap_vision_tower(model: Model, *, backend: str = "auto") -> Model:
    """Replace Kimi's tower in place, keeping its weights, device and dtype.

    Args:
        model: A `Kimi_K25ForConditionalGeneration`.
        backend: The back end that runs the new tower.

    Returns:
        The same model.

    Raises:
        ValueError: It is another kind of model, or its tower is quantized, offloaded or split over devices.
    """
    owner: Any = getattr(model, "model", model)
    original = getattr(owner, "vision_tower", None)
    if isinstance(original, KimiVisionTower):
        return model
    if not isinstance(original, Kimi_K25VisionModel):
        raise ValueError(
            f"swap_vision_tower takes transformers' Kimi K2.5, not a {type(model).__name__}. "
            "For other language models, use VideoLM.attach."
        )

    devices = {parameter.device for parameter in original.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise ValueError("The vision tower is offloaded or split over devices. Put it on one device in device_map.")
    if not all(parameter.is_floating_point() and parameter.element_size() > 1 for parameter in original.parameters()):
        raise ValueError("The vision tower is quantized. Leave it out of the quantization.")

    owner.vision_tower = KimiVisionTower(original, backend)
    return model
