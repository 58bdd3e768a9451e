"""Makes the inputs of the transformers models: packed patches, and for a VLM the prompts and labels too."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from transformers import AutoProcessor, BatchFeature, ProcessorMixin

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.hub import HUB_OPTIONS, hub_options, load_tokenizer
from moonvit3d.checkpoints import Checkpoint, CheckpointFiles, open_checkpoint, write_manifest
from moonvit3d.checkpoints.families.native_vlm import (
    PROCESSOR_FILE,
    PROCESSOR_HEADER,
    read_processor_settings,
    tokenizer_checksums,
)
from moonvit3d.config import DEFAULT_MODEL, MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.preprocess.packing import Packed, PackInput, pack, pack_each
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm.configuration import MoonViT3DTransformersConfig, MoonViT3DVlmConfig
from moonvit3d.vlm.conversations import (
    Attachment,
    attachments,
    list_images,
    list_videos,
    read_conversations,
    substitute,
)
from moonvit3d.vlm.conversion import describe_vlm
from moonvit3d.vlm.fitting import Planner
from moonvit3d.vlm.prompts import IGNORED_LABEL, MEDIA_TAG, PADDING_OPTIONS, Message, PromptTokenizer
from moonvit3d.vlm.rows import read_row
from moonvit3d.vlm.selection import FrameChooser

_OPTION_GROUPS = ("processor_kwargs", "text_kwargs", "images_kwargs", "videos_kwargs", "common_kwargs")
_EVERY_FRAME = 2**31  # as `num_frames`, which takes each frame once where there are fewer


class MoonViT3DProcessor:
    """Decodes, samples and packs images and videos, as `moonvit3d.pack` does."""

    def __init__(self, encoder_config: MoonViT3DConfig, sampling: Sampling | None = None) -> None:
        self.encoder_config, self.sampling = encoder_config, sampling_or_default(sampling)

    def __call__(self, images: Any = None, videos: Any = None, **options: Any) -> BatchFeature:
        """Make the arguments of `AutoModel`, which is the encoder alone.

        Args:
            images: One input or a list. Inputs are told apart by content, so videos may be among them.
            videos: More inputs, which follow the images. A list of frames is one video.
            **options: `sampling`, which is laid over the processor's own, and transformers' `fps`, `num_frames`,
                `do_sample_frames` and `video_metadata`.

        Returns:
            The arguments of `MoonViT3DModel.forward`.

        Raises:
            ValueError: There is no input, one cannot be read, or an option is unknown.
        """
        options = _flatten(options)
        sampling = self._take_sampling(options)
        inputs = list_images(images) + list_videos(videos, options.pop("video_metadata", None))
        if not inputs or options.pop("return_tensors", "pt") != "pt":
            raise ValueError("The processor takes one or more images or videos, and gives PyTorch tensors.")
        _refuse(options)
        packed = pack(inputs, self.encoder_config, sampling)

        features = {name: getattr(packed, name) for name in ("pixel_values", "grid_thw", "groups_per_input")}
        features["seconds_per_group"] = (packed.end_seconds - packed.start_seconds).float()
        return BatchFeature(features | _override(sampling))

    def _take_sampling(self, options: dict[str, Any]) -> Sampling:
        rate = Sampling(fps=options.pop("fps", None), num_frames=options.pop("num_frames", None))
        if options.pop("do_sample_frames", None) is False:
            if rate.num_frames:
                raise ValueError("do_sample_frames=False takes every frame, so num_frames would not be applied.")
            rate = Sampling(num_frames=_EVERY_FRAME)
        return rate.over(sampling_or_default(options.pop("sampling", None)).over(self.sampling))

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        sampling: Sampling | None = None,
        frames_apart: bool | None = None,
        single_frames: bool | None = None,
        search_model: Any = DEFAULT_MODEL,
        **options: Any,
    ) -> Any:
        """Reads no weights. A VLM gives a `MoonViT3DVlmProcessor`.

        Args:
            source: A hub id or a folder.
            sampling: Instead of the one that was saved.
            frames_apart: As the model was loaded with, and so is `single_frames`.
            search_model: As for `VideoLM`.
            **options: The hub's options, which also hold for the search model.
        """
        if options.get("_from_pipeline"):  # which passes the model's options too
            options = {name: options[name] for name in HUB_OPTIONS if name in options}
        hub, folder = hub_options(options), expand_home(source)
        if (folder / PROCESSOR_FILE).is_file() and not (folder / "config.json").exists():  # as beside an adapter
            settings = read_processor_settings(files := CheckpointFiles(folder))
            files.require("tokenizer_config.json" if "model" in settings else "config.json")
            config, tokenizer = MoonViT3DVlmConfig(**settings["model"]), load_tokenizer(files.source, folder)
            processor = MoonViT3DVlmProcessor(config, tokenizer, Sampling.from_stored(settings["sampling"]))
        elif (checkpoint := open_checkpoint(source, **hub)).is_vlm:
            processor = MoonViT3DVlmProcessor.from_checkpoint(checkpoint, *describe_vlm(checkpoint)[:2])
        else:
            saved = Sampling.from_stored(read_processor_settings(checkpoint.files).get("sampling", {}))
            return MoonViT3DProcessor(checkpoint.config.with_method(frames_apart, single_frames), sampling or saved)
        processor.config.vision_config.config = processor.encoder_config.with_method(
            frames_apart, single_frames
        ).to_dict()
        processor.sampling = sampling_or_default(sampling or processor.sampling)
        processor.chooser = FrameChooser(search_model, device="cpu", **hub)
        return processor

    def save_pretrained(self, save_directory: StrPath, **options: Any) -> None:
        """Write the sampling, and a VLM's tokenizer, into a model's folder. It is not pushed to a hub."""
        _refuse(options)
        with atomic_folder(save_directory) as staged:
            settings = PROCESSOR_HEADER | {"sampling": self.sampling.to_dict()} | self._save_parts(staged)
            write_manifest(staged / PROCESSOR_FILE, settings, [])

    def _save_parts(self, folder: StrPath) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.sampling!r})"


class MoonViT3DVlmProcessor(MoonViT3DProcessor, ProcessorMixin):  # type: ignore[misc]
    """Turns prompts and conversations into the arguments of the VLM, with the frames and the text of `VideoLM.chat`.

    It holds no tower, and ranks frames on the CPU, so it can run in a DataLoader's workers.
    """

    def __init__(self, config: MoonViT3DVlmConfig, tokenizer: Any, sampling: Sampling | None = None) -> None:
        self.config, self.tokenizer, self.sampling = config, tokenizer, sampling_or_default(sampling)
        self.prompts, self.chooser = PromptTokenizer(tokenizer, config), FrameChooser(device="cpu")
        self._known_groups: dict[object, list[float]] = {}

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, config: MoonViT3DVlmConfig, tokenizer: Any, **hub: Any) -> Self:
        processor = cls(config, tokenizer, checkpoint.sampling)
        processor.chooser = FrameChooser(device="cpu", **hub)
        return processor

    def _save_parts(self, folder: StrPath) -> dict[str, Any]:
        self.tokenizer.save_pretrained(folder)
        model = json.loads(self.config.to_json_string())  # for a folder that has no config.json
        return {"tokenizer": tokenizer_checksums(CheckpointFiles(folder)), "model": model}

    @property
    def encoder_config(self) -> MoonViT3DConfig:  # type: ignore[override]
        return self.config.encoder_config

    @property
    def chat_template(self) -> str:
        return self.prompts.chat_template

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self.tokenizer.chat_template = template

    @property
    def planner(self) -> Planner:
        length, count = self.config.context_length, self.prompts.count
        return Planner(self.encoder_config, self.sampling, length, count, self.chooser, known_groups=self._known_groups)

    def __call__(self, images: Any = None, text: Any = None, videos: Any = None, **options: Any) -> BatchFeature:  # type: ignore[override]
        """Tokenize finished prompts, in which `<image>` and `<video>` stand for the media in turn.

        Args:
            images: One or a list, flat or with a list for each prompt.
            text: One prompt or a list, as `apply_chat_template` writes them. Special tokens in it are live. Without
                text, the result is for the encoder alone.
            videos: As `images`. A list of frames is one video.
            **options: Those of the encoder's processor, and the tokenizer's for padding and truncation.

        Returns:
            The arguments of `forward` and `generate`.

        Raises:
            ValueError: The media do not match their places, an input cannot be read, or an option is unknown.
        """
        if text is None:
            return super().__call__(images, videos, **options)
        options, texts = _flatten(options), [text] if isinstance(text, str) else list(text)
        sampling, rows, packs = self._take_sampling(options), [], list[Packed]()
        given = {"<image>": list_images(images), "<video>": list_videos(videos, options.pop("video_metadata", None))}
        for tag, inputs in given.items():
            if (places := sum(each.count(tag) for each in texts)) != len(inputs):
                raise ValueError(f"The text has {tag} {places} times, but {len(inputs)} {tag[1:-1]}s were given.")

        opening = self.prompts.opening_ids() if options.pop("add_special_tokens", True) else []
        for each in texts:
            media = [Message("user", [Attachment(given[tag].pop(0)) for tag in MEDIA_TAG.findall(each)])]
            encode = partial(lambda text, messages: self.prompts.encode(text, messages[0].parts), each)
            ids = encode(self._pack(media, sampling, encode, packs))
            rows.append(ids if ids[: len(opening)] == opening else opening + ids)
        return self._batch(rows, packs, sampling, options)

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Sequence[Any],
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        **options: Any,
    ) -> Any:
        """Turn conversations of text, images and videos into prompts. Special tokens in a message stay text.

        Args:
            conversation: A list of messages, or a list of such lists.
            tokenize: Without it, the result is text, for `processor(text=...)`.
            return_dict: Give all of the model's arguments, not only `input_ids`.
            return_assistant_tokens_mask: Add `assistant_masks`.
            **options: Those of `__call__`, and the chat template's: `chat_template`, `tools`, `documents`,
                `continue_final_message`, its own variables, and `add_generation_prompt`, which is on by default unless
                the assistant speaks last.

        Returns:
            The text, or the arguments of `forward` and `generate`.

        Raises:
            ValueError: A message is malformed, the prompt cannot fit the context, or an option is unknown.
            MediaError: An input cannot be read.
        """
        options, conversations = _flatten(options), read_conversations(conversation, allow_bare=not tokenize)
        sampling, template = self._take_sampling(options), self.prompts.take_template_options(options)
        options.pop("add_special_tokens", None)  # the template writes them
        if not tokenize:
            if sampling != self.sampling or any(m.sampling.to_dict() for c in conversations for m in attachments(c)):
                raise ValueError("Text cannot carry options that choose frames, such as fps. Pass tokenize=True.")
            _refuse(
                {name: value for name, value in options.items() if name not in (*PADDING_OPTIONS, "return_tensors")}
            )
            texts = [self.prompts.render(messages, **template) for messages in conversations]
            return texts[0] if isinstance(conversation[0], Mapping) else texts

        packs, encode = list[Packed](), partial(self.prompts.tokenize, **template)
        conversations = [self._pack(messages, sampling, encode, packs) for messages in conversations]
        rows, masks = list(map(encode, conversations)), {}
        if return_assistant_tokens_mask:
            labels = [self.prompts.label(messages, **template)[1] for messages in conversations]
            marked = [[int(label != IGNORED_LABEL) for label in each] for each in labels]
            masks["assistant_masks"] = [
                mask + [0] * (len(ids) - len(mask)) for mask, ids in zip(marked, rows, strict=True)
            ]
        features = self._batch(rows, packs, sampling, options, **masks)
        return features if return_dict else features["input_ids"]

    def collate(self, examples: Sequence[Any]) -> BatchFeature:
        """A `data_collator` that labels only the assistant's turns.

        Args:
            examples: Conversations, or rows with `messages`, or with `prompt` and `completion`. Their media are in the
                messages, or in the columns `image`, `images`, `video` and `videos`.

        Returns:
            The arguments of `forward`, with `labels`.

        Raises:
            ValueError: As for `apply_chat_template`, or a row has no answer, or has media that would not be used.
        """
        rows, labels, packs = [], [], list[Packed]()
        for messages, template in map(read_row, examples):
            messages = self._pack(messages, self.sampling, partial(self.prompts.tokenize, **template), packs)
            ids, own = self.prompts.label(messages, **template)
            rows.append(ids)
            labels.append(own)
        batch = self._batch(rows, packs, self.sampling, {"padding_side": "right"}, labels=labels)
        if self.sampling.to_dict():
            batch["sampling"] = self.sampling  # the model checks that it would save the same
        return batch

    def decode(self, ids: Any, *args: Any, **kwargs: Any) -> Any:
        """The tokenizer's, for one sequence or a batch. Visual tokens are left out."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(ids, list) and ids and not isinstance(ids[0], int):
            return [self.decode(each, *args, **kwargs) for each in ids]
        text_ids = [each for each in ([ids] if isinstance(ids, int) else ids) if each != self.config.image_token_id]
        return self.tokenizer.decode(text_ids, *args, **kwargs)

    def batch_decode(self, sequences: Any, *args: Any, **kwargs: Any) -> list[str]:
        """`decode` for each sequence."""
        return [self.decode(each, *args, **kwargs) for each in sequences]

    def post_process_image_text_to_text(
        self, generated_outputs: Any, skip_special_tokens: bool = True, **kwargs: Any
    ) -> Any:
        return self.decode(generated_outputs, skip_special_tokens=skip_special_tokens, **kwargs)

    def _pack(
        self, messages: list[Message], sampling: Sampling, encode: Callable[[Any], list[int]], packs: list[Packed]
    ) -> list[Message]:
        """Adds a conversation's media to `packs`, and gives it with placeholders in their places."""
        planner, placeholders = replace(self.planner, count_tokens=lambda each: len(encode(each))), {}
        if not attachments(messages):
            return messages
        for each, view in planner.fit([messages], sampling, planner.usual_room(messages)).views.items():
            if isinstance(each.media, Embedding):
                raise ValueError("The processor takes images and videos. For an Embedding, use VideoLM.")
            packs.append(pack_each([PackInput(each.media, view.sampling, view.samples)], planner.config))
            placeholders[each] = view.placeholder if view.samples else MediaPlaceholder.of(packs[-1])
        planner.check_length([messages], placeholders, 0)
        return substitute(messages, placeholders)

    def _batch(
        self, rows: list[list[int]], packs: list[Packed], sampling: Sampling, options: dict[str, Any], **columns: Any
    ) -> BatchFeature:
        padding = {name: value for name in PADDING_OPTIONS if (value := options.pop(name, None)) is not None}
        if (kind := options.pop("return_tensors", "pt")) not in ("pt", None):
            raise ValueError(f"return_tensors must be 'pt' or None, not {kind!r}.")
        _refuse(options)
        features = BatchFeature(self.prompts.pad(rows, columns, **padding), tensor_type=kind)
        if packs:
            features |= {
                name: torch.cat([getattr(each, name) for each in packs]) for name in ("pixel_values", "grid_thw")
            }
            features |= _override(sampling)
        if any(len(each.grid_thw) > 1 or each.grid_thw[0, 0] > 1 for each in packs):
            features["single_frames"] = self.encoder_config.single_frames  # the model checks that it agrees
        return features


def _flatten(options: Mapping[str, Any]) -> dict[str, Any]:
    """transformers takes an option on its own, or in a dict of its kind."""
    flat = {name: value for name, value in options.items() if name not in _OPTION_GROUPS}
    for group in _OPTION_GROUPS:
        flat |= _flatten(options[group]) if options.get(group) else {}
    return flat


def _refuse(options: Mapping[str, Any]) -> None:
    if unknown := [name for name, value in options.items() if value is not None and value is not False]:
        raise ValueError(f"The processor does not apply {unknown[0]} here. For frames and their size, pass a Sampling.")


def _override(sampling: Sampling) -> dict[str, Sampling]:
    """The model needs the sampling only to attend otherwise than its config says."""
    return {} if sampling.frames_apart is None else {"sampling": sampling}


for _config in (MoonViT3DTransformersConfig, MoonViT3DVlmConfig):
    AutoProcessor.register(_config, MoonViT3DProcessor)
