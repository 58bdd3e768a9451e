"""After this import, transformers' Auto classes load a saved encoder or VLM. The encoder's model is defined here.

Its files are our own, so `Encoder` opens what `Trainer` saves.
"""

# ruff: noqa: E402
from moonvit3d._utils.checks import require_extra

require_extra("transformers", "moonvit3d.transformers_models")

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import MODEL_MAPPING
from transformers.utils.generic import ModelOutput

from moonvit3d._utils.files import StrPath
from moonvit3d._utils.hub import hub_options
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import input_vectors
from moonvit3d.model.loading import stored_dtype
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm.configuration import MoonViT3DTransformersConfig, MoonViT3DVlmConfig
from moonvit3d.vlm.modeling import PackedModel


@dataclass
class MoonViT3DOutput(ModelOutput):
    last_hidden_state: Tensor | None = None  # (tokens, width), as `Embedding.tokens`
    pooler_output: Tensor | None = None  # (inputs, hidden), as `Embedding.vector`
    vectors: Tensor | None = None  # (groups, hidden), as `Embedding.vectors`
    hidden_states: tuple[Tensor, ...] | None = None  # (patches, hidden): the embeddings, and each block's output


class MoonViT3DModel(PackedModel):
    """Wraps a `MoonViT3D`, which is `.network`. The parameters keep their names."""

    config_class = MoonViT3DTransformersConfig
    main_input_name = "pixel_values"
    network: MoonViT3D

    def __init__(self, config: MoonViT3DTransformersConfig, network: MoonViT3D | None = None) -> None:
        super().__init__(config)
        vars(self)["network"] = network or MoonViT3D(MoonViT3DConfig.from_dict(config.config))  # not as a submodule
        for name, child in self.network.named_children():
            self.add_module(name, child)
        self.post_init()  # type: ignore[no-untyped-call]

    @property
    def vision(self) -> MoonViT3D:  # type: ignore[override]
        return self.network

    def forward(
        self,
        pixel_values: Tensor,
        grid_thw: Tensor,
        groups_per_input: Tensor | None = None,
        seconds_per_group: Tensor | None = None,
        sampling: Sampling | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Encode what the processor gives.

        Args:
            pixel_values: Normalised patches, (patches, 3, P, P).
            grid_thw: (groups, 3).
            groups_per_input: (inputs,). Without it, each group is an input.
            seconds_per_group: (groups,): each group's weight in its input's vector. Without it, they are equal.
            sampling: As for `MoonViT3D.forward`.
            output_hidden_states: Also give the features before each block and after the last. The tower runs again.
            return_dict: False gives a tuple.

        Returns:
            A `MoonViT3DOutput`.
        """
        network, frames_apart = self.network, sampling_or_default(sampling).frames_apart
        vectors, tokens = network.vectors_and_tokens(pixel_values, grid_thw.cpu(), frames_apart, with_tokens=True)
        states = None
        if output_hidden_states or (output_hidden_states is None and self.config.output_hidden_states):
            states = tuple(network.tower.hidden_states(pixel_values, grid_thw, frames_apart))
        seconds = torch.ones(len(vectors)) if seconds_per_group is None else seconds_per_group.cpu()
        pooled = vectors if groups_per_input is None else input_vectors(vectors, seconds, groups_per_input.cpu())
        output = MoonViT3DOutput(tokens, pooled, vectors, states)
        return output.to_tuple() if return_dict is False else output

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        self.network.set_grad_checkpointing(True)

    def gradient_checkpointing_disable(self) -> None:
        self.network.set_grad_checkpointing(False)

    @classmethod
    def from_pretrained(cls, source: StrPath, /, *, config: Any = None, **options: Any) -> Self:  # type: ignore[override]
        """Takes `dtype`, `device_map` with one device, `backend`, `frames_apart` and the hub's options."""
        options |= config.loader_options() if isinstance(config, MoonViT3DTransformersConfig) else {}
        network = _load_network(source, options)
        model = cls(MoonViT3DTransformersConfig(network.config.to_dict(), name_or_path=str(source)), network)
        model.train(False)
        return model

    def save_pretrained(self, folder: StrPath, /, is_main_process: bool = True, state_dict: Any = None) -> None:  # type: ignore[override]
        """Write our own format. `Trainer` passes a `state_dict` where it has gathered one from several devices."""
        if is_main_process:
            _network_with(self.network, state_dict).save_pretrained(folder)


def _network_with(network: MoonViT3D, state_dict: Mapping[str, Tensor] | None) -> MoonViT3D:
    """The same network with these weights, if there are any."""
    if state_dict is None:
        return network
    with torch.device("meta"):
        other = MoonViT3D(network.config)
    other.load_state_dict(state_dict, assign=True)
    other.text_encoder_files = network.text_encoder_files
    return other


def _load_network(source: StrPath, options: dict[str, Any]) -> MoonViT3D:
    """With transformers' options. The default is float32 on the CPU, and dtype="auto" is as it was stored."""
    dtype, device = options.pop("dtype", options.pop("torch_dtype", None)), options.pop("device_map", None)
    if isinstance(device, Mapping):
        if device.keys() != {""}:
            raise ValueError(f"device_map must name one device for the whole model, as {{'': 0}} does, not {device!r}.")
        device = device[""]
    own = {"backend": options.pop("backend", "auto"), "frames_apart": options.pop("frames_apart", None)}
    hub = hub_options(options)
    if dtype == "auto":
        dtype = stored_dtype(open_checkpoint(source, **hub).read()[1])
    device = f"cuda:{device}" if isinstance(device, int) else {None: "cpu", "auto": None}.get(device, device)
    return MoonViT3D.from_pretrained(source, device=device, dtype=dtype or torch.float32, **own, **hub)


for _config in (MoonViT3DTransformersConfig, MoonViT3DVlmConfig):
    MODEL_MAPPING.register(_config, MoonViT3DModel)  # type: ignore[arg-type]
