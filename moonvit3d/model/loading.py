"""Fills a model from a checkpoint, strictly, on the device and in the precision that it will run with."""

import logging
from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import torch
from torch import Tensor, nn

from moonvit3d._utils.checks import require_choice
from moonvit3d._utils.console import printable
from moonvit3d.checkpoints import Checkpoint
from moonvit3d.checkpoints.families.family import TIME_WEIGHT
from moonvit3d.checkpoints.identity import IdentityTracker, fingerprint
from moonvit3d.config import ModelIdentity, MoonViT3DConfig
from moonvit3d.model.backends.int8 import check_int8, has_good_int8
from moonvit3d.model.backends.primitives import has_bfloat16
from moonvit3d.model.backends.selection import BACKENDS

Model = TypeVar("Model", bound=nn.Module)
logger = logging.getLogger(__name__)
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
_SAFE_IN_INT8 = {("attention", "none"), ("mean", "linear")}  # (vector pooling, projector): SigLIP and SmolVLM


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


def identify(
    checkpoint: Checkpoint, config: MoonViT3DConfig, stored: dict[str, Tensor], model: nn.Module
) -> IdentityTracker:
    """The identity of a model that was just filled with these tensors."""
    dtype = next(model.parameters()).dtype
    as_stored = fingerprint(config, stored, **checkpoint.records)
    is_rounded = any(torch.promote_types(tensor.dtype, dtype) != dtype for tensor in stored.values())
    as_held = fingerprint(config, model.state_dict()) if is_rounded or checkpoint.records else as_stored
    original = checkpoint.rounded_from.get(as_stored, as_stored)
    return IdentityTracker(ModelIdentity(original, checkpoint.files.source, checkpoint.files.revision), as_held, model)


def stored_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    """The narrowest dtype that holds them all. The time table does not count, since loading makes it float32."""
    dtypes = (each.dtype for name, each in tensors.items() if each.is_floating_point() and TIME_WEIGHT not in name)
    return reduce(torch.promote_types, dtypes)


def resolve_running(
    config: Callable[[], MoonViT3DConfig],
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    backend: str,
    quantize: str | None,
) -> tuple[torch.device, torch.dtype, str | None]:
    """A loader's device, dtype and quantization. Bad options are refused before the config is asked for."""
    require_choice("backend", backend, BACKENDS)
    require_choice("quantize", quantize, (None, "int8", "auto"))
    device = resolve_device("cpu" if device is None and (quantize == "int8" or backend == "cpu") else device)
    wants_fastest = quantize == "auto" and dtype is None
    dtype = resolve_dtype(dtype, device)
    if quantize == "int8":
        check_int8(device, dtype, backend)
    if wants_fastest and device.type == "cpu" and backend != "triton":  # Triton's interpreter has no bfloat16
        dtype, quantize = fastest_cpu_precision(config(), backend)
    return device, dtype, quantize


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"The device '{device}' cannot be used ({reason}). Leave it unset, or use 'cpu'.") from error


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """By default bfloat16 on a GPU that has it, and otherwise float32: emulated bfloat16 is 8 times slower."""
    if dtype is None:
        is_supported = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_supported else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name == "int8":
        raise ValueError('For int8, leave dtype unset. Pass quantize="int8", or --quantize int8 if the command has it.')
    require_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def fastest_cpu_precision(config: MoonViT3DConfig, backend: str) -> tuple[torch.dtype, str | None]:
    """The dtype and the quantization. int8 is chosen only for the kinds of model that were measured with it."""
    if (config.vector_pooling, config.projector) in _SAFE_IN_INT8 and backend != "torch" and has_good_int8():
        return torch.float32, "int8"
    return torch.bfloat16 if has_bfloat16() else torch.float32, None
