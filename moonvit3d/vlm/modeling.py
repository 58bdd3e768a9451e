"""The VLM as one transformers model: a `MoonViT3D`, whose tokens are spliced into a causal language model's input."""

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NoReturn, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers.models.auto import modeling_auto

from moonvit3d._utils.checks import has_adapters, require_merged
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.hub import HUB_OPTIONS, load_strictly, quiet_transformers
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.checkpoints.families import native, native_vlm
from moonvit3d.checkpoints.identity import fingerprint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.model.loading import identify, read_strictly, stored_dtype
from moonvit3d.sampling import Sampling
from moonvit3d.vlm.configuration import MoonViT3DTransformersConfig, MoonViT3DVlmConfig
from moonvit3d.vlm.conversion import convert_language_model, describe_vlm
from moonvit3d.vlm.processor import MoonViT3DVlmProcessor
from moonvit3d.vlm.prompts import IGNORED_LABEL

_TEXT_BATCHES = 4  # that training may begin with before it warns that the media are missing


class PackedModel(PreTrainedModel):
    """What our two transformers models share."""

    supports_gradient_checkpointing = True

    def init_weights(self) -> None:
        """The submodules come with theirs."""

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ValueError(
            "DataParallel, which Trainer picks on several GPUs, would cut the packed patches in the wrong places. "
            "Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )


class MoonViT3DForConditionalGeneration(PackedModel, GenerationMixin):
    """Takes what `MoonViT3DVlmProcessor` makes.

    Attributes:
        vision: The `MoonViT3D`, with its `tower` and `projector`.
        language_model: The transformers causal language model.
        processor: The one that was loaded with the model. It is saved with it too, so that a checkpoint is whole.
    """

    config_class = MoonViT3DVlmConfig
    config: MoonViT3DVlmConfig
    processor: MoonViT3DVlmProcessor
    input_modalities = ("image", "video", "text")
    _no_split_modules = ["MoonViT3D"]  # noqa: RUF012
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
        """Run the tower and the language model.

        Args:
            input_ids: (batch, length), with `config.image_token_id` where a visual token belongs.
            attention_mask: (batch, length), 0 for padding on either side.
            pixel_values: The packed patches of all rows, in reading order.
            grid_thw: (groups, 3).
            labels: (batch, length), -100 where nothing is predicted. Visual tokens never are.
            **kwargs: The processor's other outputs, and options of the language model.

        Returns:
            The language model's output, with `loss` if there are labels.

        Raises:
            ValueError: The media do not match the placeholders.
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
        single_frames: bool | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """The arguments of `forward` as those of the language model. `visual_tokens` are media that are encoded."""
        self._check_method(single_frames)
        if self.training and torch.is_grad_enabled():
            self._check_batch(
                sampling, has_media=any(x is not None for x in (pixel_values, visual_tokens, inputs_embeds))
            )
        if kwargs.get("pixel_values_videos") is not None or (input_ids is None and inputs_embeds is None):
            raise ValueError("The model takes input_ids, with images and videos together in pixel_values.")
        embeddings = inputs_embeds
        if embeddings is None:
            assert input_ids is not None
            table, is_visual = self.get_input_embeddings(), input_ids == self.config.image_token_id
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

    def _encode(self, pixel_values: Tensor | None, grid_thw: Tensor | None, sampling: Sampling | None) -> Tensor:
        """Without media, training runs the tower on a blank: DDP and FSDP expect every rank to use every weight."""
        config = self.vision.config
        if pixel_values is not None and len(pixel_values):
            tokens: Tensor = self.vision(pixel_values, grid_thw, sampling=sampling)
            return tokens
        if not (torch.is_grad_enabled() or torch.distributed.is_initialized()) or self.vision.identity_tracker.quantize:
            return torch.empty(0, config.token_size)
        blank = torch.zeros(config.merge_size**2, 3, config.patch_size, config.patch_size)
        unused: Tensor = self.vision(blank, torch.tensor([[1, config.merge_size, config.merge_size]]))
        return unused[:0]

    def _check_method(self, single_frames: bool | None) -> None:
        if single_frames not in (None, self.vision.config.single_frames):
            raise ValueError(
                f"The processor has single_frames={single_frames}, and the model does not. Use model.processor, or "
                "give the processor's from_pretrained the same frames_apart and single_frames as the model's."
            )
        learns = (
            self._differs_from_folder and torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        )
        if learns and has_adapters(self):
            raise ValueError(
                f"An adapter cannot record the frames_apart or single_frames that {self.name_or_path} was loaded with, "
                "so it would reload wrongly. Call save_pretrained before you add it, and use that folder as its base."
            )

    def _check_batch(self, sampling: Sampling | None, has_media: bool) -> None:
        if sampling and hasattr(self, "processor") and sampling != self.processor.sampling:
            warnings.warn(
                f"The batch was made with {sampling}, but the model would be saved with {self.processor.sampling}. "
                "Set model.processor to the processor that makes the batches.",
                stacklevel=2,
            )
        self._text_batches_left = float("inf") if has_media else self._text_batches_left - 1
        if self._text_batches_left == 0:
            warnings.warn(
                f"The first {_TEXT_BATCHES} batches held only text. TRL's trainers drop a column of videos: train on "
                "those with Trainer and processor.collate.",
                stacklevel=2,
            )

    @torch.no_grad()
    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """As any transformers model's: it follows `generation_config`, and the result begins with the prompt."""
        names = ("pixel_values", "grid_thw", "inputs_embeds", "visual_tokens", "sampling", "single_frames")
        media = {name: kwargs.pop(name) for name in names if name in kwargs}
        kwargs.pop("labels", None)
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

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        return self.language_model.resize_token_embeddings(*args, **kwargs)

    def _set_gradient_checkpointing(self, enable: bool = True, *args: Any, **kwargs: Any) -> None:
        super()._set_gradient_checkpointing(enable, *args, **kwargs)
        self.vision.set_grad_checkpointing(enable)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "tower.positions.space" in state_dict:  # `Trainer` does not load strictly, and would load nothing
            raise ValueError(
                "This checkpoint is from release 0.3, or holds only a tower. To resume from it, convert it first: "
                "VideoLM.from_pretrained(folder).save_pretrained(folder)."
            )
        return super().load_state_dict(state_dict, *args, **kwargs)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        source: StrPath,
        /,
        *,
        config: Any = None,
        frames_apart: bool | None = None,
        single_frames: bool | None = None,
        backend: str = "auto",
        **options: Any,
    ) -> Any:
        """Load SmolVLM or a saved VLM, strictly.

        Args:
            source: A hub id or a folder.
            config: Instead of the folder's own.
            frames_apart: Whether each frame attends only to itself. By default as the model was saved.
            single_frames: Whether it is shown single frames instead of pooled groups. By default as it was saved,
                but joint attention turns it off.
            backend: The tower's back end.
            **options: Those of `PreTrainedModel.from_pretrained`, such as `dtype` and `device_map`.

        Raises:
            CheckpointError: The source cannot be found or read, or has no language model.
            ValueError: An option is invalid.
        """
        if isinstance(config, MoonViT3DTransformersConfig):  # of a folder of format 1
            given = {"frames_apart": frames_apart, "single_frames": single_frames} | config.loader_options()
            return cls.from_pretrained(source, backend=backend, **given, **options)
        if unsupported := [name for name in ("subfolder", "variant", "gguf_file") if options.get(name)]:
            raise ValueError(f"A moonvit3d model does not load with the option {unsupported[0]}. Leave it out.")
        hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        checkpoint, wants_report = open_checkpoint(source, **hub), options.pop("output_loading_info", False)
        own_config, tokenizer, generation_config = describe_vlm(checkpoint)
        config = copy.deepcopy(config or own_config)
        config.vision_config.config = config.encoder_config.with_method(frames_apart, single_frames).to_dict()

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
        model.processor = MoonViT3DVlmProcessor.from_checkpoint(checkpoint, model.config, tokenizer, **hub)
        return (model, report) if wants_report else model

    @classmethod
    def join(cls, vision: MoonViT3D, language_model: Any, tokenizer: Any) -> Self:
        """A VLM of these very modules, which must fit each other."""
        _require_embeddings_suffice(language_model)
        prompt_format = "kimi" if "<|media_begin|>" in tokenizer.get_vocab() else "plain"
        config = MoonViT3DVlmConfig(vision_config={"config": vision.config.to_dict()}, prompt_format=prompt_format)
        config.text_config = language_model.config  # only now, or its attention implementation would be chosen anew
        config.adopt_tokens(tokenizer, language_model.generation_config.eos_token_id)

        model = cls(config, vision, language_model)
        model.generation_config = copy.deepcopy(language_model.generation_config)
        model.generation_config.update(eos_token_id=config.end_of_turn_ids or None, _from_model_config=False)
        model.processor = MoonViT3DVlmProcessor(config, tokenizer)
        model.train(False)
        return model

    @classmethod
    def attach(cls, source: MoonViT3D, language_model: Any, tokenizer: Any, config: MoonViT3DConfig) -> Self:
        """As `VideoLM.attach`, which documents it. The vector head stays behind, since nothing would train it."""
        width = language_model.get_input_embeddings().weight.shape[1]
        config = replace(config, projector="prenorm_mlp", text_hidden_size=width)
        config = replace(config, vector_pooling="mean", vector_head_size=None, text_template=None)
        with torch.device("meta"):
            vision = MoonViT3D(config, backend=source.tower.backend)
        vision.tower.load_state_dict(copy.deepcopy(source.tower.state_dict()), assign=True)
        vision.projector = Projector(config).to(source.device, source.dtype)
        model = cls.join(vision, language_model, tokenizer)
        model.config.untrained_projector = _projector_fingerprint(vision)
        return model

    def save_pretrained(self, save_directory: StrPath, is_main_process: bool = True, **options: Any) -> None:  # type: ignore[override]
        """As `PreTrainedModel.save_pretrained`, with the processor and checksums. It appears whole or not at all."""
        if unsupported := [name for name in ("push_to_hub", "variant", "save_original_format") if options.get(name)]:
            raise ValueError(f"A moonvit3d model is not saved with the option {unsupported[0]}. Leave it out.")
        if self._hf_peft_config_loaded or not is_main_process:  # transformers saves only the adapter, or nothing
            super().save_pretrained(save_directory, is_main_process, **options)
            return
        require_merged(self, "The model")
        if self.vision.identity_tracker.quantize:
            raise ValueError("A quantized model cannot be saved. Save the float model, and quantize it when loading.")

        folder = expand_home(save_directory)
        has_processor = (folder / native_vlm.PROCESSOR_FILE).exists() and not (folder / "config.json").exists()
        self.config.text_config = self.language_model.config
        self.configure_vision(self.vision.config)
        with native_vlm.saving_vlm(folder) as (staged, entries), quiet_transformers():
            # Under the names that they have in memory, which are the ones that `Trainer` resumes from.
            options["save_original_format"] = False
            super().save_pretrained(staged, **options)
            if hasattr(self, "processor") and not has_processor:
                self.processor.save_pretrained(staged)
            widest = reduce(torch.promote_types, (self.vision.dtype, self.language_model.dtype))
            entries |= {
                "dtype": str(widest).removeprefix("torch."),
                "rounded_from": self.vision.identity_tracker.rounded_from,
            }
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


