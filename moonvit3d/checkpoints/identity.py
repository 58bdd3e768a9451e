"""Which model made an embedding: a fingerprint of config and weights, with where they came from."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from moonvit3d.checkpoints.families.family import with_time_table
from moonvit3d.config import UNFINGERPRINTED, ModelIdentity, MoonViT3DConfig


def _digest(tensor: Tensor) -> str:
    # As float32, so that widening a bfloat16 checkpoint does not make it another model.
    return hashlib.sha256(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data).hexdigest()


def fingerprint(config: MoonViT3DConfig, tensors: Mapping[str, Tensor], **records: object) -> str:
    """Stored files hold this value, so it must never change. Defaults are left out so that the config can grow.

    `records` are the retired config fields of a model that an earlier release saved, or the settings of adapters.
    """
    tensors = with_time_table(tensors)
    defaults = MoonViT3DConfig().to_dict() | {name: getattr(config, name) for name in UNFINGERPRINTED}
    settings = {name: value for name, value in config.to_dict().items() if value != defaults[name]} | records
    is_serial = any(tensor.is_mps for tensor in tensors.values())  # its ops crash when several threads call them
    with ThreadPoolExecutor(4) as pool:
        digests = dict(zip(tensors, (map if is_serial else pool.map)(_digest, tensors.values()), strict=True))
    return hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()


def adapter_settings(module: nn.Module) -> list[str]:
    """Which of peft's adapters are on, and how strongly. That changes the result without changing a weight."""
    names = ("active_adapter", "disable_adapters", "scaling")
    layers = (each for each in module.modules() if hasattr(each, "adapter_layer_names"))
    return [str([getattr(layer, name, None) for name in names]) for layer in layers]


def change_stamp(module: nn.Module) -> tuple[object, ...]:
    """A value that is quick to take, and that changes when the weights do.

    Version counters catch any in-place op. They miss writes through `.data`, so some values are compared too.
    """
    parameters = list(module.parameters())
    counters = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in parameters]
    samples: dict[torch.device, list[Tensor]] = {}  # a model may be split over devices, and offloaded to "meta"
    for p in parameters:
        samples.setdefault(p.device, []).append(p.detach().flatten()[:: p.numel() // 61 + 1].float())
    values = (torch.cat(each).cpu().numpy().tobytes() for device, each in samples.items() if device.type != "meta")
    return *counters, *values, adapter_settings(module)


class IdentityTracker:
    """Keeps a model's identity for as long as its weights stay as they are.

    `as_held` is the fingerprint of the weights in memory. It differs from the identity's if they were rounded or
    quantized, or if they were saved with config fields that have since been retired.
    """

    def __init__(
        self, identity: ModelIdentity | None = None, as_held: str = "", model: nn.Module | None = None
    ) -> None:
        self._identity, self._as_held = identity or ModelIdentity(""), as_held
        self._stamp = None if model is None else change_stamp(model)

    def current(self, config: MoonViT3DConfig, model: nn.Module) -> ModelIdentity:
        if (stamp := change_stamp(model)) != self._stamp:  # a copy has another stamp, but keeps its identity
            adapters = {"adapters": settings} if (settings := adapter_settings(model)) else {}
            if (as_held := fingerprint(config, model.state_dict(), **adapters)) != self._as_held:
                self._identity, self._as_held = ModelIdentity(as_held, quantize=self._identity.quantize), as_held
            self._stamp = stamp
        return self._identity

    @property
    def quantize(self) -> str | None:
        return self._identity.quantize

    @property
    def rounded_from(self) -> dict[str, str]:
        """What a saved copy needs to be known as the same model: {the weights' fingerprint: the identity's}."""
        return {} if self._as_held == self._identity.fingerprint else {self._as_held: self._identity.fingerprint}
