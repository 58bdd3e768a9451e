"""Fills a model from a checkpoint, strictly."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from moonvit3d._utils.console import printable
from moonvit3d.checkpoints import Checkpoint
from moonvit3d.checkpoints.identity import IdentityTracker, fingerprint
from moonvit3d.config import ModelIdentity, MoonViT3DConfig

Model = TypeVar("Model", bound=nn.Module)
logger = logging.getLogger(__name__)


def read_strictly(
    checkpoint: Checkpoint, build: Callable[[MoonViT3DConfig], Model]
) -> tuple[Model, MoonViT3DConfig, dict[str, Tensor]]:
    """A model without storage, its config, and exactly the tensors that fill it."""
    logger.info("Loading %s", printable(str(checkpoint.files.source)))
    config, tensors = checkpoint.read()
    with torch.device("meta"):
        model = build(config)
    checkpoint.check(tensors, {name: tensor.shape for name, tensor in model.state_dict().items()})
    return model, config, tensors


def load_model(
    checkpoint: Checkpoint, build: Callable[[MoonViT3DConfig], Model], device: torch.device, dtype: torch.dtype
) -> tuple[Model, IdentityTracker]:
    """The model in evaluation mode, and its identity."""
    model, config, stored = read_strictly(checkpoint, build)
    # Copies, because the tensors are mapped from files that may be replaced while the model lives.
    model.load_state_dict({name: t.to(device, dtype, copy=True) for name, t in stored.items()}, assign=True)

    as_stored = fingerprint(config, stored)
    is_rounded = any(torch.promote_types(tensor.dtype, dtype) != dtype for tensor in stored.values())
    as_held = fingerprint(config, model.state_dict()) if is_rounded else as_stored
    files = checkpoint.files
    identity = ModelIdentity(checkpoint.rounded_from.get(as_stored, as_stored), files.source, files.revision)
    return model.eval(), IdentityTracker(identity, as_held, model)
