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
_LOCK, _NO_PAST = threading.Lock(), (None, None, None)
# These overrule a model's own `generation_config`, so that the likeliest token wins unless `_sampler` adds noise.
_GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_GREEDY |= {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "return_dict_in_generate": False}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    max_new_tokens: int  # unless the context ends first
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()  # the answer ends before the first of these texts


class Completion(NamedTuple):
    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int


class Answerer:
    """Keeps the last prompt's key-value cache, so that a follow-up computes only what is new. It is thread-safe."""

    def __init__(self, model: MoonViT3DForConditionalGeneration) -> None:
        self._model = model
        self._past: Any = _NO_PAST  # the weights' stamp, the prompt's embeddings, and the cache that they gave

    @torch.no_grad()
    def complete(self, inputs: dict[str, Any], decoding: Decoding, on_text: Callable[[str], None]) -> Completion:
        """Answers one prompt. `on_text` often gets the text that has become certain, if any, and may raise to stop."""
        model, ids = self._model, inputs["input_ids"]
        embeddings, length = model.language_inputs(**inputs)["inputs_embeds"], ids.shape[1]
        stamp = change_stamp(model.language_model)
        cache = self._prefill(embeddings[0], stamp, lambda: on_text(""))
        answer = _AnswerSoFar(model.processor.tokenizer, length, decoding.stop, on_text)
        context_length, stop_ids = model.config.context_length, model.config.end_of_turn_ids or []
        room = decoding.max_new_tokens if context_length is None else context_length - length
        (output,) = model.generate(
            ids,
            inputs["attention_mask"],
            inputs_embeds=embeddings,
            max_new_tokens=min(decoding.max_new_tokens, room),
            logits_processor=LogitsProcessorList([_sampler(decoding)] if decoding.temperature else []),
            stopping_criteria=StoppingCriteriaList([answer]),
            eos_token_id=stop_ids or None,
            pad_token_id=next(iter(stop_ids), 0),
            **_GREEDY,
            **{} if cache is None else {"cache": cache},
        )
        self._past = stamp, embeddings[0], cache
        is_stopped = answer.update(output, is_last=True) or int(output[-1]) in stop_ids
        return Completion(answer.text, "stop" if is_stopped else "length", length, len(output) - length)

    def _prefill(self, prompt: Tensor, stamp: object, check: Callable[[], None]) -> Any:
        """A cache of all but the last token of a (length, width) prompt. None if the model's cannot be cut back."""
        model, language_model = self._model, self._model.language_model
        cache, done = DynamicCache(config=language_model.config), 0
        if not model.accepts("cache") or any(type(layer) is not DynamicLayer for layer in cache.layers):
            return None
        with _LOCK:
            (past_stamp, past_prompt, past_cache), self._past = self._past, _NO_PAST

        if past_stamp == stamp and not language_model.training:
            shared = min(len(past_prompt), len(prompt) - 1)
            if done := int((past_prompt[:shared] == prompt[:shared]).all(1).cumprod(0).sum()):
                cache = past_cache
                if surplus := cache.get_seq_length() - done:
                    cache.crop(-surplus)
        keeps = {"logits_to_keep": 1} if model.accepts("logits_to_keep") else {}
        with model.vision.tower.resolve_backend().linear_layers():
            for chunk in prompt[None, done:-1].split(_PREFILL_TOKENS, 1) if done < len(prompt) - 1 else ():
                check()
                language_model(inputs_embeds=chunk, cache=cache, use_cache=True, **keeps)
        return cache


def _sampler(decoding: Decoding) -> Callable[[Any, Any], Any]:
    """Adds Gumbel noise, so that the greedy choice is a sample. transformers' own would share torch's global seed."""
    generator, top_p = torch.Generator(), TopPLogitsWarper(decoding.top_p)
    generator.manual_seed(generator.seed() if decoding.seed is None else decoding.seed)

    def add_noise(ids: Any, scores: Any) -> Any:
        noise = -torch.empty(scores.shape).exponential_(generator=generator).log()
        return top_p(ids, (scores - scores.max()) / max(decoding.temperature, 1e-6)) + noise.to(scores)

    return add_noise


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
