"""The one way in which an answer is generated, for `ask`, `chat` and the server."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList, TopPLogitsWarper
from transformers.cache_utils import DynamicLayer

from moonvit3d.checkpoints.identity import change_stamp
from moonvit3d.vlm.modeling import MoonViT3DForConditionalGeneration

_PREFILL_TOKENS = 512  # between chunks of the prompt, the caller can give up
_LOCK = threading.Lock()
# These overrule a model's own `generation_config`, so that the likeliest token wins unless `_Sampler` adds noise.
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_GREEDY |= {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "return_dict_in_generate": False}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How an answer is generated."""

    max_new_tokens: int  # unless the context ends first
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()  # the answer ends before the first of these texts


@dataclass(frozen=True)
class Completion:
    """An answer, why it ended, and the tokens that it took."""

    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


class _Past(NamedTuple):
    weights: object  # tells whether the language model is still the one that made it
    prompt: Tensor  # (length, width)
    cache: Any


class Answerer:
    """Keeps the last prompt's key-value cache, so that a follow-up computes only what is new. It is thread-safe."""

    def __init__(self, model: MoonViT3DForConditionalGeneration) -> None:
        self._model = model
        self._past: _Past | None = None

    @torch.no_grad()
    def complete(self, inputs: dict[str, Any], decoding: Decoding, on_text: Callable[[str], None]) -> Completion:
        """Answers one prompt. `on_text` often gets the text that has become certain, if any, and may raise to stop."""
        model, ids = self._model, inputs["input_ids"]
        embeddings, length = model.language_inputs(**inputs)["inputs_embeds"], ids.shape[1]
        past = self._prefill(embeddings, lambda: on_text(""))
        answer = _AnswerSoFar(model.processor.tokenizer, length, decoding.stop, on_text)
        context_length, stop_ids = model.config.context_length, model.config.end_of_turn_ids or []
        room = decoding.max_new_tokens if context_length is None else context_length - length
        (output,) = model.generate(
            ids,
            inputs["attention_mask"],
            inputs_embeds=embeddings,
            max_new_tokens=min(decoding.max_new_tokens, room),
            logits_processor=LogitsProcessorList([_Sampler(decoding)] if decoding.temperature else []),
            stopping_criteria=StoppingCriteriaList([answer]),
            eos_token_id=stop_ids or None,
            pad_token_id=next(iter(stop_ids), 0),
            **_GREEDY,
            **{"cache": past.cache} if past else {},
        )
        self._past = past
        is_stopped = answer.update(output, is_last=True) or int(output[-1]) in stop_ids
        return Completion(answer.text, "stop" if is_stopped else "length", length, len(output) - length)

    def _prefill(self, embeddings: Tensor, check: Callable[[], None]) -> _Past | None:
        """A cache of all but the prompt's last chunk. None for a model whose cache cannot be cut back."""
        model, prompt = self._model, embeddings[0]
        language_model = model.language_model
        fresh = DynamicCache(config=language_model.config)
        if not model.accepts("cache") or any(type(layer) is not DynamicLayer for layer in fresh.layers):
            return None
        with _LOCK:
            past, self._past = self._past, None

        weights, cache, done = change_stamp(language_model), fresh, 0
        if past and past.weights == weights and not language_model.training:
            shared = min(len(past.prompt), len(prompt) - 1)
            if done := int((past.prompt[:shared] == prompt[:shared]).all(1).cumprod(0).sum()):
                cache = past.cache
                if surplus := cache.get_seq_length() - done:
                    cache.crop(-surplus)
        keeps = {"logits_to_keep": 1} if model.accepts("logits_to_keep") else {}
        for first in range(done, len(prompt) - _PREFILL_TOKENS, _PREFILL_TOKENS):
            check()
            chunk = embeddings[:, first : first + _PREFILL_TOKENS]
            language_model(inputs_embeds=chunk, cache=cache, use_cache=True, **keeps)
        return _Past(weights, prompt, cache)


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


class _AnswerSoFar:
    """A stopping criterion that passes on the text so far, less what a later token could still change."""

    def __init__(self, tokenizer: Any, prompt_length: int, stop: Sequence[str], on_text: Callable[[str], None]) -> None:
        self._tokenizer, self._start, self._stop, self._on_text = tokenizer, prompt_length, stop, on_text
        self.text = ""

    def __call__(self, ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([self.update(ids[0], is_last=False)], device=ids.device)

    def update(self, ids: Tensor, *, is_last: bool) -> bool:
        """True once a stop string has come."""
        text = self._tokenizer.decode(ids[self._start :], skip_special_tokens=True).lstrip()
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
