"""The VLM as one transformers model: a `MoonViT3D`, whose tokens are spliced into a causal language model's input."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import require_merged
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.checkpoints import check_save_folder, open_checkpoint
from moonvit3d.checkpoints.identity import fingerprint
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.sampling import Sampling
from moonvit3d.vlm import language_files
from moonvit3d.vlm.language_files import LanguageParts
from moonvit3d.vlm.vision_model import HUB_OPTIONS, MoonViT3DTransformersConfig, load_network, network_with

_MEDIA_ARGUMENTS = ("visual_mask", "pixel_values", "grid_thw", "visual_tokens", "sampling")


class MoonViT3DForConditionalGeneration(PreTrainedModel, GenerationMixin):
    """Takes what `MoonViT3DProcessor` makes. Loading and saving are our own, so they are strict and checksummed.

    Attributes:
        vision: The `MoonViT3D`, with its `tower` and `projector`.
        language_model: The transformers causal language model.
    """

    config_class = MoonViT3DTransformersConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # those are the language model's business

    def __init__(self, vision: MoonViT3D, parts: LanguageParts) -> None:
        config = MoonViT3DTransformersConfig(vision.config.to_dict(), name_or_path=vision.identity.source or "")
        super().__init__(config)
        config.text_config = parts.model.config  # only now, or its attention implementation would be chosen anew
        self.vision, self.language_model = vision, parts.model
        self.generation_config = parts.model.generation_config
        self.parts = parts._replace(model=None)
        self.post_init()  # type: ignore[no-untyped-call]
        self.training = False

    def init_weights(self) -> None:
        """Both halves come with theirs."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        visual_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thw: Tensor | None = None,
        visual_tokens: Tensor | None = None,
        sampling: Sampling | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run the tower and the language model.

        Args:
            input_ids: (batch, length).
            attention_mask: (batch, length), 0 for padding on either side.
            visual_mask: bool (batch, length), true where a visual token belongs.
            pixel_values: The packed patches of all rows, in reading order.
            grid_thw: (groups, 3).
            visual_tokens: Instead of the patches, their tokens, (tokens, width).
            sampling: Gives the method. By default the checkpoint decides, as everywhere.
            labels: (batch, length), -100 where nothing is predicted.
            **kwargs: For the language model, such as `output_hidden_states`.

        Returns:
            The language model's output, with `loss` if there are labels.

        Raises:
            ValueError: The media do not match `visual_mask`.
        """
        media = dict(zip(_MEDIA_ARGUMENTS, (visual_mask, pixel_values, grid_thw, visual_tokens, sampling), strict=True))
        kwargs |= {} if labels is None else {"labels": labels}
        return self.language_model(**self.language_inputs(input_ids, attention_mask, **media, **kwargs))

    def language_inputs(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """The arguments of `forward` as those of the language model: the media are encoded and spliced in."""
        visual_mask, pixel_values, grid_thw, tokens, sampling = (kwargs.pop(name, None) for name in _MEDIA_ARGUMENTS)
        table = self.get_input_embeddings()
        embeddings = kwargs.pop("inputs_embeds", None)
        if embeddings is None:
            assert input_ids is not None
            embeddings = table(input_ids.to(self.language_model.device))
        if pixel_values is not None and len(pixel_values):
            tokens = self.vision(pixel_values, grid_thw, sampling=sampling)
        if visual_mask is not None:
            embeddings = splice(embeddings, visual_mask, embeddings[0, :0] if tokens is None else tokens)
        elif tokens is not None:
            raise ValueError("Media need a visual_mask. Make the inputs with processor.apply_chat_template.")

        inputs = {"inputs_embeds": embeddings}
        if attention_mask is not None:
            inputs["attention_mask"] = mask = attention_mask.to(embeddings.device)
            if mask.ndim == 2 and self.accepts("position_ids"):  # or padding would shift the positions
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -embeddings.shape[1] :]
        return inputs | {name: value for name, value in kwargs.items() if value is not None}

    @torch.no_grad()
    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """As any transformers model's: the result begins with the prompt. It is greedy unless told otherwise."""
        media = {name: kwargs.pop(name, None) for name in (*_MEDIA_ARGUMENTS, "inputs_embeds")}
        kwargs.pop("labels", None)
        inputs = self.language_inputs(input_ids, attention_mask, **media)
        inputs.pop("position_ids", None)
        if "generation_config" not in kwargs:
            stop_ids = self.stop_ids
            defaults = {"eos_token_id": stop_ids or None, "pad_token_id": next(iter(stop_ids), 0)}
            kwargs = defaults | {"do_sample": False, "use_cache": True} | kwargs
        ids = None if input_ids is None else input_ids.to(self.language_model.device)
        return self.language_model.generate(input_ids=ids, **inputs, **kwargs)

    def logits_at(self, inputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        """float32 (batch, positions, vocabulary) for `forward`'s arguments. Where it can, it computes no others."""
        keeps = {"logits_to_keep": positions} if self.accepts("logits_to_keep") else {}
        logits: Tensor = self(**inputs, use_cache=False, **keeps).logits
        return (logits if keeps else logits[:, positions]).float()

    def accepts(self, argument: str) -> bool:
        """Whether the language model's `forward` names it."""
        return argument in inspect.signature(self.language_model.forward).parameters

    @property
    def context_length(self) -> int | None:
        """The most tokens of prompt and answer together, or None if the language model states no limit."""
        return language_files.context_length(self.language_model.config)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer."""
        return language_files.stop_ids(self.language_model.generation_config, self.parts.tokenizer)

    @property
    def is_untrained(self) -> bool:
        """Whether the projector is still the random one from `attach`."""
        initial = self.parts.untrained_projector
        return initial is not None and initial == _projector_fingerprint(self.vision)

    @property
    def knows_only_frames(self) -> bool:
        """True of SmolVLM, until it has been trained on groups."""
        return self.vision.config.single_frames

    # What Trainer, peft and TRL ask of a model.

    @property
    def base_model(self) -> nn.Module:
        return _WithoutHead(self)

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        self.vision.set_grad_checkpointing(True)
        self.language_model.gradient_checkpointing_enable(*args, **kwargs)

    def gradient_checkpointing_disable(self) -> None:
        self.vision.set_grad_checkpointing(False)
        self.language_model.gradient_checkpointing_disable()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """`Trainer` resumes from model.safetensors alone, which holds the vision half."""
        if "tower.positions.space" in state_dict:
            own = self.vision.state_dict()
            is_that_checkpoint = Path(str(self.name_or_path), "trainer_state.json").exists() and all(
                torch.equal(own[name].cpu(), tensor.cpu()) for name, tensor in state_dict.items()
            )
            if any(each.requires_grad for each in self.language_model.parameters()) and not is_that_checkpoint:
                raise ValueError("To resume training the language model, first load the model from that checkpoint.")
            return self.vision.load_state_dict(state_dict, strict, assign)
        return super().load_state_dict(state_dict, strict, assign)

    @classmethod
    def from_pretrained(cls, source: StrPath, /, *, config: Any = None, **options: Any) -> Self:  # type: ignore[override]
        """Load SmolVLM or a saved VLM. It takes the options of `MoonViT3DModel.from_pretrained`."""
        checkpoint = open_checkpoint(source, **{name: options[name] for name in HUB_OPTIONS if name in options})
        language_files.check_is_vlm(checkpoint)
        vision = load_network(source, options | {"revision": checkpoint.files.revision})
        return cls(vision, language_files.load_language_parts(checkpoint, vision.device, vision.dtype))

    @classmethod
    def attach(cls, source: MoonViT3D, language_model: Any, tokenizer: Any, merge: int, frames_apart: bool) -> Self:
        """As `VideoLM.attach`, which documents it."""
        width = language_model.get_input_embeddings().weight.shape[1]
        config = replace(source.config, merge_size=merge, projector="prenorm_mlp", text_hidden_size=width)
        config = replace(config, frames_apart=frames_apart, single_frames=False)
        with torch.device("meta"):
            vision = MoonViT3D(config, backend=source.tower.backend)
        vision.tower.load_state_dict(copy.deepcopy(source.tower.state_dict()), assign=True)
        vision.vector_head = copy.deepcopy(source.vector_head)
        vision.projector = Projector(config).to(source.device, source.dtype)
        prompt_format = "kimi" if "<|media_begin|>" in tokenizer.get_vocab() else "plain"
        parts = LanguageParts(language_model.eval(), tokenizer, prompt_format, _projector_fingerprint(vision))
        return cls(vision.eval(), parts)

    def save_pretrained(self, folder: StrPath, /, is_main_process: bool = True, state_dict: Any = None) -> None:  # type: ignore[override]
        """As `VideoLM.save_pretrained`. `Trainer` passes a `state_dict` that it has gathered from several devices."""
        require_merged(self.language_model, "The language model")
        if not is_main_process:
            return
        check_save_folder(folder, for_vlm=True)
        untrained = self.parts.untrained_projector if self.is_untrained else None
        parts = self.parts._replace(untrained_projector=untrained, knows_only_frames=self.knows_only_frames)
        vision_state, language_state = (
            state_dict and {name.removeprefix(half): each for name, each in state_dict.items() if name.startswith(half)}
            for half in ("vision.", "language_model.")
        )

        folder = expand_home(folder).absolute()
        earlier_files = language_files.saved_language_files(folder)
        with atomic_folder(folder) as staged:
            network_with(self.vision, vision_state).save_pretrained(staged)
            language_files.save_language_parts(staged, parts._replace(model=self.language_model), language_state)
        for stale in earlier_files - language_files.saved_language_files(folder):
            stale.unlink()  # transformers would still read an earlier chat template or weight file


class _WithoutHead(nn.Module):
    """The VLM up to its last hidden state, which TRL multiplies by the head in chunks."""

    def __init__(self, vlm: MoonViT3DForConditionalGeneration) -> None:
        super().__init__()
        self.vlm = vlm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.vlm.language_model.base_model(**self.vlm.language_inputs(*args, **kwargs))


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
