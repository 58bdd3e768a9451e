"""A vision-language model: an encoder and a causal language model."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import require_int, require_merged
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d._utils.hub import quiet_transformers
from moonvit3d.checkpoints import check_save_folder, open_checkpoint
from moonvit3d.checkpoints.identity import fingerprint
from moonvit3d.inference.cache import EmbeddingCache
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm import language_files
from moonvit3d.vlm.causal_lm import CausalLM
from moonvit3d.vlm.conversations import (
    Attachment,
    Inputs,
    attach_all,
    attachments,
    read_conversation,
    read_conversations,
    substitute,
)
from moonvit3d.vlm.decisions import reply_tokens, score_options
from moonvit3d.vlm.media_encoding import MediaEncoder
from moonvit3d.vlm.prompt_formats import MediaPlaceholder
from moonvit3d.vlm.prompts import Message, PromptTokenizer
from moonvit3d.vlm.questions import Decision, Question

_PREPARE_ANSWER_TOKENS = 256  # tokens left for an answer whose length `prepare` cannot know


class VideoLM:
    """A vision-language model, made by `from_pretrained` or `attach`.

    Attributes:
        encoder: The `Encoder`, whose embeddings are accepted wherever media is.
        language_model: The transformers causal language model.
        tokenizer: Its tokenizer.
    """

    def __init__(self, encoder: Encoder, parts: language_files.LanguageParts) -> None:
        self.encoder, self.language_model, self.tokenizer = encoder, parts.model, parts.tokenizer
        self._causal_lm = CausalLM(parts.model, parts.tokenizer)
        self._prompt_tokenizer = PromptTokenizer(parts.tokenizer, parts.prompt_format)
        self._untrained_projector = parts.untrained_projector
        self._single_frame_projector = _projector_fingerprint(encoder.model) if parts.knows_only_frames else None
        self._chat_cache = EmbeddingCache()

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        quantize: str | None = None,
        decoder: str = "pyav",
        workers: int | None = None,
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
            quantize: "int8" quantizes the tower.
            decoder: "pyav" or "decord".
            workers: Threads that open, decode and resize.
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
        hub: dict[str, Any] = {"cache_dir": cache_dir, "token": token, "local_files_only": local_files_only}
        checkpoint = open_checkpoint(source, revision=revision, **hub)
        language_files.check_is_vlm(checkpoint)

        running: dict[str, Any] = {"device": device, "dtype": dtype, "backend": backend, "quantize": quantize}
        encoder = Encoder.from_pretrained(
            source, decoder=decoder, workers=workers, revision=checkpoint.files.revision, **running, **hub
        )
        return cls(encoder, language_files.load_language_parts(checkpoint, encoder.model.device, encoder.model.dtype))

    @classmethod
    def attach(cls, encoder: Encoder, language_model: Any, tokenizer: Any, *, merge: int = 2) -> Self:
        """Join a copy of the encoder's tower to a language model, through a new MLP projector.

        Args:
            encoder: Gives the tower. It is not changed.
            language_model: A transformers causal language model.
            tokenizer: Its tokenizer.
            merge: A token is `merge` x `merge` patches.

        Returns:
            A VLM whose projector is random. Using it warns until it has been trained.

        Raises:
            ValueError: An argument is of the wrong kind, or the encoder is quantized.
        """
        if not isinstance(encoder, Encoder) or not hasattr(language_model, "generate"):
            raise ValueError("attach takes an Encoder, a transformers causal language model, and its tokenizer.")
        if encoder.model.identity.quantize:
            raise ValueError(
                "A quantized tower cannot be trained or saved. Load the encoder without quantize= before attaching."
            )

        table = language_model.get_input_embeddings().weight
        config = replace(encoder.config, merge_size=merge, projector="prenorm_mlp", text_hidden_size=table.shape[1])
        config = replace(config, trained_on_groups=None, trained_with_reuse=None)  # that is no record of these tokens
        source = encoder.model
        with torch.device("meta"):
            model = MoonViT3D(config, backend=source.tower.backend)
        model.tower.load_state_dict(copy.deepcopy(source.tower.state_dict()), assign=True)
        model.vector_head = copy.deepcopy(source.vector_head)
        model.projector = Projector(config).to(source.device, source.dtype)

        prompt_format = "kimi" if "<|media_begin|>" in tokenizer.get_vocab() else "plain"
        parts = language_files.LanguageParts(
            language_model.eval(), tokenizer, prompt_format, _projector_fingerprint(model)
        )
        return cls(Encoder(model.eval(), decoder=encoder.decoder, workers=encoder.workers), parts)

    @property
    def context_length(self) -> int | None:
        """The most tokens of prompt and answer together, or None if the language model states no limit."""
        return self._causal_lm.context_length

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a standalone folder, which `Encoder.from_pretrained` can load too.

        Args:
            folder: A new folder, or one with an earlier save.

        Raises:
            ValueError: The tower or the language model has unmerged adapters.
            CheckpointError: The folder holds another model.
            OSError: The folder cannot be written.
        """
        require_merged(self.language_model, "The language model")
        check_save_folder(folder, for_vlm=True)
        self._note_training()
        untrained = self._untrained_projector if self._is_untrained() else None
        folder = expand_home(folder).absolute()
        earlier_files = language_files.saved_language_files(folder)
        with atomic_folder(folder) as staged:
            self.encoder.save_pretrained(staged)
            parts = language_files.LanguageParts(
                self.language_model,
                self.tokenizer,
                self._prompt_tokenizer.format_name,
                untrained,
                self._knows_only_frames(),
            )
            language_files.save_language_parts(staged, parts)

        for stale in earlier_files - language_files.saved_language_files(folder):
            stale.unlink()  # transformers would still read an earlier chat template or weight file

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
        tokenizer.chat_template = self._prompt_tokenizer.engine_template()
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
            answer_tokens = min(_PREPARE_ANSWER_TOKENS, (self._causal_lm.context_length or 0) // 4)
            if messages[-1].role == "assistant":
                answer_tokens = 0
            placeholders, own_tokens = self._encode_media([messages], sampling, answer_tokens)
            prompts.append(self._prompt_tokenizer.tokenize(substitute(messages, placeholders)))
            tokens += own_tokens
        return self._causal_lm.inputs(prompts, tokens)

    @torch.no_grad()
    def ask(
        self,
        media: Inputs,
        question: str,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int = 128,
        progress: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """Generate the answer to a question, greedily.

        With SmolVLM, only frames that agree are pooled, while the context has room and `frames_per_group` is unset.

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
        max_new_tokens = require_int("max_new_tokens", max_new_tokens)
        messages = [Message("user", [*attach_all(media), Question(question).text])]
        placeholders, tokens = self._encode_media([messages], sampling, max_new_tokens, progress)
        return self._causal_lm.generate(
            self._prompt_tokenizer.tokenize(substitute(messages, placeholders)), tokens, max_new_tokens, on_text
        )

    @torch.no_grad()
    def chat(
        self,
        messages: Sequence[Any],
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int = 128,
        progress: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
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
        max_new_tokens, turns = require_int("max_new_tokens", max_new_tokens), read_conversation(messages)
        placeholders, tokens = self._encode_media([turns], sampling, max_new_tokens, progress, self._chat_cache)
        return self._causal_lm.generate(
            self._prompt_tokenizer.tokenize(substitute(turns, placeholders)), tokens, max_new_tokens, on_text
        )

    @torch.no_grad()
    def decide(
        self, media: Inputs, questions: Sequence[Question], *, sampling: Sampling | None = None, progress: bool = False
    ) -> list[Decision]:
        """Answer closed questions without generating. The media are encoded once.

        Args:
            media: An image, a video or an `Embedding` from `.encoder`; a list of them; or None.
            questions: A list of `YesNo`, `Choice` and `Score`.
            sampling: Which frames are used, and how large. A token budget is added, with a warning, if the prompt needs
                one.
            progress: Whether to print a time estimate and a progress bar on stderr.

        Returns:
            For each question, its `.answer` and `.probabilities`.

        Raises:
            ValueError: As for `ask`, or the tokenizer does not tell the options apart.
            MediaError: An input cannot be read.
        """
        if not isinstance(questions, list | tuple) or not all(isinstance(q, Question) for q in questions):
            raise ValueError("decide takes a list of YesNo, Choice and Score questions.")
        if not questions:
            return []

        inputs, wordings = attach_all(media), [question._wording() for question in questions]
        conversations = [[Message("user", [*inputs, wording.prompt])] for wording in wordings]
        answer_tokens = reply_tokens(self._causal_lm, wordings)
        placeholders, tokens = self._encode_media(conversations, sampling, answer_tokens, progress)
        return score_options(self._causal_lm, self._prompt_tokenizer, wordings, list(placeholders.values()), tokens)

    def __repr__(self) -> str:
        return f"VideoLM({self.encoder!r}, language_model={type(self.language_model).__name__})"

    def _encode_media(
        self,
        conversations: list[list[Message]],
        sampling: Sampling | None,
        answer_tokens: int,
        progress: bool = False,
        cache: EmbeddingCache | None = None,
    ) -> tuple[dict[Attachment, MediaPlaceholder], list[Tensor]]:
        self._note_training()
        if attachments(conversations[0]) and self._is_untrained():
            warnings.warn(
                "The projector is untrained, so the language model cannot read the media. "
                "Train it with `moonvit3d train`.",
                stacklevel=3,
            )
        only_frames = bool(attachments(conversations[0])) and self._knows_only_frames()  # which hashes the projector
        media_encoder = MediaEncoder(
            self.encoder, self.context_length, self._prompt_tokenizer.count, only_frames, self.language_model, cache
        )
        return media_encoder.encode(conversations, sampling_or_default(sampling), answer_tokens, progress)

    def _note_training(self) -> None:
        """A projector that changed with no record was trained through `MoonViT3D.forward`, and so on joint groups."""
        model, initial = self.encoder.model, self._untrained_projector or self._single_frame_projector
        if model.attends_jointly or model.config.trained_apart or initial is None:
            return
        if initial != _projector_fingerprint(model):
            model.config = replace(model.config, learned_groups=True)

    def _is_untrained(self) -> bool:
        initial = self._untrained_projector
        return initial is not None and initial == _projector_fingerprint(self.encoder.model)

    def _knows_only_frames(self) -> bool:
        """True of SmolVLM until its tower or its projector is trained."""
        model, initial = self.encoder.model, self._single_frame_projector
        return initial is not None and not model.attends_jointly and initial == _projector_fingerprint(model)


def _projector_fingerprint(model: MoonViT3D) -> str:
    """Of one matrix in bfloat16, so that changing the dtype does not pass for training."""
    last = [weight for weight in model.projector.parameters() if weight.dim() == 2][-1]
    return fingerprint(model.config, {"weight": last.to(torch.bfloat16)})
