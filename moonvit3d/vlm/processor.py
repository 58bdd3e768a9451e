"""Makes the inputs of the transformers models: packed patches, and for a VLM the prompts and labels too."""

import json
import math
import re
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor, BatchFeature, ProcessorMixin

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import require_choice
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.hub import HUB_OPTIONS, hub_options, load_tokenizer
from moonvit3d.checkpoints import CheckpointFiles, open_checkpoint, write_manifest
from moonvit3d.checkpoints.families import native_vlm
from moonvit3d.config import DEFAULT_MODEL, MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.preprocess.packing import Packed, PackInput, pack, pack_each
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm.configuration import MoonViT3DTransformersConfig, MoonViT3DVlmConfig
from moonvit3d.vlm.conversations import Attachment, attachments, list_images, list_videos, read_conversations, read_row
from moonvit3d.vlm.conversion import TOKENIZER_FILES, describe_vlm
from moonvit3d.vlm.fitting import Planner
from moonvit3d.vlm.prompts import IGNORED_LABEL, MEDIA_TAG, Message, PromptTokenizer, substitute
from moonvit3d.vlm.selection import FrameChooser

_OPTION_GROUPS = ("processor_kwargs", "text_kwargs", "images_kwargs", "videos_kwargs", "common_kwargs")
_PADDING_OPTIONS = ("padding", "padding_side", "pad_to_multiple_of", "truncation", "max_length", "return_tensors")
_TEMPLATE_OPTIONS = ("chat_template", "tools", "documents", "add_generation_prompt", "continue_final_message")
_EVERY_FRAME = 2**31  # as `num_frames`, which takes each frame once where there are fewer


