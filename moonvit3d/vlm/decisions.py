"""Answers closed questions from the next-token probabilities of their options."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moonvit3d.vlm.causal_lm import CausalLM
from moonvit3d.vlm.prompts import Message, PromptTokenizer, common_prefix
from moonvit3d.vlm.questions import Decision

REPLY_TOKENS = 4  # context left for a reply, which is one token, or two with the space before it

Replies = Mapping[Any, list[str]]  # for each option, the replies that mean it


def score_options(
    causal_lm: CausalLM,
    tokenizer: PromptTokenizer,
    conversations: Sequence[list[Message]],
    replies: Sequence[Replies],
    tokens: Sequence[Tensor],
) -> list[Decision]:
    """Find the probability of each option of each question.

    Args:
        causal_lm: The language model.
        tokenizer: Its prompt tokenizer.
        conversations: One for each question, all with the same media.
        replies: For each question, its options and their replies.
        tokens: The visual tokens of the media.

    Returns:
        One decision for each question.

    Raises:
        ValueError: Two options begin with the same token.
    """
    tokenized = [_answer_token_ids(tokenizer, *question) for question in zip(conversations, replies, strict=True)]
    all_logits = causal_lm.next_token_logits([prompt for prompt, _ in tokenized], tokens).double()

    decisions = []
    for logits, (_, option_ids) in zip(all_logits, tokenized, strict=True):
        probabilities = torch.stack([logits[ids].logsumexp(0) for ids in option_ids.values()]).softmax(0)
        decisions.append(Decision(dict(zip(option_ids, probabilities.tolist(), strict=True))))
    return decisions


def _answer_token_ids(
    tokenizer: PromptTokenizer, messages: list[Message], replies: Replies
) -> tuple[list[int], dict[Any, list[int]]]:
    """The common prefix of all replies, and for each option the tokens that could come next."""
    tokenized = {
        option: [tokenizer.tokenize(messages, reply=text) for text in texts] for option, texts in replies.items()
    }
    sequences = [ids for variants in tokenized.values() for ids in variants]
    prefix = common_prefix(sequences)

    next_ids = {
        option: sorted({ids[prefix] for ids in variants if len(ids) > prefix}) for option, variants in tokenized.items()
    }
    all_ids = [token for ids in next_ids.values() for token in ids]
    if not all(next_ids.values()) or len(set(all_ids)) < len(all_ids):
        raise ValueError("This tokenizer does not tell the question's options apart in one token. Use ask.")
    return sequences[0][:prefix], next_ids
