"""The network: modules on tensors, which know nothing of files or frames."""

from moonvit3d.model.moonvit import MoonViT3D

__all__ = ["MoonViT3D"]
