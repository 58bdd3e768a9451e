"""Asking a VLM about files: it plans, encodes and caches around the transformers model."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import is_peft_model, require_int, require_merged
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.hub import quiet_transformers
from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.encoder import Encoder, check_feed
from moonvit3d.model.loading import resolve_running
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm.conversations import PromptMedia, attach_all, read_conversation, read_conversations
from moonvit3d.vlm.decisions import Decision, Question, Scorer
from moonvit3d.vlm.fitting import Fit, Planner
from moonvit3d.vlm.generation import Answerer, Decoding
from moonvit3d.vlm.media_encoding import Shown, encode_media
from moonvit3d.vlm.modeling import MoonViT3DForConditionalGeneration
from moonvit3d.vlm.processor import MoonViT3DVlmProcessor
from moonvit3d.vlm.prompts import Message, substitute
from moonvit3d.vlm.selection import FrameChooser


class Answer(str):
    """The text of an answer."""

    looked_at: dict[int, list[float]]  # the times of the frames that were chosen, by their video's place in the input


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """`Trainer` leaves a model in training mode, in which dropout would make its answers random."""
    training = [each for each in model.modules() if each.training]
    model.eval()
    try:
        yield
    finally:
        for each in training:
            each.training = True


class VideoLM:
    """A vision-language model. `from_pretrained` and `attach` make one too.

    `.model` is the transformers model, and `.processor` makes its inputs. The embeddings of `.encoder` are accepted in
    place of media.

    Args:
        model: From `AutoModelForImageTextToText`. It may have peft's adapters inside it.
        processor: Instead of the one that was loaded with the model.
        search_model: Chooses the frames of long videos: a model with a text encoder, or its name. It is loaded when a
            question first needs it. None spreads the frames evenly.
        decoder: As for `Encoder`, and so is `workers`.
        **hub_options: For fetching the search model.
    """

    def __init__(
        self,
        model: MoonViT3DForConditionalGeneration,
        processor: MoonViT3DVlmProcessor | None = None,
        *,
        search_model: Encoder | StrPath | None = DEFAULT_MODEL,
        decoder: str = "pyav",
        workers: int | None = None,
        **hub_options: Any,
    ) -> None:
        self.model = model = model.get_base_model() if is_peft_model(model) else model  # type: ignore[operator]
        self.processor = model.processor = processor or model.processor
        self.processor.config = model.config  # or they could disagree on what the model is shown
        self.encoder: Encoder = _VlmEncoder(model, decoder, workers)
        self.tokenizer, self.prompts = self.processor.tokenizer, self.processor.prompts
        self.answerer, self._scorer, self._recent = Answerer(model), Scorer(model, self.prompts), EmbeddingCache()
        self._chooser = FrameChooser(search_model, device=model.vision.device, **hub_options)
        self.processor.chooser = self._chooser.on_cpu()  # it may run in a forked worker, which cannot use a GPU

    @property
    def language_model(self) -> Any:
        """The transformers causal language model."""
        return self.model.language_model

    @property
    def sampling(self) -> Sampling:
        """The default sampling. A VLM, its encoder and its processor share it, and it is saved with the VLM."""
        return self.processor.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        self.processor.sampling = sampling_or_default(sampling)

    @property
    def context_length(self) -> int | None:
        """The most tokens of prompt and answer together, or None if the language model states no limit."""
        return self.model.config.context_length

    @property
    def planner(self) -> Planner:
        return replace(self.processor.planner, chooser=self._chooser, decoder=self.encoder.decoder)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        quantize: str | None = None,
        frames_apart: bool | None = None,
        single_frames: bool | None = None,
        decoder: str = "pyav",
        workers: int | None = None,
        search_model: Encoder | StrPath | None = DEFAULT_MODEL,
        **hub_options: Any,
    ) -> Self:
        """Load SmolVLM, SmolVLM2, or a folder from `save_pretrained`, in evaluation mode.

        The options and errors are those of `Encoder.from_pretrained`, and `quantize` applies only to the tower.
        `single_frames` is as for `attach`. By default it is as the model was saved, but `frames_apart=False` turns it
        off. `search_model` is as for the class.
        """
        check_feed(decoder, workers)
        checkpoint = open_checkpoint(source, **hub_options)
        device, dtype, quantize = resolve_running(lambda: checkpoint.config, device, dtype, backend, quantize)
        options = hub_options | {"revision": checkpoint.files.revision}
        model = MoonViT3DForConditionalGeneration.from_pretrained(
            source, frames_apart=frames_apart, single_frames=single_frames, backend=backend, dtype=dtype, **options
        ).to(device)
        if quantize == "int8":
            model.vision.quantize_int8()
        return cls(model, search_model=search_model, decoder=decoder, workers=workers, **hub_options)

    @classmethod
    def attach(
        cls,
        encoder: Encoder,
        language_model: Any,
        tokenizer: Any,
        *,
        merge: int = 2,
        frames_apart: bool = False,
        single_frames: bool = False,
    ) -> Self:
        """Join a copy of the encoder's tower to a language model, through a new projector. It warns until trained.

        Args:
            encoder: Gives the tower. It is not changed.
            language_model: A transformers causal language model.
            tokenizer: Its tokenizer.
            merge: A token is `merge` x `merge` patches.
            frames_apart: Each frame attends only to itself. The VLM then cannot learn the order of a group's frames.
            single_frames: Show it single frames instead of pooled groups.

        Raises:
            ValueError: The encoder is quantized, or the language model cannot be run on embeddings alone.
        """
        if not isinstance(encoder, Encoder) or not hasattr(language_model, "generate"):
            raise ValueError("attach takes an Encoder, a transformers causal language model, and its tokenizer.")
        if encoder.model.identity.quantize:
            raise ValueError("A quantized tower cannot be trained or saved. Load the encoder without quantize=.")
        config = replace(encoder.config, merge_size=merge).with_method(frames_apart, single_frames)
        model = MoonViT3DForConditionalGeneration.attach(encoder.model, language_model, tokenizer, config)
        return cls(model, decoder=encoder.decoder, workers=encoder.workers)

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the model and its processor to a new folder, or over an earlier save. `Encoder` can load it too.

        A model that is quantized or has unmerged adapters is a ValueError. Another model's folder is a CheckpointError.
        """
        self.model.save_pretrained(folder, replace_processor=True)

    def save_for_engine(self, folder: StrPath) -> None:
        """Write the language model alone, for vLLM to load, with a chat template that gives `ask`'s prompt.

        A folder that is not empty is a ValueError, and so are unmerged adapters.
        """
        require_merged(self.language_model, "The language model")
        if (folder := expand_home(folder)).exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{folder}: is not an empty folder. Choose a new one.")
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.chat_template = self.prompts.engine_template()
        self.language_model.generation_config = self.model.generation_config
        with atomic_folder(folder) as staged, quiet_transformers():
            self.language_model.save_pretrained(staged)
            tokenizer.save_pretrained(staged)

    def ask(
        self,
        media: PromptMedia,
        question: str,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int = 128,
        progress: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Answer:
        """Answer a question about an image, a video or an `Embedding` from `.encoder`; a list of them; or None.

        This is `chat` with one message, and has its options and errors.
        """
        turns = [Message("user", [*attach_all(media), Question(question).text])]
        return self.chat(turns, sampling=sampling, max_new_tokens=max_new_tokens, progress=progress, on_text=on_text)

    @torch.no_grad()
    def chat(
        self,
        messages: Sequence[Any],
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int = 128,
        progress: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Answer:
        """Generate the next turn of a conversation, greedily. A follow-up does not encode a file or bytes again.

        Args:
            messages: In transformers' or OpenAI's chat format, with text, images and videos in any order.
            sampling: Which frames are used, and how large. If the prompt would not fit, a token budget is added, with
                a warning. For a VLM with `single_frames`, the question chooses the frames instead.
            max_new_tokens: Where the answer is cut off.
            progress: Whether to print a time estimate and a progress bar on stderr.
            on_text: Called with each chunk of the answer as it is generated.

        Raises:
            ValueError: A message is malformed, the prompt cannot fit, or an `Embedding` is from another model.
            MediaError: An input cannot be read.
        """

        def pass_on(text: str) -> None:
            if text and on_text:
                on_text(text)

        turns, room = read_conversation(messages), require_int("max_new_tokens", max_new_tokens)
        shown = self._encode(self.planner.fit([turns], sampling, room, progress), progress)
        with _evaluating(self.model):
            completion = self.answerer.complete(self.inputs_for(turns, shown), Decoding(max_new_tokens=room), pass_on)
        answer = Answer(completion.text)
        answer.looked_at = shown.fit.looked_at
        return answer

    @torch.no_grad()
    def decide(
        self, media: PromptMedia, questions: list[Question], *, sampling: Sampling | None = None, progress: bool = False
    ) -> list[Decision]:
        """Give a `Decision` for each `YesNo`, `Choice` or `Score` in a list, without generating any text.

        The media are encoded once. The other arguments, and the errors, are those of `ask`.
        """
        if not isinstance(questions, list | tuple) or not all(isinstance(q, Question) for q in questions):
            raise ValueError("decide takes a list of YesNo, Choice and Score questions.")
        if not questions:
            return []
        inputs, room = attach_all(media), self._scorer.reply_tokens(questions)
        prompts = [[Message("user", [*inputs, question.prompt])] for question in questions]

        def fit_for(question: Question) -> Fit:
            return self.planner.fit([[Message("user", [*inputs, question.text])], *prompts], sampling, room, progress)

        # Where frames are chosen, each question has its own. Questions that see the same frames are scored together.
        first, decisions = fit_for(questions[0]), dict[int, Decision]()
        fits = [first, *(fit_for(question) if first.looked_at else first for question in questions[1:])]
        for fit in {str(each.looked_at): each for each in fits}.values():
            numbers = [number for number, each in enumerate(fits) if each.looked_at == fit.looked_at]
            shown = self._encode(fit, progress)
            with _evaluating(self.model):
                decisions.update(zip(numbers, self._scorer.decide([questions[n] for n in numbers], shown), strict=True))
        return [decisions[number] for number in range(len(questions))]

    def prepare(self, conversations: Sequence[Any], *, sampling: Sampling | None = None) -> dict[str, Tensor]:
        """Turn one conversation, or a list of them, into keyword arguments for `language_model` and its `generate`.

        Rows are padded on the left, and open the assistant's turn unless the assistant speaks last. The format of the
        messages, `sampling` and the errors are those of `chat`.
        """
        prompts, tokens, planner = [], [], self.planner
        for turns in read_conversations(conversations):
            shown = self._encode(planner.fit([turns], sampling, planner.usual_room(turns)), progress=False)
            prompts.append(self.prompts.tokenize(substitute(turns, shown.placeholders)))
            tokens += shown.tokens
        nothing = torch.empty(0, self.encoder.config.token_size)
        return self.model.language_inputs(**self.prompts.inputs(prompts, tokens or [nothing]))

    def inputs_for(self, messages: list[Message], shown: Shown) -> dict[str, Tensor]:
        """The model's arguments for a conversation whose media are encoded."""
        return self.prompts.inputs([self.prompts.tokenize(substitute(messages, shown.placeholders))], shown.tokens)

    def __repr__(self) -> str:
        name, single_frames = type(self.language_model).__name__, self.encoder.config.single_frames
        return f"VideoLM({self.encoder!r}, language_model={name}, single_frames={single_frames})"

    def _encode(self, fit: Fit, progress: bool) -> Shown:
        if fit.views and self.model.is_untrained:
            problem = "The projector is untrained, so the language model cannot read the media."
            warnings.warn(f"{problem} Train it with `moonvit3d train`.", stacklevel=3)
        return encode_media(fit, self.encoder, self._recent, self.language_model if progress else None)


class _VlmEncoder(Encoder):
    sampling = VideoLM.sampling

    def __init__(self, vlm: MoonViT3DForConditionalGeneration, decoder: str, workers: int | None) -> None:
        self.processor = vlm.processor
        super().__init__(vlm.vision, decoder=decoder, workers=workers, sampling=vlm.processor.sampling)