class MoonViT3DProcessor:
    """Decodes, samples and packs images and videos, as `moonvit3d.pack` does."""

    def __init__(self, encoder_config: MoonViT3DConfig, sampling: Sampling | None = None) -> None:
        self.encoder_config, self.sampling = encoder_config, sampling_or_default(sampling)

    def __call__(self, images: Any = None, videos: Any = None, **options: Any) -> BatchFeature:
        """Make the arguments of `MoonViT3DModel.forward`, which is the encoder alone.

        Args:
            images: One input or a list. Inputs are told apart by content, so videos may be among them.
            videos: More inputs, which follow the images. A list of frames is one video.
            **options: `sampling`, which is laid over the processor's own, and transformers' `fps`, `num_frames`,
                `do_sample_frames` and `video_metadata`.

        Raises:
            ValueError: There is no input, one cannot be read, or an option is unknown.
        """
        sampling, options = self._read_options(options)
        inputs = list_images(images) + list_videos(videos, options.pop("video_metadata", None))
        if not inputs or options.pop("return_tensors", "pt") != "pt":
            raise ValueError("The processor takes one or more images or videos, and gives PyTorch tensors.")
        _refuse(options)
        packed = pack(inputs, self.encoder_config, sampling)

        features = {name: getattr(packed, name) for name in ("pixel_values", "grid_thw", "groups_per_input")}
        features["seconds_per_group"] = (packed.end_seconds - packed.start_seconds).float()
        return BatchFeature(features | _override(sampling))

    def _read_options(self, options: dict[str, Any]) -> tuple[Sampling, dict[str, Any]]:
        """The sampling, and the other options. transformers takes each on its own, or in a dict of its kind."""
        for group in _OPTION_GROUPS:  # the first may hold the others
            options |= options.pop(group, None) or {}
        rate = Sampling(fps=options.pop("fps", None), num_frames=options.pop("num_frames", None))
        if options.pop("do_sample_frames", None) is False:
            if rate.num_frames:
                raise ValueError("do_sample_frames=False takes every frame, so num_frames would not be applied.")
            rate = Sampling(num_frames=_EVERY_FRAME)
        return rate.over(sampling_or_default(options.pop("sampling", None)).over(self.sampling)), options

    @classmethod
    def from_pretrained(cls, source: StrPath, *, sampling: Sampling | None = None, **options: Any) -> Any:
        """Load from a hub id or a folder, without reading weights. A VLM gives a `MoonViT3DVlmProcessor`.

        `sampling` replaces the one that was saved. A VLM's tokenizer takes `padding_side` and `truncation_side`. The
        hub's options, `search_model`, `frames_apart` and `single_frames` are those of `VideoLM.from_pretrained`.
        """
        method = options.pop("frames_apart", None), options.pop("single_frames", None)
        search_model = options.pop("search_model", DEFAULT_MODEL)
        if options.get("_from_pipeline"):  # which passes the model's options too
            options = {name: options[name] for name in HUB_OPTIONS if name in options}
        sides = {name: options.pop(name) for name in list(options) if name in ("padding_side", "truncation_side")}
        hub, folder = hub_options(options), expand_home(source)
        if (folder / native_vlm.PROCESSOR_FILE).is_file() and not (folder / "config.json").exists():  # for an adapter
            settings = native_vlm.read_processor_settings(files := CheckpointFiles(folder))
            files.require("tokenizer_config.json" if "model" in settings else "config.json")
            config, tokenizer = MoonViT3DVlmConfig(**settings["model"]), load_tokenizer(files.source, folder)
            saved = Sampling.from_stored(settings["sampling"])
        elif (checkpoint := open_checkpoint(source, **hub)).is_vlm:
            (config, tokenizer, _), saved = describe_vlm(checkpoint), checkpoint.sampling
        else:
            _refuse(sides)
            saved = Sampling.from_stored(native_vlm.read_processor_settings(checkpoint.files).get("sampling", {}))
            return MoonViT3DProcessor(checkpoint.config.with_method(*method), sampling or saved)
        config.set_method(*method)
        processor = MoonViT3DVlmProcessor(config, tokenizer, sampling or saved, search_model=search_model, **hub)
        vars(tokenizer).update(sides)
        tokenizer.init_kwargs.update(sides)  # or it would not save them
        return processor

    def save_pretrained(self, save_directory: StrPath, *, with_model: bool = False, **options: Any) -> None:
        """Write the sampling, and a VLM's tokenizer. Only a model passes `with_model`, and it may replace them."""
        _refuse(options)
        with atomic_folder(save_directory) as staged:
            settings = native_vlm.PROCESSOR_HEADER | {"sampling": self.sampling.to_dict()}
            if isinstance(self, MoonViT3DVlmProcessor):
                self.tokenizer.save_pretrained(staged)
                settings["tokenizer"] = native_vlm.tokenizer_checksums(CheckpointFiles(staged))
                settings["model"] = json.loads(self.config.to_json_string())  # for a folder that has no config.json
                settings |= {} if with_model else {"saved_alone": True}
            write_manifest(staged / native_vlm.PROCESSOR_FILE, settings, [])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.sampling!r})"


