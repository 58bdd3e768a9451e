"""Answers closed questions from the likelihood of their options."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from moonvit3d._utils.text import require_unicode
from moonvit3d.vlm.causal_lm import CausalLM, Continuation
from moonvit3d.vlm.prompt_formats import MediaPlaceholder
from moonvit3d.vlm.prompts import Message, PromptTokenizer, common_prefix
from moonvit3d.vlm.questions import Decision, Wording

_SPARE_TOKENS = 3  # a reply may be tokenized differently after the prompt, and with a space before it

Options = dict[Any, list[Continuation]]  # for each option, the continuations that mean it


def reply_tokens(causal_lm: CausalLM, wordings: Sequence[Wording]) -> int:
    """Measure how much context the replies need.

    Args:
        causal_lm: The language model.
        wordings: The questions.

    Returns:
        An upper bound on the tokens of any reply.
    """
    texts = [text for wording in wordings for replies in wording.replies.values() for text in replies]
    for text in texts:
        require_unicode(text)
    encoded = causal_lm.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return max(map(len, encoded["input_ids"])) + _SPARE_TOKENS


def score_options(
    causal_lm: CausalLM,
    tokenizer: PromptTokenizer,
    wordings: Sequence[Wording],
    media: Sequence[MediaPlaceholder],
    tokens: Sequence[Tensor],
) -> list[Decision]:
    """Find the probability of each option of each question.

    An option in words is scored by log p(reply | media, question) - log p(reply | question), so that neither its
    length nor how common it is counts. With no media, that would be zero, and the first term stands alone.

    Args:
        causal_lm: The language model.
        tokenizer: Its prompt tokenizer.
        wordings: The questions.
        media: The placeholders of the media, which all questions share.
        tokens: Their visual tokens.

    Returns:
        One decision for each question.

    Raises:
        ValueError: The tokenizer does not tell two options apart.
    """
    scores = _log_likelihoods(causal_lm, tokenizer, wordings, media, tokens)
    in_words = [index for index, wording in enumerate(wordings) if wording.in_words]
    if media and in_words:
        priors = _log_likelihoods(causal_lm, tokenizer, [wordings[index] for index in in_words], [], [])
        for index, prior in zip(in_words, priors, strict=True):
            scores[index] = {option: score - prior[option] for option, score in scores[index].items()}

    decisions = []
    for wording, own in zip(wordings, scores, strict=True):
        probabilities = dict(zip(own, torch.stack(list(own.values())).softmax(0).tolist(), strict=True))
        decisions.append(Decision({option: probabilities[option] for option in wording.replies}))
    return decisions


def _log_likelihoods(
    causal_lm: CausalLM,
    tokenizer: PromptTokenizer,
    wordings: Sequence[Wording],
    media: Sequence[MediaPlaceholder],
    tokens: Sequence[Tensor],
) -> list[dict[Any, Tensor]]:
    """One score for each question and option."""
    questions = [_tokenize(tokenizer, media, wording) for wording in wordings]
    continuations = [each for options in questions for variants in options.values() for each in variants]
    scores = iter(causal_lm.log_likelihoods(continuations, tokens))

    def combine(count: int, in_words: bool) -> Tensor:
        """Spellings of one token share its probability. Phrasings count equally, however likely each is."""
        own = torch.stack(list(islice(scores, count)))
        return own.mean() if in_words else own.logsumexp(0)

    return [
        {option: combine(len(variants), wording.in_words) for option, variants in options.items()}
        for wording, options in zip(wordings, questions, strict=True)
    ]


def _tokenize(tokenizer: PromptTokenizer, media: Sequence[MediaPlaceholder], wording: Wording) -> Options:
    """The options come back sorted by their text, so that not even rounding depends on the order they were given in."""
    messages = [Message("user", [*media, wording.prompt])]
    by_text = sorted(wording.replies.items(), key=lambda item: item[1])
    sequences = {option: [tokenizer.tokenize(messages, reply=text) for text in texts] for option, texts in by_text}

    all_sequences = [ids for variants in sequences.values() for ids in variants]
    start = min(common_prefix(all_sequences), min(map(len, all_sequences)) - 1)
    end = None if wording.in_words else start + 1
    replies = {option: sorted({tuple(ids[start:end]) for ids in variants}) for option, variants in sequences.items()}
    if len(set(map(tuple, replies.values()))) < len(replies):
        raise ValueError(f"This tokenizer does not tell the options {list(wording.replies)} apart. Use ask.")

    prompt = all_sequences[0][:start]
    return {option: [Continuation(prompt, list(reply)) for reply in variants] for option, variants in replies.items()}
