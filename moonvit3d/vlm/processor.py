"""Makes the inputs of the transformers models: packed patches, and for a VLM the prompts and labels too."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import BatchFeature, ProcessorMixin

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.inference.embedding import Embedding
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.preprocess.packing import Packed, PackInput, pack, pack_each
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm import language_files
from moonvit3d.vlm.conversations import attachments, read_conversations, substitute
from moonvit3d.vlm.fitting import Planner
from moonvit3d.vlm.prompts import PromptTokenizer
from moonvit3d.vlm.selection import FrameChooser
from moonvit3d.vlm.vision_model import hub_options

PROCESSOR_FILE, FORMAT_VERSION = "processor_config.json", 1


class MoonViT3DProcessor:
    """Decodes, samples and packs images and videos, as `moonvit3d.pack` does."""

    def __init__(self, config: MoonViT3DConfig, sampling: Sampling | None = None) -> None:
        self.config, self.sampling = config, sampling_or_default(sampling)

    def __call__(
        self, images: Any = None, videos: Any = None, *, sampling: Sampling | None = None, return_tensors: str = "pt"
    ) -> BatchFeature:
        """Make the arguments of `AutoModel`, which is the encoder alone.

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
        return BatchFeature(features | _method(sampling))

    @classmethod
    def from_pretrained(cls, source: StrPath, *, sampling: Sampling | None = None, **options: Any) -> Any:
        """Reads no weights. Without `sampling`, it is the one that was saved. A VLM gives a `MoonViT3DVlmProcessor`."""
        checkpoint = open_checkpoint(source, **hub_options(options))
        if sampling is None and (path := checkpoint.files.find(PROCESSOR_FILE, unknown_is_absent=True)):
            saved = checkpoint.files.read_json(path)
            if saved.get("processor_class") == MoonViT3DProcessor.__name__:
                check_format_version(saved.get("format_version"), FORMAT_VERSION, path, CheckpointError)
                sampling = Sampling.from_stored(saved["sampling"])
        if not language_files.is_vlm(checkpoint):
            return MoonViT3DProcessor(checkpoint.config, sampling)

        prompts, context_length = language_files.load_prompt_tokenizer(checkpoint)
        only_frames = language_files.knows_only_frames(checkpoint)
        planner = Planner(checkpoint.config, context_length, prompts.count, only_frames, FrameChooser())
        return MoonViT3DVlmProcessor(planner, prompts, sampling)

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the sampling into a model's folder."""
        values = {"processor_class": MoonViT3DProcessor.__name__, "format_version": FORMAT_VERSION}
        with atomic_file(expand_home(folder) / PROCESSOR_FILE) as path:
            path.write_text(json.dumps(values | {"sampling": self.sampling.to_dict()}, indent=2) + "\n")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.sampling!r})"


class MoonViT3DVlmProcessor(MoonViT3DProcessor, ProcessorMixin):  # type: ignore[misc]  # TRL checks for that class
    """Also turns conversations into the arguments of the VLM, with the frames and the prompt of `VideoLM.chat`."""

    chat_template = None  # the tokenizer has it

    def __init__(self, planner: Planner, prompts: PromptTokenizer, sampling: Sampling | None = None) -> None:
        super().__init__(planner.config, sampling)
        self._planner, self._prompts, self.tokenizer = planner, prompts, prompts.tokenizer

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Sequence[Any],
        *,
        add_generation_prompt: bool | None = None,
        tokenize: bool = False,
        return_dict: bool = False,
        return_tensors: str | None = None,
        padding: bool | str = True,
        sampling: Sampling | None = None,
    ) -> Any:
        """Turn conversations of text, images and videos into a prompt.

        Args:
            conversation: A list of messages, or a list of such lists.
            add_generation_prompt: Whether to open the assistant's turn. By default, unless it speaks last.
            tokenize: Without it, the result is the prompt's text, for reading.
            return_dict: Give all of the model's arguments, not only `input_ids`.
            return_tensors: Only "pt", which is what it always gives.
            padding: A batch is always padded, on the left.
            sampling: Instead of the processor's own.

        Returns:
            The arguments of `forward` and `generate`.

        Raises:
            ValueError: A message is malformed, or the prompt cannot fit the context.
            MediaError: An input cannot be read.
        """
        if return_tensors not in (None, "pt"):
            raise ValueError(f"return_tensors must be 'pt', not {return_tensors!r}.")
        conversations, media = self._read(conversation, sampling)
        rows = [self._prompts.tokenize(messages, open_turn=add_generation_prompt) for messages in conversations]
        if not tokenize:
            texts = [self._prompts.show(ids) for ids in rows]
            return texts[0] if isinstance(conversation[0], Mapping) else texts
        features = BatchFeature(self._prompts.pad(rows) | media)
        return features if return_dict else features["input_ids"]

    def collate(self, examples: Sequence[Any]) -> BatchFeature:
        """The `data_collator` for `Trainer` and `SFTTrainer`. Only the assistant's turns are labelled.

        Args:
            examples: Conversations, or rows that have one under "messages".

        Returns:
            The arguments of `forward`, with `labels`.

        Raises:
            ValueError: As for `apply_chat_template`, or a conversation has no turn of the assistant's.
        """
        if any(isinstance(each, Mapping) and "messages" not in each for each in examples):
            raise ValueError('A row has no "messages". In the training arguments, set remove_unused_columns=False.')
        conversations, media = self._read([e["messages"] if isinstance(e, Mapping) else e for e in examples], None)
        rows, labels = zip(*map(self._prompts.label, conversations), strict=True)
        return BatchFeature(self._prompts.pad(rows, labels, on_left=False) | media)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        """The tokenizer's."""
        return self.tokenizer.decode(*args, **kwargs)

    def batch_decode(self, *args: Any, **kwargs: Any) -> Any:
        """The tokenizer's."""
        return self.tokenizer.batch_decode(*args, **kwargs)

    def _read(self, given: Sequence[Any], sampling: Sampling | None) -> tuple[list[Any], dict[str, Any]]:
        """The conversations with placeholders, and the model's arguments for their media."""
        sampling, conversations, packs = sampling_or_default(sampling or self.sampling), [], list[Packed]()
        for messages in read_conversations(given):
            fit, placeholders = self._planner.fit([messages], sampling, self._planner.usual_room(messages)), {}
            for each in attachments(messages):
                if isinstance(each.media, Embedding):
                    raise ValueError("The processor takes images and videos. For an Embedding, use VideoLM.")
                view = fit.views[each]
                packs.append(pack_each([PackInput(each.media, view.sampling, view.samples)], self.config))
                placeholders[each] = view.placeholder if view.samples else MediaPlaceholder.of(packs[-1])
            self._planner.check_length([messages], placeholders, 0)
            conversations.append(substitute(messages, placeholders))
        if not packs:
            return conversations, {}
        media = {name: torch.cat([getattr(each, name) for each in packs]) for name in ("pixel_values", "grid_thw")}
        return conversations, media | _method(sampling)


def _method(sampling: Sampling) -> dict[str, Sampling]:
    """The model needs the sampling only for a method that was asked for."""
    return {"sampling": sampling} if sampling.frames_apart is not None else {}
