"""Generates an answer as a chat server must: with sampling, stop strings, token counts, and a way to give up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList, TopPLogitsWarper

from moonvit3d.vlm.conversations import read_conversation, substitute
from moonvit3d.vlm.video_lm import VideoLM


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How an answer is generated.

    Attributes:
        max_new_tokens: Where the answer is cut off, unless the context ends first.
        temperature: 0 is greedy.
        top_p: Sample among the likeliest tokens that make up this much probability.
        seed: Makes sampling repeatable.
        stop: The answer ends before the first of these texts.
    """

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Completion:
    """An answer, why it ended, and the tokens that it took."""

    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


class Completer:
    """Holds one tokenized conversation, so that a bad one is refused before an answer begins to stream.

    Args:
        vlm: The model.
        messages: As for `VideoLM.chat`. Media should be `Embedding`s.

    Raises:
        ValueError: A message is malformed, or the prompt leaves no room for an answer.
    """

    def __init__(self, vlm: VideoLM, messages: Sequence[Mapping[str, Any]]) -> None:
        self._causal_lm, turns = vlm._causal_lm, read_conversation(messages)
        placeholders, self._tokens = vlm._encode_media([turns], None, 1)
        self._prompt = vlm._prompt_tokenizer.tokenize(substitute(turns, placeholders))

    @torch.no_grad()
    def complete(self, decoding: Decoding, on_text: Callable[[str], None]) -> Completion:
        """Generate the answer.

        Args:
            decoding: How.
            on_text: Called after every token with the text that has become certain, which may be none. It may raise
                to stop the work.

        Returns:
            The answer, which is those texts joined.
        """
        lm, context = self._causal_lm, self._causal_lm.context_length
        room = decoding.max_new_tokens if context is None else context - len(self._prompt)
        answer = _Answer(lm.tokenizer, decoding.stop, on_text)
        (ids,) = lm.model.generate(
            **lm.inputs([self._prompt], self._tokens),
            max_new_tokens=min(decoding.max_new_tokens, room),
            do_sample=False,
            use_cache=True,
            eos_token_id=lm.stop_ids or None,
            pad_token_id=next(iter(lm.stop_ids), 0),
            logits_processor=LogitsProcessorList([_Sampler(decoding)] if decoding.temperature else []),
            stopping_criteria=StoppingCriteriaList([answer]),
        )
        is_stopped = answer.update(ids, is_last=True) or int(ids[-1]) in lm.stop_ids
        return Completion(answer.text, "stop" if is_stopped else "length", len(self._prompt), len(ids))


class _Sampler:
    """Adds Gumbel noise, so that the greedy choice is a sample. transformers' own would share torch's global seed."""

    def __init__(self, decoding: Decoding) -> None:
        self._temperature, self._top_p = decoding.temperature, TopPLogitsWarper(decoding.top_p)
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if decoding.seed is None else decoding.seed)

    def __call__(self, ids: Any, scores: Any) -> Tensor:
        noise = -torch.empty(scores.shape).exponential_(generator=self._generator).log()
        kept: Tensor = self._top_p(ids, (scores - scores.max()) / max(self._temperature, 1e-6))
        return kept + noise.to(kept)


class _Answer:
    """A stopping criterion that passes on the text so far, less what a later token could still change."""

    def __init__(self, tokenizer: Any, stop: Sequence[str], on_text: Callable[[str], None]) -> None:
        self._tokenizer, self._stop, self._on_text = tokenizer, stop, on_text
        self.text = ""

    def __call__(self, ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([self.update(ids[0], is_last=False)], device=ids.device)

    def update(self, ids: Tensor, *, is_last: bool) -> bool:
        """True once a stop string has come."""
        text = self._tokenizer.decode(ids, skip_special_tokens=True).lstrip()
        stops = [text.index(each) for each in self._stop if each in text]
        if stops:
            text = text[: min(stops)]
        elif not is_last:  # part of a character, or of a stop string, may be at the end
            text = text.rstrip("\ufffd")
            text = text[: max(0, len(text) + 1 - max(map(len, self._stop), default=1))]

        fresh = text.rstrip()[len(self.text) :]
        self.text += fresh
        self._on_text(fresh)
        return bool(stops)