def splice(text_embeddings: Tensor, placeholder_mask: Tensor, tokens: Tensor | Sequence[Tensor]) -> Tensor:
    """Put visual tokens in place of the placeholders among text embeddings. Gradients reach both.

    Args:
        text_embeddings: (batch, length, width).
        placeholder_mask: bool (batch, length), true where a visual token belongs.
        tokens: (count, width), in reading order over the whole batch, or one such tensor per row.

    Returns:
        A new tensor of the shape of `text_embeddings`.

    Raises:
        ValueError: The mask's shape, or the number or width of the tokens, does not fit.
    """
    if placeholder_mask.dtype != torch.bool or placeholder_mask.shape != text_embeddings.shape[:-1]:
        raise ValueError(
            f"placeholder_mask must be bool of shape {tuple(text_embeddings.shape[:-1])}, not "
            f"{placeholder_mask.dtype} {tuple(placeholder_mask.shape)}."
        )
    if not isinstance(tokens, Tensor) or tokens.ndim == 3:
        per_row, counts = placeholder_mask.sum(-1).tolist(), [len(row) for row in tokens]
        if per_row != counts:
            raise ValueError(f"The rows have {per_row} placeholders, but {counts} visual tokens.")
        tokens = torch.cat(list(tokens))
    if tokens.shape[1:] != text_embeddings.shape[-1:]:
        raise ValueError(
            f"Visual tokens of shape {tuple(tokens.shape)} do not fit text embeddings of width "
            f"{text_embeddings.shape[-1]}. Use the projector that belongs to this language model."
        )
    if (places := int(placeholder_mask.sum())) != len(tokens):
        raise ValueError(f"The text has {places} placeholders, but there are {len(tokens)} visual tokens.")
    mask = placeholder_mask.to(text_embeddings.device)
    return text_embeddings.masked_scatter(mask[..., None], tokens.to(text_embeddings))


# A folder of format 1 has the encoder's config. TRL loads a reference model as a causal language model.
for _config in (MoonViT3DVlmConfig, MoonViT3DTransformersConfig):
    for _mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        _mapping.register(_config, MoonViT3DForConditionalGeneration)  # type: ignore[arg-type]
# `Trainer` shifts the labels for label smoothing only if it finds a model's name here.
modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[native.VLM_MODEL_TYPE] = MoonViT3DForConditionalGeneration.__name__
