"""The encoder alone as a transformers model. Its files are our own, so `Encoder` opens what `Trainer` saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

from moonvit3d._utils.files import StrPath
from moonvit3d.checkpoints.families import native
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import input_vectors
from moonvit3d.sampling import Sampling, sampling_or_default

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
_FROM_AUTO_CLASSES = ("_from_auto", "trust_remote_code", "adapter_kwargs", "name_or_path", "use_safetensors")


class MoonViT3DTransformersConfig(PreTrainedConfig):
    """`.config` holds the fields of `MoonViT3DConfig`, which can also be read as attributes."""

    model_type = "moonvit3d"

    def __init__(self, config: dict[str, Any] | None = None, **others: Any) -> None:
        for name in ("text_config", "checksums", "rounded_from"):  # they describe files, which `MoonViT3D` reads
            others.pop(name, None)
        self.config = native.read_config({"config": config or {}}).to_dict()
        super().__init__(**others)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("config", {}):
            raise AttributeError(name)
        return self.config[name]


@dataclass
class MoonViT3DOutput(ModelOutput):
    last_hidden_state: Tensor | None = None  # (tokens, width), as `Embedding.tokens`
    pooler_output: Tensor | None = None  # (inputs, hidden), as `Embedding.vector`
    vectors: Tensor | None = None  # (groups, hidden), as `Embedding.vectors`
    hidden_states: tuple[Tensor, ...] | None = None  # (patches, hidden): the embeddings, and each block's output


class MoonViT3DModel(PreTrainedModel):
    """A `MoonViT3D`, which is `.network`, under the same parameter names."""

    config_class = MoonViT3DTransformersConfig
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    network: MoonViT3D

    def __init__(self, config: MoonViT3DTransformersConfig, network: MoonViT3D | None = None) -> None:
        super().__init__(config)
        vars(self)["network"] = network or MoonViT3D(MoonViT3DConfig.from_dict(config.config))  # not as a submodule
        for name, child in self.network.named_children():
            self.add_module(name, child)
        self.post_init()  # type: ignore[no-untyped-call]

    def init_weights(self) -> None:
        """`MoonViT3D` has initialised or loaded them."""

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
            sampling: Gives the method, as for `MoonViT3D.forward_vectors`.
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
        """Takes `dtype`, `device_map` with one device, `backend` and the hub's options. The default is the CPU."""
        network = load_network(source, options)
        model = cls(MoonViT3DTransformersConfig(network.config.to_dict(), name_or_path=str(source)), network)
        model.train(False)
        return model

    def save_pretrained(self, folder: StrPath, /, is_main_process: bool = True, state_dict: Any = None) -> None:  # type: ignore[override]
        """Write our own format. `Trainer` passes a `state_dict` where it has gathered one from several devices."""
        if is_main_process:
            network_with(self.network, state_dict).save_pretrained(folder)


def network_with(network: MoonViT3D, state_dict: Mapping[str, Tensor] | None) -> MoonViT3D:
    """The same network with these weights, if there are any."""
    if state_dict is None:
        return network
    with torch.device("meta"):
        other = MoonViT3D(network.config)
    other.load_state_dict(state_dict, assign=True)
    other.text_encoder_files = network.text_encoder_files
    return other


def load_network(source: StrPath, options: dict[str, Any]) -> MoonViT3D:
    """With transformers' options, and its default of the CPU."""
    dtype, device = options.pop("dtype", options.pop("torch_dtype", None)), options.pop("device_map", "cpu")
    if isinstance(device, Mapping):
        if device.keys() != {""}:
            raise ValueError(f"device_map must name one device for the whole model, as {{'': 0}} does, not {device!r}.")
        device = device[""]
    return MoonViT3D.from_pretrained(
        source,
        device=None if device == "auto" else f"cuda:{device}" if isinstance(device, int) else device,
        dtype=torch.float32 if dtype in (None, "auto") else dtype,
        backend=options.pop("backend", "auto"),
        frames_apart=options.pop("frames_apart", None),
        **hub_options(options),
    )


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The Auto classes pass their own defaults along. An option that is set and means nothing here is refused."""
    if unknown := [name for name, value in options.items() if value and name not in HUB_OPTIONS + _FROM_AUTO_CLASSES]:
        raise ValueError(f"A moonvit3d model does not load with the option {unknown[0]}. Leave it out.")
    return {name: options[name] for name in HUB_OPTIONS if name in options}
