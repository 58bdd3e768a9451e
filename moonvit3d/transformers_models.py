"""After this import, transformers' `AutoConfig`, `AutoModel` and `AutoProcessor` load a saved folder.

Loading and saving stay our own, so they are strict and checksummed, and `Encoder` opens what `Trainer` saves.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import check_format_version, require_extra
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import input_vectors
from moonvit3d.preprocess import pack
from moonvit3d.sampling import Method, Sampling, resolve_sampling, sampling_or_default

require_extra("transformers", "moonvit3d.transformers_models")

from transformers import AutoConfig, AutoModel, AutoProcessor, BatchFeature, PreTrainedConfig, PreTrainedModel  # noqa: E402
from transformers.utils.generic import ModelOutput  # noqa: E402

PROCESSOR_FILE, PROCESSOR_FORMAT_VERSION = "processor_config.json", 1
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
_FROM_AUTO_CLASSES = ("_from_auto", "trust_remote_code", "adapter_kwargs", "name_or_path", "use_safetensors")


class MoonViT3DTransformersConfig(PreTrainedConfig):
    """`.config` holds the fields of `MoonViT3DConfig`, which can also be read as attributes."""

    model_type = "moonvit3d"

    def __init__(self, config: dict[str, Any] | None = None, **others: Any) -> None:
        for name in ("text_config", "checksums", "rounded_from"):  # they describe files, which `MoonViT3D` reads
            others.pop(name, None)
        self.config = MoonViT3DConfig.from_dict(config or {}).to_dict()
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
        return_dict: bool | None = None,
    ) -> Any:
        """Encode what the processor gives.

        Args:
            pixel_values: Normalised patches, (patches, 3, P, P).
            grid_thw: (groups, 3).
            groups_per_input: (inputs,). Without it, each group is an input.
            seconds_per_group: (groups,): each group's weight in its input's vector. Without it, they are equal.
            sampling: Gives the method, as for `MoonViT3D.forward_vectors`.
            return_dict: False gives a tuple.

        Returns:
            A `MoonViT3DOutput`.
        """
        method = resolve_sampling(sampling, self.network).method
        vectors, tokens = self.network._vectors_and_tokens(pixel_values, grid_thw.cpu(), method, with_tokens=True)
        seconds = torch.ones(len(vectors)) if seconds_per_group is None else seconds_per_group.cpu()
        pooled = vectors if groups_per_input is None else input_vectors(vectors, seconds, groups_per_input.cpu())
        output = MoonViT3DOutput(tokens, pooled, vectors)
        return output.to_tuple() if return_dict is False else output

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        self.network.set_grad_checkpointing(True)

    def gradient_checkpointing_disable(self) -> None:
        self.network.set_grad_checkpointing(False)

    @classmethod
    def from_pretrained(cls, source: StrPath, /, *, config: Any = None, **options: Any) -> Self:  # type: ignore[override]
        """Takes `dtype`, `device_map` with one device, `backend` and the hub's options. The default is the CPU."""
        dtype, device = options.pop("dtype", options.pop("torch_dtype", None)), options.pop("device_map", "cpu")
        network = MoonViT3D.from_pretrained(
            source,
            device=None if device == "auto" else device,
            dtype=torch.float32 if dtype in (None, "auto") else dtype,
            backend=options.pop("backend", "auto"),
            **_hub_options(options),
        )
        model = cls(MoonViT3DTransformersConfig(network.config.to_dict(), name_or_path=str(source)), network)
        model.train(False)
        return model

    def save_pretrained(self, folder: StrPath, /, is_main_process: bool = True, state_dict: Any = None) -> None:  # type: ignore[override]
        """Write our own format. `Trainer` passes a `state_dict` where it has gathered one from several devices."""
        network = self.network
        if state_dict is not None:
            with torch.device("meta"):
                network = MoonViT3D(network.config)
            network.load_state_dict(state_dict, assign=True)
            network.text_encoder_files = self.network.text_encoder_files
        if is_main_process:
            network.save_pretrained(folder)


@dataclass
class MoonViT3DProcessor:
    """Decodes, samples and packs images and videos, as `moonvit3d.pack` does."""

    config: MoonViT3DConfig
    sampling: Sampling

    def __call__(
        self, images: Any = None, videos: Any = None, *, sampling: Sampling | None = None, return_tensors: str = "pt"
    ) -> BatchFeature:
        """Make the model's arguments.

        Args:
            images: One input or a list. Inputs are told apart by content, so videos may be among them.
            videos: More inputs, which follow the images.
            sampling: Instead of the processor's own.
            return_tensors: Only "pt".

        Returns:
            The arguments of `MoonViT3DModel.forward`. `sampling` is among them if it sets a method.

        Raises:
            ValueError: There is no input, or one cannot be read.
        """
        given = (each if isinstance(each, list | tuple) else [each] for each in (images, videos) if each is not None)
        if not (inputs := [media for each in given for media in each]) or return_tensors != "pt":
            raise ValueError("The processor takes one or more images or videos, and gives PyTorch tensors.")
        sampling = sampling_or_default(sampling or self.sampling)
        packed = pack(inputs, self.config, sampling)

        features = {name: getattr(packed, name) for name in ("pixel_values", "grid_thw", "groups_per_input")}
        features["seconds_per_group"] = (packed.end_seconds - packed.start_seconds).float()
        sets_method = sampling.to_dict().keys() & Method._fields
        return BatchFeature(features | ({"sampling": sampling} if sets_method else {}))

    @classmethod
    def from_pretrained(cls, source: StrPath, *, sampling: Sampling | None = None, **options: Any) -> Self:
        """Reads no weights. Without `sampling`, it is the one that was saved, if any."""
        checkpoint = open_checkpoint(source, **_hub_options(options))
        if sampling is None and (path := checkpoint.files.find(PROCESSOR_FILE, unknown_is_absent=True)):
            saved = checkpoint.files.read_json(path)
            if saved.get("processor_class") == cls.__name__:
                check_format_version(saved.get("format_version"), PROCESSOR_FORMAT_VERSION, path, CheckpointError)
                sampling = Sampling(**saved["sampling"])
        return cls(checkpoint.config, sampling_or_default(sampling))

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the sampling into a model's folder."""
        values = {"processor_class": type(self).__name__, "format_version": PROCESSOR_FORMAT_VERSION}
        with atomic_file(expand_home(folder) / PROCESSOR_FILE) as path:
            path.write_text(json.dumps(values | {"sampling": self.sampling.to_dict()}, indent=2) + "\n")


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """The Auto classes pass their own defaults along. An option that is set and means nothing here is refused."""
    if unknown := [name for name, value in options.items() if value and name not in _HUB_OPTIONS + _FROM_AUTO_CLASSES]:
        raise ValueError(f"A moonvit3d model does not load with the option {unknown[0]}. Leave it out.")
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


AutoConfig.register("moonvit3d", MoonViT3DTransformersConfig)
AutoModel.register(MoonViT3DTransformersConfig, MoonViT3DModel)
AutoProcessor.register(MoonViT3DTransformersConfig, MoonViT3DProcessor)
