"""Recognises peft's adapters without importing peft."""

from torch import nn


def is_peft_model(model: object) -> bool:
    return hasattr(type(model), "get_base_model")


def require_merged(model: nn.Module, name: str) -> None:
    if is_peft_model(model) or any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            f"{name} has unmerged adapters, so the saved folder could not be loaded. "
            "Call peft's merge_and_unload() first, or save only the adapter with peft."
        )
