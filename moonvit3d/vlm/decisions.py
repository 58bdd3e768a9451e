"""Answers closed questions from the likelihood of their options."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moonvit3d._utils.text import require_unicode
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.vlm.modeling import MoonViT3DForConditionalGeneration
from moonvit3d.vlm.prompts import Message, PromptTokenizer, common_prefix
from moonvit3d.vlm.questions import Decision, Wording

_SPARE_TOKENS = 3  # a reply may be tokenized differently after the prompt, and with a space before it


class Continuation(NamedTuple):
    """The token ids of a prompt, and of a reply that may follow it."""

    prompt: list[int]
    reply: list[int]


OptionReplies = dict[Any, list[Continuation]]  # for each option, the continuations that mean it


class Scorer:
    """Finds the likelihood of replies."""

    def __init__(self, model: MoonViT3DForConditionalGeneration, prompts: PromptTokenizer) -> None:
        self.model, self.prompts, self._config = model, prompts, model.language_model.config.get_text_config()

    def log_likelihoods(self, continuations: Sequence[Continuation], tokens: Sequence[Tensor]) -> Tensor:
        """float64, of each reply after its prompt, in one forward pass if the model takes a block-causal mask.

        The prefix that all the prompts share holds all the placeholders, which `tokens` fill.
        """
        sequences = [(*prompt, *reply[:-1]) for prompt, reply in continuations]
        counts = [len(reply) for _, reply in continuations]
        window = getattr(self._config, "sliding_window", None) or getattr(self._config, "attention_chunk_size", None)
        within_window = window is None or max(map(len, sequences)) <= window  # our mask would replace the model's own
        together = len(set(sequences)) > 1 and within_window and self.takes_block_mask
        all_logits = (self._shared_prefix_logits if together else self._separate_logits)(sequences, counts, tokens)

        scores = [
            logits.log_softmax(1)[range(len(reply)), reply].sum()
            for logits, (_, reply) in zip(all_logits, continuations, strict=True)
        ]
        return torch.stack(scores).cpu().double()

    @cached_property
    def takes_block_mask(self) -> bool:
        """Tried once on a few tokens: recurrent layers, ALiBi and flash attention refuse the mask, or ignore it."""
        if not self.model.accepts("position_ids") or self._config._attn_implementation not in ("sdpa", "eager"):
            return False
        prompts, counts = [(11, 12, 13, 14, 15, 16), (11, 12, 21, 22), (11, 12, 31)], [1, 1, 1]
        other_suffixes = [(11, 12, 41, 42, 43, 44), (11, 12, 51, 52), (11, 12, 31)]
        try:
            together, again = (
                torch.cat(self._shared_prefix_logits(each, counts, [])) for each in (prompts, other_suffixes)
            )
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False

        alone = torch.cat(self._separate_logits(prompts, counts, []))
        precision = torch.finfo(self.model.language_model.dtype).eps
        no_leak = (together[-1] - again[-1]).norm() <= max(1e-5, precision) * again[-1].norm()
        return bool(no_leak and (together - alone).norm() <= max(1e-4, 8 * precision) * alone.norm())

    def _separate_logits(
        self, sequences: Sequence[tuple[int, ...]], counts: Sequence[int], tokens: Sequence[Tensor]
    ) -> list[Tensor]:
        """For each sequence, the logits of its last `count` positions."""
        runs = list(zip(sequences, counts, strict=True))
        logits = {
            (ids, count): self.model.logits_at(self.prompts.inputs([list(ids)], tokens), torch.arange(-count, 0))[0]
            for ids, count in dict.fromkeys(runs)
        }
        return [logits[run] for run in runs]

    def _shared_prefix_logits(
        self, sequences: Sequence[tuple[int, ...]], counts: Sequence[int], tokens: Sequence[Tensor]
    ) -> list[Tensor]:
        """The same from one run on the sequences' prefix tree, in which a token attends only to its ancestors."""
        nodes: dict[tuple[int, int], int] = {}  # (parent, token id) -> index; a parent comes before its children

        def child(parent: int, token: int) -> int:
            return nodes.setdefault((parent, token), len(nodes))

        paths = [torch.tensor(list(accumulate(ids, child, initial=-1))[1:]) for ids in sequences]
        inputs = self.model.language_inputs(**self.prompts.inputs([[token for _, token in nodes]], tokens))
        embeddings, shared = inputs["inputs_embeds"], common_prefix(sequences)

        positions = torch.arange(len(nodes))
        visible = (positions < shared).repeat(len(nodes), 1)  # (queries, keys)
        for path in paths:
            positions[path] = torch.arange(len(path))
            visible[path[shared:, None], path[shared:]] = True
        mask = embeddings.new_zeros(visible.shape)
        mask.masked_fill_(~visible.tril().to(mask.device), torch.finfo(mask.dtype).min)

        inputs |= {"attention_mask": mask[None, None], "position_ids": positions[None].to(mask.device)}
        ends = torch.cat([path[-count:] for path, count in zip(paths, counts, strict=True)])
        return list(self.model.logits_at(inputs, ends)[0].split(list(counts)))


def reply_tokens(tokenizer: Any, wordings: Sequence[Wording]) -> int:
    """An upper bound on the tokens of any reply."""
    texts = [text for wording in wordings for replies in wording.replies.values() for text in replies]
    for text in texts:
        require_unicode(text)
    encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return max(map(len, encoded["input_ids"])) + _SPARE_TOKENS


def score_options(
    scorer: Scorer, wordings: Sequence[Wording], media: Sequence[MediaPlaceholder], tokens: Sequence[Tensor]
) -> list[Decision]:
    """The probability of each option of each question, all about the same media.

    An option in words is scored by log p(reply | media, question) - log p(reply | question), so that neither its length
    nor how common it is counts. With no media, that would be zero, and the first term stands alone.
    """
    scores = _log_likelihoods(scorer, wordings, media, tokens)
    in_words = [index for index, wording in enumerate(wordings) if wording.in_words]
    if media and in_words:
        priors = _log_likelihoods(scorer, [wordings[index] for index in in_words], [], [])
        for index, prior in zip(in_words, priors, strict=True):
            scores[index] = {option: score - prior[option] for option, score in scores[index].items()}

    decisions = []
    for wording, own in zip(wordings, scores, strict=True):
        probabilities = dict(zip(own, torch.stack(list(own.values())).softmax(0).tolist(), strict=True))
        decisions.append(Decision({option: probabilities[option] for option in wording.replies}))
    return decisions


def _log_likelihoods(
    scorer: Scorer, wordings: Sequence[Wording], media: Sequence[MediaPlaceholder], tokens: Sequence[Tensor]
) -> list[dict[Any, Tensor]]:
    """One score for each question and option."""
    questions = [_tokenize(scorer.prompts, media, wording) for wording in wordings]
    continuations = [each for options in questions for variants in options.values() for each in variants]
    scores = iter(scorer.log_likelihoods(continuations, tokens))

    def combine(count: int, in_words: bool) -> Tensor:
        """Spellings of one token share its probability. Phrasings count equally, however likely each is."""
        own = torch.stack(list(islice(scores, count)))
        return own.mean() if in_words else own.logsumexp(0)

    return [
        {option: combine(len(variants), wording.in_words) for option, variants in options.items()}
        for wording, options in zip(wordings, questions, strict=True)
    ]


def _tokenize(tokenizer: PromptTokenizer, media: Sequence[MediaPlaceholder], wording: Wording) -> OptionReplies:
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
