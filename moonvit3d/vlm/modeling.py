"""The VLM as one transformers model: a `MoonViT3D`, whose tokens are spliced into a causal language model's input."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers.models.auto import modeling_auto

from moonvit3d._utils.checks import require_merged
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.hub import HUB_OPTIONS, load_strictly, quiet_transformers
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.checkpoints.families import native, native_vlm
from moonvit3d.checkpoints.identity import fingerprint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.model.loading import identify, read_strictly, stored_dtype
from moonvit3d.sampling import Sampling
from moonvit3d.vlm.configuration import MoonViT3DTransformersConfig, MoonViT3DVlmConfig
from moonvit3d.vlm.conversion import convert_language_model, describe_vlm
from moonvit3d.vlm.processor import MoonViT3DVlmProcessor, keep_lone_processor
from moonvit3d.vlm.prompts import IGNORED_LABEL, splice

_TEXT_BATCHES = 4  # that training may begin with before it warns that the media are missing
# `Trainer` and peft restore tensors and never a config. So a checkpoint or an adapter has one tensor of such a name.
_METHOD = re.compile(r"frames_apart=\w+,single_frames=\w+")


class PackedModel(PreTrainedModel):
    """What our two transformers models share."""

    supports_gradient_checkpointing = True
    vision: MoonViT3D

    def init_weights(self) -> None:
        """The submodules come with theirs."""

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ValueError(
            "DataParallel, which Trainer picks on several GPUs, would cut the packed patches in the wrong places. "
            "Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )

    @property
    def _method(self) -> str:
        return f"frames_apart={self.vision.config.frames_apart},single_frames={self.vision.config.single_frames}"

    def _check_method(self, names: Iterable[str]) -> set[str]:
        """Refuses tensors that were trained with another method. Gives the names that record it."""
        records = {name: found[0] for name in names if (found := _METHOD.search(name))}
        if others := set(records.values()) - {self._method}:
            raise ValueError(
                f"These weights were trained with {min(others)}, but the model has {self._method}. "
                "Give from_pretrained the values that they were trained with."
            )
        return set(records)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Records the method in the first adapted layer, since peft saves only what it finds in such layers."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, layer in self.named_modules():
            if hasattr(type(layer), "get_base_layer") and "token_adapter" not in name:
                holder = f"{name}.{layer.adapter_layer_names[0]}"
                record = destination[f"{prefix}{holder}.{self._method}"] = torch.ones(1, dtype=torch.bool)
                # FSDP looks up each key as an attribute. It is not a buffer, which DDP would expect on every rank.
                setattr(self.get_submodule(holder), self._method, record)
                return

    def _load_from_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "tower.positions.space" in state_dict and not hasattr(self, "tower"):  # `Trainer` would load nothing
            raise ValueError(
                "This checkpoint is from release 0.3, or holds only a tower. To resume from it, convert it first: "
                "VideoLM.from_pretrained(folder).save_pretrained(folder)."
            )
        for name in self._check_method(state_dict):
            del state_dict[name]
        super()._load_from_state_dict(state_dict, *args, **kwargs)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        report: Any = super().load_adapter(*args, **kwargs)
        report.unexpected_keys -= self._check_method(report.unexpected_keys)
        return report


class MoonViT3DForConditionalGeneration(PackedModel, GenerationMixin):
    """`vision`, a `MoonViT3D`, and `language_model`. `processor` makes its inputs, and is loaded and saved with it."""

    config_class = MoonViT3DVlmConfig
    config: MoonViT3DVlmConfig
    processor: MoonViT3DVlmProcessor
    input_modalities = ["image", "video", "text"]  # noqa: RUF012
    _no_split_modules = ["MoonViT3D"]  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = [f"^{_METHOD.pattern}"]  # noqa: RUF012
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # those are the language model's business

    def __init__(self, config: MoonViT3DVlmConfig, vision: MoonViT3D | None = None, language_model: Any = None) -> None:
        super().__init__(config)
        self.vision = vision or MoonViT3D(config.encoder_config)
        self.language_model = language_model or AutoModelForCausalLM.from_config(config.text_config)
        self._differs_from_folder = False  # whether a loader's option changed how it attends
        self._text_batches_left: float = _TEXT_BATCHES
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thw: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Give the language model's output, with `loss` if there are labels.

        Args:
            input_ids: (batch, length), with `config.image_token_id` where a visual token belongs.
            attention_mask: (batch, length), 0 for padding on either side.
            pixel_values: The packed patches of all rows, in reading order.
            grid_thw: (groups, 3).
            labels: (batch, length), -100 where nothing is predicted. Visual tokens never are.
            **kwargs: The processor's other outputs, and options of the language model.
        """
        if labels is not None:
            kwargs["labels"] = labels.masked_fill(labels == self.config.image_token_id, IGNORED_LABEL)
        return self.language_model(**self.language_inputs(input_ids, attention_mask, pixel_values, grid_thw, **kwargs))

    def language_inputs(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thw: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        visual_tokens: Tensor | None = None,
        sampling: Sampling | None = None,
        single_frames: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """The arguments of `forward` as those of the language model. `visual_tokens` are media that are encoded."""
        if single_frames is not None and (single_frames == (other := not self.vision.config.single_frames)).any():
            raise ValueError(
                f"The processor has single_frames={other}, and the model does not. Use "
                "model.processor, or load both with the same frames_apart and single_frames."
            )
        if self.training and torch.is_grad_enabled():
            self._check_batch(sampling, any(x is not None for x in (pixel_values, visual_tokens, inputs_embeds)))
        if kwargs.get("pixel_values_videos") is not None or (input_ids is None and inputs_embeds is None):
            raise ValueError("The model takes input_ids, with images and videos together in pixel_values.")
        if (embeddings := inputs_embeds) is None:
            assert input_ids is not None
            table, is_visual = self.language_model.get_input_embeddings(), input_ids == self.config.image_token_id
            device = input_ids.device if table.weight.is_meta else table.weight.device  # "meta" if it is offloaded
            embeddings = table(input_ids.masked_fill(is_visual, 0).to(device))
            if visual_tokens is None:
                if pixel_values is None and is_visual.any():
                    raise ValueError("input_ids hold visual tokens, but no pixel_values came. Use processor.collate.")
                visual_tokens = self._encode(pixel_values, grid_thw, sampling)
            embeddings = splice(embeddings, is_visual, visual_tokens)
        elif pixel_values is not None:
            raise ValueError("pixel_values need input_ids, which say where the media belong, not inputs_embeds.")

        inputs = {"inputs_embeds": embeddings}
        if attention_mask is not None:
            inputs["attention_mask"] = mask = attention_mask.to(embeddings.device)
            if mask.ndim == 2 and self.accepts("position_ids"):  # or padding would shift the positions
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -embeddings.shape[1] :]
        return inputs | {name: value for name, value in kwargs.items() if value is not None}

    def _encode(self, pixel_values: Tensor | None, grid_thw: Tensor | None, sampling: Sampling | None) -> Any:
        """Without media, training runs the tower on a blank: DDP and FSDP expect every rank to use every weight."""
        config = self.vision.config
        if pixel_values is not None and len(pixel_values):
            return self.vision(pixel_values, grid_thw, sampling=sampling)
        if not (torch.is_grad_enabled() or torch.distributed.is_initialized()) or self.vision.identity_tracker.quantize:
            return torch.empty(0, config.token_size)
        blank = torch.zeros(config.merge_size**2, 3, config.patch_size, config.patch_size)
        return self.vision(blank, torch.tensor([[1, config.merge_size, config.merge_size]]))[:0]

    def _check_batch(self, sampling: Sampling | None, has_media: bool) -> None:
        if sampling and hasattr(self, "processor") and sampling != self.processor.sampling:
            advice = f"It would be saved with {self.processor.sampling}, unless you set model.processor."
            warnings.warn(f"The model trains on batches that were made with {sampling}. {advice}", stacklevel=2)
        self._text_batches_left = float("inf") if has_media else self._text_batches_left - 1
        if self._text_batches_left == 0:
            advice = "TRL's trainers drop a column of videos: train on those with Trainer and processor.collate."
            warnings.warn(f"The first {_TEXT_BATCHES} batches held only text. {advice}", stacklevel=2)

    @torch.no_grad()
    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """As any transformers model's: it follows `generation_config`, and the result begins with the prompt."""
        names = ("pixel_values", "grid_thw", "inputs_embeds", "visual_tokens", "sampling", "single_frames")
        media = {name: kwargs.pop(name) for name in names if name in kwargs}
        kwargs.pop("labels", None)
        if attention_mask is not None and not attention_mask[:, -1].all():
            warnings.warn("Prompts that are padded on the right get wrong answers. Pad on the left.", stacklevel=3)
        input_ids = kwargs.pop("inputs", input_ids)
        inputs = self.language_inputs(input_ids, attention_mask, **media)
        inputs.pop("position_ids", None)
        self.language_model.generation_config = self.generation_config
        ids = None if input_ids is None else input_ids.to(inputs["inputs_embeds"].device)
        return self.language_model.generate(input_ids=ids, **inputs, **kwargs)

    def logits_at(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """float32 (batch, positions, vocabulary) for `forward`'s arguments. Where it can, it computes no others."""
        keeps = {"logits_to_keep": positions} if self.accepts("logits_to_keep") else {}
        logits: Tensor = self(**inputs, use_cache=False, **keeps).logits
        return (logits if keeps else logits[:, positions]).float()

    def accepts(self, argument: str) -> bool:
        """Whether the language model's `forward` names it."""
        return argument in inspect.signature(self.language_model.forward).parameters

    def configure_vision(self, config: MoonViT3DConfig) -> None:
        """Change how the tower runs, for the model and its processor together."""
        self.vision.config, self.config.vision_config.config = config, config.to_dict()

    @property
    def is_untrained(self) -> bool:
        """Whether the projector is still the random one from `attach`."""
        initial = self.config.untrained_projector
        return initial is not None and initial == _projector_fingerprint(self.vision)

    # What Trainer, peft and TRL ask of a model.

    @property
    def base_model(self) -> nn.Module:
        return _WithoutHead(self)

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        return self.language_model.resize_token_embeddings(*args, **kwargs)

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        super()._set_gradient_checkpointing(enable, *args, **kwargs)
        self.vision.set_grad_checkpointing(enable)

    @classmethod
    def from_pretrained(cls, source: StrPath, /, *, config: Any = None, backend: str = "auto", **options: Any) -> Any:  # type: ignore[override]
        """Load SmolVLM or a saved VLM, strictly, with transformers' options, such as `dtype` and `device_map`.

        `frames_apart`, `single_frames`, `backend` and the errors are those of `VideoLM.from_pretrained`.
        """
        if isinstance(config, MoonViT3DTransformersConfig):  # of a folder of format 1
            config, options = None, options | config.loader_options()
        frames_apart, single_frames = options.pop("frames_apart", None), options.pop("single_frames", None)
        if unsupported := [name for name in ("subfolder", "variant", "gguf_file") if options.get(name)]:
            raise ValueError(f"A moonvit3d model does not load with the option {unsupported[0]}. Leave it out.")
        hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        checkpoint, wants_report = open_checkpoint(source, **hub), options.pop("output_loading_info", False)
        adapter = options.pop("adapter_kwargs", None) or {}  # transformers would skip it for a converted checkpoint
        own_config, tokenizer, generation_config = describe_vlm(checkpoint)
        config = copy.deepcopy(config or own_config)
        config.set_method(frames_apart, single_frames)

        _, stored_config, stored = read_strictly(checkpoint, lambda each: MoonViT3D(each, backend=backend))
        if checkpoint.family is native_vlm.NATIVE_VLM:
            location = checkpoint.files.require_weights()
        else:
            tensors = {f"vision.{name}": each for name, each in stored.items()} | convert_language_model(checkpoint)
            location, config.dtype = None, stored_dtype(tensors)
            options |= {"state_dict": tensors, "generation_config": generation_config}
        model, report = load_strictly(super(), checkpoint.files.source, location, config=config, exact=True, **options)

        vision = model.vision
        if len(devices := {each.device for each in vision.parameters()}) > 1 or torch.device("meta") in devices:
            raise ValueError("The tower is offloaded or split over devices. In device_map, give 'vision' one device.")
        vision.identity_tracker = identify(checkpoint, stored_config, stored, vision)
        vision.tower.backend, vision.tower.warns_of_order = backend, frames_apart is None
        vision.vector_head.requires_grad_(False)  # no loss on tokens reaches it
        model.name_or_path = model.config.name_or_path = checkpoint.files.source
        model._differs_from_folder = vision.config != stored_config  # noqa: SLF001
        model.language_model.generation_config = model.generation_config
        model.processor = MoonViT3DVlmProcessor(model.config, tokenizer, checkpoint.sampling, **hub)
        if path := adapter.pop("_adapter_model_path", None):
            with quiet_transformers():
                loaded = model.load_adapter(path, options.get("adapter_name"), adapter_kwargs=hub | adapter)
            if keys := loaded.missing_keys | loaded.unexpected_keys:
                raise CheckpointError(f"{path}: the adapter does not fit this model, for example at {min(keys)}.")
        return (model, report) if wants_report else model

    @classmethod
    def attach(cls, source: MoonViT3D, language_model: Any, tokenizer: Any, tower_config: MoonViT3DConfig) -> Self:
        """As `VideoLM.attach`, which documents it. The vector head stays behind, since nothing would train it."""
        _require_embeddings_suffice(language_model)
        width = language_model.get_input_embeddings().weight.shape[1]
        tower_config = replace(tower_config, projector="prenorm_mlp", text_hidden_size=width)
        tower_config = replace(tower_config, vector_pooling="mean", vector_head_size=None, text_template=None)
        with torch.device("meta"):
            vision = MoonViT3D(tower_config, backend=source.tower.backend)
        vision.tower.load_state_dict(copy.deepcopy(source.tower.state_dict()), assign=True)
        vision.projector = Projector(tower_config).to(source.device, source.dtype)

        prompt_format = "kimi" if "<|media_begin|>" in tokenizer.get_vocab() else "plain"
        config = MoonViT3DVlmConfig(vision_config={"config": tower_config.to_dict()}, prompt_format=prompt_format)
        config.text_config = language_model.config  # only now, or its attention implementation would be chosen anew
        config.untrained_projector = _projector_fingerprint(vision)
        config.adopt_tokens(tokenizer, language_model.generation_config.eos_token_id)

        model: Self = cls(config, vision, language_model).train(False)
        model.generation_config = copy.deepcopy(language_model.generation_config)
        model.generation_config.update(eos_token_id=config.end_of_turn_ids or None, _from_model_config=False)
        model.processor = MoonViT3DVlmProcessor(config, tokenizer, Sampling())
        return model

    def save_pretrained(self, save_directory: StrPath, is_main_process: bool = True, **options: Any) -> None:  # type: ignore[override]
        """As `PreTrainedModel.save_pretrained`, with the processor and checksums. It appears whole or not at all.

        A processor that was saved into the folder on its own is kept, unless you pass `replace_processor=True`.
        """
        replace_processor = options.pop("replace_processor", False)
        if unsupported := [name for name in ("push_to_hub", "variant", "save_original_format") if options.get(name)]:
            raise ValueError(f"A moonvit3d model is not saved with the option {unsupported[0]}. Leave it out.")
        if self._hf_peft_config_loaded or not is_main_process:  # transformers saves only the adapter, or nothing
            return super().save_pretrained(save_directory, is_main_process, **options)  # type: ignore[no-any-return]
        require_merged(self, "The model")
        if self.vision.identity_tracker.quantize:
            raise ValueError("A quantized model cannot be saved. Save the float model, and quantize it when loading.")

        folder = expand_home(save_directory)
        self.config.text_config = self.language_model.config
        self.configure_vision(self.vision.config)
        with native_vlm.saving_vlm(folder) as (staged, entries), quiet_transformers():
            tensors = (options.get("state_dict") or self.state_dict()) | {self._method: torch.ones(1, dtype=torch.bool)}
            options.update(state_dict=tensors, save_original_format=False)  # `Trainer` resumes by the names in memory
            super().save_pretrained(staged, **options)
            if hasattr(self, "processor"):
                self.processor.save_pretrained(staged, with_model=True)
            if not replace_processor:
                keep_lone_processor(folder, staged)
            widest = torch.promote_types(self.vision.dtype, self.language_model.dtype)
            entries["dtype"] = str(widest).removeprefix("torch.")
            entries["rounded_from"] = self.vision.identity_tracker.rounded_from
        if self._differs_from_folder or not self.name_or_path:  # peft and TRL load the base from there
            self.name_or_path = self.config.name_or_path = str(folder)
            self._differs_from_folder = False


class _WithoutHead(nn.Module):
    """The VLM up to its last hidden state, which TRL multiplies by the head in chunks."""

    def __init__(self, vlm: MoonViT3DForConditionalGeneration) -> None:
        super().__init__()
        self.vlm = vlm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.vlm.language_model.base_model(**self.vlm.language_inputs(*args, **kwargs))


@torch.no_grad()
def _require_embeddings_suffice(language_model: Any) -> None:
    """Media reach a language model as embeddings, so it must not read anything else from the token ids."""
    ids = torch.arange(8, device=language_model.device)[None]
    by_ids = language_model.eval()(input_ids=ids).logits.float()
    by_embeddings = language_model(inputs_embeds=language_model.get_input_embeddings()(ids)).logits.float()
    has_per_layer_embeddings = any(hasattr(each, "get_per_layer_inputs") for each in language_model.modules())
    if has_per_layer_embeddings or (by_ids - by_embeddings).norm() > 1e-3 * by_ids.norm():
        raise ValueError(
            f"{type(language_model).__name__} needs token ids as well as their embeddings, as a model with "
            "per-layer embeddings does, so a tower cannot be attached to it. Choose another language model."
        )


def _projector_fingerprint(vision: MoonViT3D) -> str:
    """Of one matrix in bfloat16, so that changing the dtype does not pass for training. peft's copy comes last."""
    last = [weight for weight in vision.projector.parameters() if weight.dim() == 2][-1]
    return fingerprint(vision.config, {"weight": last.to(torch.bfloat16)})


# A folder of format 1 has the encoder's config. TRL loads a reference model as a causal language model.
for _config in (MoonViT3DVlmConfig, MoonViT3DTransformersConfig):
    for _mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        _mapping.register(_config, MoonViT3DForConditionalGeneration)  # type: ignore[arg-type]
# `Trainer` shifts the labels for label smoothing only if it finds a model's name here.
modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[native.VLM_MODEL_TYPE] = MoonViT3DForConditionalGeneration.__name__
