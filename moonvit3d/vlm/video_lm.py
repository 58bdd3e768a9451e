"""Asking a VLM about files: it plans, encodes and caches around the transformers model."""

import copy
import warnings
from collections import defaultdict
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
from moonvit3d.vlm.conversations import (
    PromptMedia,
    attach_all,
    attachments,
    read_conversation,
    read_conversations,
    substitute,
)
from moonvit3d.vlm.decisions import Scorer, reply_tokens, score_options
from moonvit3d.vlm.fitting import Fit, Planner
from moonvit3d.vlm.generation import Answerer, Decoding
from moonvit3d.vlm.media_encoding import MediaEncoder, Shown
from moonvit3d.vlm.modeling import MoonViT3DForConditionalGeneration
from moonvit3d.vlm.processor import MoonViT3DVlmProcessor
from moonvit3d.vlm.prompts import Message
from moonvit3d.vlm.questions import Decision, Question
from moonvit3d.vlm.selection import FrameChooser


class Answer(str):
    """The text of an answer.

    Attributes:
        looked_at: For each video whose frames were chosen, by its place among the inputs, their times in seconds.
    """

    looked_at: dict[int, list[float]]


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """`Trainer` leaves a model in training mode, in which dropout would make its answers random."""
    training = [each for each in model.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True


class _VlmEncoder(Encoder):
    """Its sampling is the processor's, so that a VLM has only one."""

    def __init__(self, vlm: MoonViT3DForConditionalGeneration, decoder: str, workers: int | None) -> None:
        self._vlm = vlm
        super().__init__(vlm.vision, decoder=decoder, workers=workers, sampling=vlm.processor.sampling)

    @property
    def sampling(self) -> Sampling:
        return self._vlm.processor.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        self._vlm.processor.sampling = sampling_or_default(sampling)


class VideoLM:
    """A vision-language model. `from_pretrained` and `attach` make one too.

    Args:
        model: From `AutoModelForImageTextToText`. It may have peft's adapters inside it.
        processor: Instead of the one that was loaded with the model.
        search_model: Chooses the frames of long videos: a model with a text encoder, or its name. None spreads them.
        decoder: "pyav" or "decord".
        workers: Threads that open, decode and resize.
        **hub_options: For fetching the search model.

    Attributes:
        model: The transformers model, which can be trained.
        encoder: The `Encoder`, whose embeddings are accepted wherever media is.
        processor: Makes the inputs of `model`.
        tokenizer: The language model's.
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
        # The processor may run in a forked worker, where a GPU cannot be used.
        self.processor.chooser = self._chooser.on_cpu()

    @property
    def sampling(self) -> Sampling:
        """The VLM's own, which its encoder and processor share, and which is saved with it."""
        return self.encoder.sampling

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        self.encoder.sampling = sampling

    @property
    def language_model(self) -> Any:
        """The transformers causal language model."""
        return self.model.language_model

    @language_model.setter
    def language_model(self, language_model: Any) -> None:
        self.model.language_model = language_model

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
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load SmolVLM, SmolVLM2, or a folder from `save_pretrained`.

        Args:
            source: A hub id or a folder.
            device: By default a GPU if there is one.
            dtype: By default bfloat16 on a GPU that has it, else float32.
            backend: The tower's back end.
            quantize: For the tower, as in `Encoder.from_pretrained`.
            frames_apart: Whether each frame attends only to itself. By default as the model was saved.
            single_frames: Whether it is shown single frames instead of pooled groups. By default as it was saved,
                but joint attention turns it off.
            decoder: "pyav" or "decord".
            workers: Threads that open, decode and resize.
            search_model: Chooses the frames of long videos. It is loaded when one first needs it.
            revision: A branch, tag or commit on the hub.
            cache_dir: Where hub files are kept.
            token: A hub token, or False to send none.
            local_files_only: Use the cache and never the network.

        Returns:
            The VLM, in evaluation mode.

        Raises:
            CheckpointError: The source cannot be found or read, or has no language model.
            ValueError: An option is invalid.
        """
        check_feed(decoder, workers)
        hub: dict[str, Any] = {"cache_dir": cache_dir, "token": token, "local_files_only": local_files_only}
        checkpoint = open_checkpoint(source, revision=revision, **hub)
        device, dtype, quantize = resolve_running(lambda: checkpoint.config, device, dtype, backend, quantize)
        model = MoonViT3DForConditionalGeneration.from_pretrained(
            source,
            frames_apart=frames_apart,
            single_frames=single_frames,
            backend=backend,
            dtype=dtype,
            revision=checkpoint.files.revision,
            **hub,
        ).to(device)
        if quantize == "int8":
            model.vision.quantize_int8()
        return cls(model, search_model=search_model, decoder=decoder, workers=workers, **hub)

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
        """Join a copy of the encoder's tower to a language model, through a new MLP projector.

        Args:
            encoder: Gives the tower. It is not changed.
            language_model: A transformers causal language model.
            tokenizer: Its tokenizer.
            merge: A token is `merge` x `merge` patches.
            frames_apart: Each frame attends only to itself. The VLM then cannot learn the order of a group's frames.
            single_frames: Show it single frames instead of pooled groups.

        Returns:
            A VLM whose projector is random. Using it warns until it has been trained.

        Raises:
            ValueError: An argument is of the wrong kind, the encoder is quantized, or the language model cannot be
                run on embeddings alone.
        """
        if not isinstance(encoder, Encoder) or not hasattr(language_model, "generate"):
            raise ValueError("attach takes an Encoder, a transformers causal language model, and its tokenizer.")
        if encoder.model.identity.quantize:
            raise ValueError(
                "A quantized tower cannot be trained or saved. Load the encoder without quantize= before attaching."
            )

        config = replace(encoder.config, merge_size=merge).with_method(frames_apart, single_frames)
        model = MoonViT3DForConditionalGeneration.attach(encoder.model, language_model, tokenizer, config)
        return cls(model, decoder=encoder.decoder, workers=encoder.workers)

    @property
    def context_length(self) -> int | None:
        """The most tokens of prompt and answer together, or None if the language model states no limit."""
        return self.model.config.context_length

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a standalone folder, which `Encoder.from_pretrained` can load too.

        Args:
            folder: A new folder, or one with an earlier save.

        Raises:
            ValueError: The tower or the language model has unmerged adapters.
            CheckpointError: The folder holds another model.
            OSError: The folder cannot be written.
        """
        self.model.save_pretrained(folder)

    def save_for_engine(self, folder: StrPath) -> None:
        """Write the language model alone, for vLLM to load, with a chat template that gives `ask`'s prompt.

        Args:
            folder: A new or empty folder.

        Raises:
            ValueError: The folder holds something, or the language model has unmerged adapters.
            OSError: The folder cannot be written.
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

    def prepare(self, conversations: Sequence[Any], *, sampling: Sampling | None = None) -> dict[str, Tensor]:
        """Encode and tokenize conversations in transformers' chat format.

        Args:
            conversations: One conversation or a list of them.
            sampling: Which frames are used, and how large. A token budget is added, with a warning, if the prompt needs
                one.

        Returns:
            Keyword arguments for `language_model` and its `generate`. Rows are padded on the left, and open the
            assistant's turn unless the assistant speaks last.

        Raises:
            ValueError: A message is malformed, or the prompt cannot fit the context.
            MediaError: An input cannot be read.
        """
        prompts, tokens = [], []
        for messages in read_conversations(conversations):
            media = self._media_encoder(messages)
            shown = media.show([messages], sampling_or_default(sampling), media.planner.usual_room(messages))
            prompts.append(self.prompts.tokenize(substitute(messages, shown.placeholders)))
            tokens += shown.tokens
        nothing = torch.empty(0, self.encoder.config.token_size)
        return self.model.language_inputs(**self.prompts.inputs(prompts, tokens or [nothing]))

    @torch.no_grad()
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
        """Generate the answer to a question, greedily.

        SmolVLM is shown a video frame by frame. If that is too long, or a time is named, the question chooses them.

        Args:
            media: An image, a video or an `Embedding` from `.encoder`; a list of them; or None.
            question: The text that follows the media.
            sampling: Which frames are used, and how large. A token budget is added, with a warning, if the prompt needs
                one.
            max_new_tokens: Where the answer is cut off.
            progress: Whether to print a time estimate and a progress bar on stderr.
            on_text: Called with each chunk of the answer as it is generated.

        Returns:
            The answer.

        Raises:
            ValueError: The question is empty, the prompt cannot fit, or an `Embedding` is from another model.
            MediaError: An input cannot be read.
        """
        messages = [Message("user", [*attach_all(media), Question(question).text])]
        return self._answer(messages, sampling, max_new_tokens, progress, on_text)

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
            sampling: As for `ask`.
            max_new_tokens: Where the answer is cut off.
            progress: Whether to print a time estimate and a progress bar on stderr.
            on_text: Called with each chunk of the answer as it is generated.

        Returns:
            The answer.

        Raises:
            ValueError: A message is malformed, the assistant speaks last, or the prompt cannot fit.
            MediaError: An input cannot be read.
        """
        return self._answer(read_conversation(messages), sampling, max_new_tokens, progress, on_text)

    @torch.no_grad()
    def decide(
        self,
        media: PromptMedia,
        questions: Sequence[Question],
        *,
        sampling: Sampling | None = None,
        progress: bool = False,
    ) -> list[Decision]:
        """Answer closed questions without generating. The media are encoded once.

        Args:
            media: An image, a video or an `Embedding` from `.encoder`; a list of them; or None.
            questions: A list of `YesNo`, `Choice` and `Score`.
            sampling: Which frames are used, and how large. A token budget is added, with a warning, if the prompt needs
                one.
            progress: Whether to print a time estimate and a progress bar on stderr.

        Returns:
            For each question, its `.answer`, `.probabilities` and `.looked_at`.

        Raises:
            ValueError: As for `ask`, or the tokenizer does not tell the options apart.
            MediaError: An input cannot be read.
        """
        if not isinstance(questions, list | tuple) or not all(isinstance(q, Question) for q in questions):
            raise ValueError("decide takes a list of YesNo, Choice and Score questions.")
        if not questions:
            return []

        inputs, wordings, sampling = attach_all(media), [q.wording() for q in questions], sampling_or_default(sampling)
        prompts = [[Message("user", [*inputs, wording.prompt])] for wording in wordings]
        encoding, room = self._media_encoder(prompts[0]), reply_tokens(self.tokenizer, wordings)
        encoding.check_embeddings(inputs, sampling)

        def fit_for(question: Question) -> Fit:
            return encoding.planner.fit(
                [[Message("user", [*inputs, question.text])], *prompts], sampling, room, progress
            )

        # Where frames are chosen, each question has its own. Questions that see the same are scored together.
        first = fit_for(questions[0])
        fits = [first, *(fit_for(question) if first.looked_at else first for question in questions[1:])]
        alike, decisions = defaultdict(list), dict[int, Decision]()
        for number, fit in enumerate(fits):
            alike[str(fit.looked_at)].append(number)
        for numbers in alike.values():
            placeholders, tokens, fit = encoding.encode(fits[numbers[0]], progress)
            encoding.planner.check_length(prompts, placeholders, room)
            with _evaluating(self.model):
                scored = score_options(self._scorer, [wordings[n] for n in numbers], [*placeholders.values()], tokens)
            decisions |= {n: replace(each, looked_at=fit.looked_at) for n, each in zip(numbers, scored, strict=True)}
        return [decisions[number] for number in range(len(questions))]

    def inputs_for(self, messages: list[Message], shown: Shown) -> dict[str, Tensor]:
        """The model's arguments for a conversation whose media are encoded."""
        return self.prompts.inputs([self.prompts.tokenize(substitute(messages, shown.placeholders))], shown.tokens)

    def __repr__(self) -> str:
        name, single_frames = type(self.language_model).__name__, self.encoder.config.single_frames
        return f"VideoLM({self.encoder!r}, language_model={name}, single_frames={single_frames})"

    def _answer(
        self,
        messages: list[Message],
        sampling: Sampling | None,
        max_new_tokens: int,
        progress: bool,
        on_text: Callable[[str], None] | None,
    ) -> Answer:
        def pass_on(text: str) -> None:
            if text and on_text:
                on_text(text)

        decoding = Decoding(max_new_tokens=require_int("max_new_tokens", max_new_tokens))
        shown = self._media_encoder(messages).show([messages], sampling_or_default(sampling), max_new_tokens, progress)
        with _evaluating(self.model):
            answer = Answer(self.answerer.complete(self.inputs_for(messages, shown), decoding, pass_on).text)
        answer.looked_at = shown.fit.looked_at
        return answer

    def _media_encoder(self, messages: list[Message]) -> MediaEncoder:
        if attachments(messages) and self.model.is_untrained:
            warnings.warn(
                "The projector is untrained, so the language model cannot read the media. "
                "Train it with `moonvit3d train`.",
                stacklevel=3,
            )
        return MediaEncoder(self.encoder, self.planner, self._recent, self.language_model)