class MoonViT3DVlmProcessor(MoonViT3DProcessor, ProcessorMixin):  # type: ignore[misc]
    """Turns prompts and conversations into the arguments of the VLM, with the frames and the text of `VideoLM.chat`.

    It holds no tower, and ranks frames on the CPU, so it can run in a DataLoader's workers.
    """

    def __init__(self, config: MoonViT3DVlmConfig, tokenizer: Any, sampling: Sampling, **search: Any) -> None:
        self.config, self.tokenizer, self.sampling = config, tokenizer, sampling_or_default(sampling)
        self.prompts, self.chooser = PromptTokenizer(tokenizer, config), FrameChooser(device="cpu", **search)
        self._known_groups: dict[object, list[float]] = {}
        self.image_processor = self  # `pipeline` batches `pixel_values` only if there is one
        tokenizer.padding_side = "left"  # as `generate` needs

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
        """Make the model's arguments from finished prompts, in which `<image>` and `<video>` stand for the media.

        `text` is one prompt or a list, as `apply_chat_template` writes them, and special tokens in it are live. The
        media may have a list for each prompt. It also takes the tokenizer's options for padding and truncation. The
        rest is as in `MoonViT3DProcessor.__call__`, and so is the result without `text`.
        """
        if text is None:
            return super().__call__(images, videos, **options)
        sampling, options = self._read_options(options)
        texts, rows, packs = [text] if isinstance(text, str) else list(text), [], list[Packed]()
        given = {"<image>": list_images(images), "<video>": list_videos(videos, options.pop("video_metadata", None))}
        for tag, inputs in given.items():
            if (places := sum(each.count(tag) for each in texts)) != len(inputs):
                raise ValueError(f"The text has {tag} {places} times, but {len(inputs)} {tag[1:-1]}s were given.")

        def encode(text: str, messages: list[Message]) -> list[int]:
            return self.prompts.encode(text, messages[0].parts)

        bos = [self.tokenizer.bos_token_id]
        opening = bos if options.pop("add_special_tokens", True) and self.tokenizer.encode("")[:1] == bos else []
        for each in texts:
            media = [Message("user", [Attachment(given[tag].pop(0)) for tag in MEDIA_TAG.findall(each)])]
            ids = encode(each, self._pack(media, sampling, partial(encode, each), packs))
            rows.append(ids if ids[: len(opening)] == opening else opening + ids)
        return self._batch(rows, packs, sampling, options)

    def apply_chat_template(self, conversation: Sequence[Any], *, tokenize: bool = False, **options: Any) -> Any:  # type: ignore[override]
        """Turn conversations into prompts as `VideoLM.chat` does, and with its errors.

        Args:
            conversation: A list of messages, or a list of such lists.
            tokenize: Without it, the result is text, for `processor(text=...)`. With it, it is `input_ids`.
            **options: `return_dict` gives all of the model's arguments, and `return_assistant_tokens_mask` adds
                `assistant_masks`. The others are those of `__call__` and of the chat template: `chat_template`,
                `tools`, `documents`, `continue_final_message`, its own variables, and `add_generation_prompt`, which
                is on by default unless the assistant speaks last.
        """
        return_dict, with_mask = options.pop("return_dict", False), options.pop("return_assistant_tokens_mask", False)
        sampling, options = self._read_options(options)
        conversations = read_conversations(conversation, allow_bare=not tokenize)
        words = re.findall(r"\w+", options.get("chat_template") or self.chat_template)
        template = {name: options.pop(name) for name in list(options) if name in (*_TEMPLATE_OPTIONS, *words)}
        options.pop("add_special_tokens", None)  # the template writes them
        if not tokenize:
            if sampling != self.sampling or any(m.sampling.to_dict() for c in conversations for m in attachments(c)):
                raise ValueError("Text cannot carry options that choose frames, such as fps. Pass tokenize=True.")
            _refuse(options, _PADDING_OPTIONS)
            texts = [self.prompts.render(messages, **template) for messages in conversations]
            return texts[0] if isinstance(conversation[0], Mapping) else texts

        packs, encode = list[Packed](), partial(self.prompts.tokenize, **template)
        conversations = [self._pack(messages, sampling, encode, packs) for messages in conversations]
        rows, masks = list(map(encode, conversations)), {}
        if with_mask:
            labels = [self.prompts.label(messages, **template)[1] for messages in conversations]
            labels = [own + [IGNORED_LABEL] * (len(ids) - len(own)) for own, ids in zip(labels, rows, strict=True)]
            masks["assistant_masks"] = [[int(label != IGNORED_LABEL) for label in own] for own in labels]
        features = self._batch(rows, packs, sampling, options, **masks)
        return features if return_dict else features["input_ids"]

    def collate(self, examples: Sequence[Any]) -> BatchFeature:
        """A `data_collator` that labels only the assistant's turns.

        An example is a conversation, or a row with `messages`, or with `prompt` and `completion`. Its media are in the
        messages, or in the columns `image`, `images`, `video` and `videos`. A row without an answer, or with media
        that would not be used, is a ValueError.
        """
        labelled, packs = [], list[Packed]()
        for messages, template in map(read_row, examples):
            messages = self._pack(messages, self.sampling, partial(self.prompts.tokenize, **template), packs)
            labelled.append(self.prompts.label(messages, **template))
        rows, labels = [ids for ids, _ in labelled], [own for _, own in labelled]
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

    batch_decode = decode
    post_process_image_text_to_text = partialmethod(decode, skip_special_tokens=True)

    def _pack(
        self, messages: list[Message], sampling: Sampling, encode: Callable[[Any], list[int]], packs: list[Packed]
    ) -> list[Message]:
        """Adds a conversation's media to `packs`, and gives it with placeholders in their places."""
        if not attachments(messages):
            return messages
        planner, placeholders = replace(self.planner, count_tokens=lambda each: len(encode(each))), {}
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
        """Truncates and pads with a tokenizer's options, and joins the patches."""
        _refuse(options, (*_PADDING_OPTIONS, "return_attention_mask"))
        require_choice("return_tensors", kind := options.get("return_tensors", "pt"), ("pt", None))
        max_length, padding = options.get("max_length"), options.get("padding")
        if max_length and options.get("truncation", not padding) not in (None, False, "do_not_truncate"):
            kept = slice(-max_length, None) if self.tokenizer.truncation_side == "left" else slice(max_length)
            if any(ids[kept].count(visual := self.config.image_token_id) < ids.count(visual) for ids in rows):
                raise ValueError(f"max_length={max_length} would cut off visual tokens. Unset it, or lower max_tokens.")
            rows = [ids[kept] for ids in rows]
            columns = {name: [row[kept] for row in each] for name, each in columns.items()}

        longest = max_length if padding == "max_length" and max_length else max(map(len, rows))
        side = options.get("padding_side") or self.tokenizer.padding_side
        require_choice("padding_side", side, ("left", "right"))
        multiple = options.get("pad_to_multiple_of") or 1
        length = 0 if padding in (False, "do_not_pad") else math.ceil(longest / multiple) * multiple
        features = BatchFeature(self.prompts.pad(rows, columns, length, side), tensor_type=kind)
        if packs:
            for name in ("pixel_values", "grid_thw"):
                features[name] = torch.cat([getattr(each, name) for each in packs])
            features |= _override(sampling)
            # The model must agree, unless there are only images (-1). `pipeline` needs the same keys for both.
            has_video, own = features["grid_thw"][:, 0].sum() > len(packs), self.encoder_config.single_frames
            features["single_frames"] = torch.full([len(rows)], int(own) if has_video else -1)
        return features


