"""An encoder joined to a language model."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.paths import StrPath
from moonvit3d._utils.validation import require_int
from moonvit3d.checkpoints import check_save_folder, open_checkpoint
from moonvit3d.checkpoints.identity import fingerprint
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.speed import TYPICAL_EFFICIENCY, matmul_rate
from moonvit3d.media import Media
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.sampling import Sampling, sampling_or_default
from moonvit3d.vlm import language_files
from moonvit3d.vlm.conversations import Attachment, attach_all, attachments, read_conversations, substitute
from moonvit3d.vlm.fitting import Fit, fit_to_context, with_defaults
from moonvit3d.vlm.formats import Visual
from moonvit3d.vlm.language import Language
from moonvit3d.vlm.prompts import Message, Prompter, common_prefix
from moonvit3d.vlm.questions import Decision, Question

_PREPARE_RESERVE = 256  # tokens left for an answer whose length `prepare` cannot know
_REPLY_RESERVE = 4  # a reply is one token, or two with the space before it


def _was_sampled_otherwise(media: Media, sampling: Sampling) -> bool:
    return isinstance(media, Embedding) and media.sampling != sampling


class VideoLM:
    """Made by `from_pretrained` or `attach`. Wherever it takes media, it also takes an `Embedding` from `.encoder`."""

    def __init__(self, encoder: Encoder, parts: language_files.LanguageParts) -> None:
        self.encoder, self.language_model, self.tokenizer = encoder, parts.model, parts.tokenizer
        self._language = Language(parts.model, parts.tokenizer)
        self._prompter = Prompter(parts.tokenizer, parts.prompt_format)
        self._untrained_projector = parts.untrained_projector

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
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a VLM that was trained together: SmolVLM, SmolVLM2, or a folder from `save_pretrained`."""
        hub: dict[str, Any] = {"cache_dir": cache_dir, "token": token, "local_files_only": local_files_only}
        checkpoint = open_checkpoint(source, revision=revision, **hub)
        language_files.check_is_vlm(checkpoint)
        running: dict[str, Any] = {"device": device, "dtype": dtype, "backend": backend, "quantize": quantize}
        encoder = Encoder.from_pretrained(source, decoder=decoder, revision=checkpoint.files.revision, **running, **hub)
        return cls(encoder, language_files.load_language_parts(checkpoint, encoder.model.device, encoder.model.dtype))

    @classmethod
    def attach(cls, encoder: Encoder, language_model: Any, tokenizer: Any, *, merge: int = 2) -> Self:
        """Join a copy of the encoder's tower to a transformers causal language model, through a new MLP projector.

        A token is `merge` x `merge` patches. The projector is random, and using it warns until it has been trained.
        """
        if not isinstance(encoder, Encoder) or not hasattr(language_model, "generate"):
            raise ValueError("attach takes an Encoder, a transformers causal language model, and its tokenizer.")
        if encoder.model.identity.quantize:
            raise ValueError(
                "A quantized tower cannot be trained or saved. Load the encoder without quantize= before attaching."
            )
        table = language_model.get_input_embeddings().weight
        config = replace(encoder.config, merge_size=merge, projector="prenorm_mlp", text_hidden_size=table.shape[1])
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
        return cls(Encoder(model.eval(), decoder=encoder.decoder), parts)

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a standalone folder, which `Encoder.from_pretrained` can load too."""
        check_save_folder(folder, for_vlm=True)
        untrained = self._untrained_projector if self._is_untrained() else None
        with atomic_folder(folder) as staged:
            self.encoder.save_pretrained(staged)
            parts = language_files.LanguageParts(
                self.language_model, self.tokenizer, self._prompter.format_name, untrained
            )
            language_files.save_language_parts(staged, parts)

    def prepare(self, conversations: Sequence[Any], *, sampling: Sampling | None = None) -> dict[str, Tensor]:
        """From transformers' chat format to keyword arguments for `language_model` and its `generate`.

        Takes one conversation or a list of them. Rows are padded on the left, and open the assistant's turn unless
        the assistant speaks last.
        """
        prompts, tokens = [], []
        for messages in read_conversations(conversations):
            reserve = (
                0 if messages[-1].role == "assistant" else min(_PREPARE_RESERVE, (self._language.context or 0) // 4)
            )
            visuals, own_tokens = self._encode_media([messages], sampling, reserve)
            prompts.append(self._prompter.tokenize(substitute(messages, visuals)))
            tokens += own_tokens
        return self._language.inputs(prompts, tokens)

    @torch.no_grad()
    def ask(
        self,
        media: Media,
        question: str,
        *,
        sampling: Sampling | None = None,
        max_new_tokens: int = 128,
        progress: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """The answer to a question about one input, a list of them, or None. `on_text` gets it as it is written."""
        max_new_tokens = require_int("max_new_tokens", max_new_tokens)
        messages = [Message("user", [*attach_all(media), Question(question).text])]
        visuals, tokens = self._encode_media([messages], sampling, max_new_tokens, progress)
        return self._language.generate(
            self._prompter.tokenize(substitute(messages, visuals)), tokens, max_new_tokens, on_text
        )

    @torch.no_grad()
    def decide(
        self, media: Media, questions: Sequence[Question], *, sampling: Sampling | None = None, progress: bool = False
    ) -> list[Decision]:
        """An `.answer` and `.probabilities` for each `YesNo`, `Choice` or `Score`, encoding the media once."""
        if not isinstance(questions, list | tuple) or not all(isinstance(q, Question) for q in questions):
            raise ValueError("decide takes a list of YesNo, Choice and Score questions.")
        if not questions:
            return []
        inputs, wordings = attach_all(media), [question._wording() for question in questions]
        conversations = [[Message("user", [*inputs, text])] for text, _ in wordings]
        visuals, tokens = self._encode_media(conversations, sampling, _REPLY_RESERVE, progress)
        prompts, choices = zip(
            *(
                self._answer_token_ids(substitute(messages, visuals), replies)
                for messages, (_, replies) in zip(conversations, wordings, strict=True)
            ),
            strict=True,
        )
        decisions = []
        for logits, ids_of in zip(self._language.next_token_logits(prompts, tokens).double(), choices, strict=True):
            shares = torch.stack([logits[ids].logsumexp(0) for ids in ids_of.values()]).softmax(0)
            decisions.append(Decision(dict(zip(ids_of, shares.tolist(), strict=True))))
        return decisions

    def __repr__(self) -> str:
        return f"VideoLM({self.encoder!r}, language_model={type(self.language_model).__name__})"

    def _answer_token_ids(
        self, messages: list[Message], replies: Mapping[Any, list[str]]
    ) -> tuple[list[int], dict[Any, list[int]]]:
        """The prompt as far as all replies agree, and for each option the tokens that could come next."""
        spelled = {
            option: [self._prompter.tokenize(messages, reply=r) for r in texts] for option, texts in replies.items()
        }
        sequences = [ids for spellings in spelled.values() for ids in spellings]
        fork = common_prefix(sequences)
        following = {
            option: sorted({i for ids in spellings for i in ids[fork : fork + 1]})
            for option, spellings in spelled.items()
        }
        tokens = [token for ids in following.values() for token in ids]
        if not all(following.values()) or len(set(tokens)) < len(tokens):
            raise ValueError("This tokenizer does not tell the question's options apart in one token. Use ask.")
        return sequences[0][:fork], following

    def _encode_media(
        self, conversations: list[list[Message]], sampling: Sampling | None, reserve: int, progress: bool = False
    ) -> tuple[dict[Attachment, Visual], list[Tensor]]:
        """Encode the media that these conversations share, so that the longest leaves `reserve` tokens of context."""
        sampling, inputs, model = sampling_or_default(sampling), attachments(conversations[0]), self.encoder.model
        room = None if self._language.context is None else self._language.context - reserve
        if inputs and self._is_untrained():
            warnings.warn(
                "The projector is untrained, so the language model cannot read the media. "
                "Train it with `moonvit3d train`.",
                stacklevel=3,
            )
        if sampling.to_dict() and inputs and all(_was_sampled_otherwise(each.media, sampling) for each in inputs):
            warnings.warn(f"{sampling} has no effect on an Embedding. Pass the video or image itself.", stacklevel=3)

        def prompt_length(visuals: Mapping[Attachment, Visual]) -> int:
            return max(len(self._prompter.tokenize(substitute(messages, visuals))) for messages in conversations)

        fit = fit_to_context(model, inputs, sampling, prompt_length, room)
        if progress:
            self._announce(fit)
        unplanned = with_defaults(model, sampling, is_image=False)
        embeddings = {each: self._embed(each.media, fit.samplings.get(each, unplanned), progress) for each in inputs}
        visuals = {each: Visual.of(embedding) for each, embedding in embeddings.items()}
        if room is not None and (length := prompt_length(visuals)) > room:
            raise ValueError(
                f"The prompt is {length:,} tokens, and the language model has room for {room:,} beside its answer. "
                "Shorten the text, or encode the media with Sampling(max_tokens=...)."
            )
        return visuals, [each.tokens for each in embeddings.values() if each.tokens is not None]

    def _embed(self, media: Media, sampling: Sampling, progress: bool) -> Embedding:
        if not isinstance(media, Embedding):
            return self.encoder.encode([media], sampling, progress=progress)[0]
        if media.model.fingerprint != (own := self.encoder.model.identity).fingerprint:
            raise ValueError(
                f"This Embedding comes from another model, {media.model}, not {own}. Use vlm.encoder.encode."
            )
        if media.tokens is None:
            raise ValueError(
                "This Embedding has no tokens. Encode the input again, without tokens=False or --no-tokens."
            )
        return media

    def _announce(self, fit: Fit) -> None:
        flops = fit.encoder_flops + 2 * self.language_model.num_parameters(exclude_embeddings=True) * fit.prompt_tokens
        seconds = flops / (TYPICAL_EFFICIENCY * matmul_rate(self.encoder.model.device, self.encoder.model.dtype))
        wait = timedelta(seconds=max(1, round(seconds)))
        print(
            f"Expect about {wait} before the answer begins ({fit.prompt_tokens:,} tokens of prompt).", file=sys.stderr
        )

    def _is_untrained(self) -> bool:
        initial = self._untrained_projector
        return initial is not None and initial == _projector_fingerprint(self.encoder.model)


def _projector_fingerprint(model: MoonViT3D) -> str:
    """Of one matrix in bfloat16, so that changing the dtype does not pass for training."""
    last = list(model.projector.parameters())[-2]
    return fingerprint(model.config, {"weight": last.to(torch.bfloat16)})