def keep_lone_processor(folder: Path, staged: Path) -> None:
    """If a processor was saved into the folder on its own, it takes the place of the model's, which is in `staged`."""
    if not (path := folder / native_vlm.PROCESSOR_FILE).is_file() or b'"saved_alone"' not in path.read_bytes():
        return
    kept, own = json.loads(path.read_bytes()), native_vlm.read_processor_settings(CheckpointFiles(staged))
    if other := [name for name in ("sampling", "tokenizer") if name in own and own[name] != kept.get(name)]:
        problem = f"{folder}: keeps the processor that was saved there, whose {other[0]} differs from the model's."
        warnings.warn(f"{problem} To replace it, pass replace_processor=True.", stacklevel=3)
    for name in (path.name, *TOKENIZER_FILES):
        (staged / name).unlink(missing_ok=True)
        if (folder / name).is_file():
            shutil.copy(folder / name, staged)


def _refuse(options: Mapping[str, Any], applied: Sequence[str] = ()) -> None:
    if unknown := [key for key, value in options.items() if not (key in applied or value is None or value is False)]:
        raise ValueError(f"The processor does not apply {unknown[0]} here. For frames and their size, pass a Sampling.")


def _override(sampling: Sampling) -> dict[str, Sampling]:
    """The model needs the sampling only to attend otherwise than its config says."""
    return {} if sampling.frames_apart is None else {"sampling": sampling}


for _config in (MoonViT3DTransformersConfig, MoonViT3DVlmConfig):
    AutoProcessor.register(_config, MoonViT3DProcessor)
