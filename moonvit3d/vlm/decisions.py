"""Questions with a closed set of answers, which are answered from the likelihood of each option."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, permutations
from typing import Any

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_int
from moonvit3d._utils.text import require_unicode
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.vlm.media_encoding import Shown
from moonvit3d.vlm.modeling import MoonViT3DForConditionalGeneration
from moonvit3d.vlm.prompts import Message, PromptTokenizer, common_prefix

MAX_OPTIONS = 26
_SPARE_TOKENS = 3  # a reply may be tokenized differently after the prompt, and with a space before it
Run = tuple[tuple[int, ...], int]  # token ids, and how many of the last ones are the reply


@dataclass(frozen=True)
class Decision:
    """The result of one closed question."""

    probabilities: dict[Any, float]  # over exactly the question's options; they sum to 1 and are not calibrated
    looked_at: dict[int, list[float]] = field(default_factory=dict)  # as `Answer.looked_at`

    @property
    def answer(self) -> Any:
        """The most probable option."""
        return max(self.probabilities, key=self.probabilities.__getitem__)

    def __repr__(self) -> str:
        listed = ", ".join(f"{option!r}: {probability:.3f}" for option, probability in self.probabilities.items())
        return f"Decision(answer={self.answer!r}, probabilities={{{listed}}})"


class Question:
    """The base of the closed questions. An empty text is a ValueError, and so are empty or repeated options."""

    replies: dict[Any, list[str]]  # for each option, the replies that mean it
    in_words = False  # whether whole replies are scored, instead of the first token in which they differ

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"A question needs a text, not {text!r}.")
        self.text = self.prompt = text

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text!r})"


class YesNo(Question):
    """A `Question` whose options are "yes" and "no"."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.prompt, self.replies = f"{text}\nAnswer yes or no.", {"yes": ["Yes", "yes"], "no": ["No", "no"]}


class Choice(Question):
    """A `Question` with 2 to 26 `options`, each a whole answer. Their order changes nothing."""

    def __init__(self, text: str, options: Sequence[Hashable]) -> None:
        super().__init__(text)
        self.options = _distinct("options", options)
        self.replies, self.in_words = _phrasings(self.options), True


class Score(Question):
    """A `Question` with 2 to 26 `levels` in order. A number n stands for 1 to n. Words are scored like a `Choice`."""

    def __init__(self, text: str, levels: Sequence[Hashable] | int) -> None:
        super().__init__(text)
        if isinstance(levels, int):
            levels = range(1, require_int("levels", levels, 2, MAX_OPTIONS) + 1)
        self.levels = _distinct("levels", levels)
        texts = {level: str(level).strip() for level in self.levels}
        if all(re.fullmatch(r"-?\d+(\.\d+)?", each) for each in texts.values()):
            self.prompt += f"\nAnswer with one of the numbers {', '.join(sorted(texts.values(), key=float))}."
        # Only single digits are told apart by one token: 1 and 10 may begin with the same.
        self.in_words = not all(re.fullmatch(r"\d", each) for each in texts.values())
        self.replies = _phrasings(self.levels) if self.in_words else {level: [each] for level, each in texts.items()}


def _distinct(name: str, options: Any) -> tuple[Hashable, ...]:
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise ValueError(f"{name} must be a list, not {options!r}.")
    if not 2 <= len(given := tuple(options)) <= MAX_OPTIONS:
        raise ValueError(f"There must be 2 to {MAX_OPTIONS} {name}, not {len(given)}.")
    texts = {str(option).strip() for option in given}
    if min(len(set(given)), len(texts)) < len(given) or "" in texts:
        raise ValueError(f"The {name} must all differ, and none may be empty: {given!r}.")
    return given


def _phrasings(options: Sequence[Hashable]) -> dict[Any, list[str]]:
    """Each option is scored as the whole reply, both alone and in a sentence."""
    texts = {option: str(option).strip() for option in options}
    # A full stop adds noise, but nothing else tells "cat" from the beginning of "cat food".
    stop = "." if any(b.lower().startswith(a.lower()) for a, b in permutations(texts.values(), 2)) else ""
    return {option: [f"{t[0].upper()}{t[1:]}{stop}", f"The answer is {t}{stop}"] for option, t in texts.items()}


class Scorer:
    """Finds the likelihood of replies, in one forward pass if the language model takes a block-causal mask."""

    def __init__(self, model: MoonViT3DForConditionalGeneration, prompts: PromptTokenizer) -> None:
        self.model, self.prompts, self._config = model, prompts, model.language_model.config.get_text_config()

    def reply_tokens(self, questions: Sequence[Question]) -> int:
        """An upper bound on the tokens of any reply."""
        texts = [text for question in questions for replies in question.replies.values() for text in replies]
        require_unicode(" ".join(texts))
        encoded = self.prompts.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return max(map(len, encoded["input_ids"])) + _SPARE_TOKENS

    def decide(self, questions: Sequence[Question], shown: Shown) -> list[Decision]:
        """An option in words scores log p(reply | media, question) - log p(reply | question).

        That way, neither its length nor how common it is counts. With no media, the first term stands alone.
        """
        scores = self._score_options(questions, list(shown.placeholders.values()), shown.tokens)
        if shown.tokens and (in_words := [number for number, each in enumerate(questions) if each.in_words]):
            priors = self._score_options([questions[number] for number in in_words], [], [])
            for number, prior in zip(in_words, priors, strict=True):
                scores[number] = {option: score - prior[option] for option, score in scores[number].items()}

        decisions = []
        for question, own in zip(questions, scores, strict=True):
            probabilities = dict(zip(own, torch.stack(list(own.values())).softmax(0).tolist(), strict=True))
            decisions.append(Decision({each: probabilities[each] for each in question.replies}, shown.fit.looked_at))
        return decisions

    def _score_options(
        self, questions: Sequence[Question], media: list[MediaPlaceholder], tokens: list[Tensor]
    ) -> list[dict[Any, Tensor]]:
        """The log-likelihood of each option of each question, in float64."""
        tokenized = [self._tokenize(question, media) for question in questions]
        runs = [run for options in tokenized for own in options.values() for run in own]
        inputs = [(ids[:-1], count) for ids, count in runs]
        window = getattr(self._config, "sliding_window", None) or getattr(self._config, "attention_chunk_size", None)
        within_window = window is None or all(len(ids) <= window for ids, _ in inputs)  # our mask would replace it
        together = len({ids for ids, _ in inputs}) > 1 and within_window and self._takes_block_mask
        all_logits = (self._logits_together if together else self._logits_apart)(inputs, tokens)
        scores = {
            (ids, count): logits.log_softmax(1)[range(count), list(ids[-count:])].sum().cpu().double()
            for logits, (ids, count) in zip(all_logits, runs, strict=True)
        }

        def combine(own: list[Run], in_words: bool) -> Tensor:
            """Spellings of one token share its probability. Phrasings count equally, however likely each is."""
            stacked = torch.stack([scores[run] for run in own])
            return stacked.mean() if in_words else stacked.logsumexp(0)

        pairs = zip(questions, tokenized, strict=True)
        return [{key: combine(own, each.in_words) for key, own in options.items()} for each, options in pairs]

    def _tokenize(self, question: Question, media: list[MediaPlaceholder]) -> dict[Any, list[Run]]:
        """The options come back sorted by their text, so that not even rounding depends on the caller's order."""
        turns = [Message("user", [*media, question.prompt])]
        by_text = sorted(question.replies.items(), key=lambda item: item[1])
        whole = {option: [self.prompts.tokenize(turns, reply=text) for text in texts] for option, texts in by_text}
        everything = [ids for own in whole.values() for ids in own]
        start = min(common_prefix(everything), min(map(len, everything)) - 1)  # of the replies
        end = None if question.in_words else start + 1
        cut = {option: sorted({tuple(ids[:end]) for ids in own}) for option, own in whole.items()}
        if len(set(map(tuple, cut.values()))) < len(cut):
            raise ValueError(f"This tokenizer does not tell the options {list(question.replies)} apart. Use ask.")
        return {option: [(ids, len(ids) - start) for ids in own] for option, own in cut.items()}

    @cached_property
    def _takes_block_mask(self) -> bool:
        """Tried once on a few tokens: recurrent layers, ALiBi and flash attention refuse the mask, or ignore it."""
        if not self.model.accepts("position_ids") or self._config._attn_implementation not in ("sdpa", "eager"):
            return False
        runs: list[Run] = [((11, 12, 13, 14, 15, 16), 1), ((11, 12, 21, 22), 1), ((11, 12, 31), 1)]
        others: list[Run] = [((11, 12, 41, 42, 43, 44), 1), ((11, 12, 51, 52), 1), runs[-1]]
        try:
            together, again = (torch.cat(self._logits_together(each, [])) for each in (runs, others))
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
        alone, precision = torch.cat(self._logits_apart(runs, [])), torch.finfo(self.model.language_model.dtype).eps
        no_leak = (together[-1] - again[-1]).norm() <= max(1e-5, precision) * again[-1].norm()
        return bool(no_leak and (together - alone).norm() <= max(1e-4, 8 * precision) * alone.norm())

    def _logits_apart(self, runs: list[Run], tokens: list[Tensor]) -> list[Tensor]:
        """For each run, the logits of its last `count` positions."""
        logits = {
            (ids, count): self.model.logits_at(self.prompts.inputs([list(ids)], tokens), torch.arange(-count, 0))[0]
            for ids, count in dict.fromkeys(runs)
        }
        return [logits[run] for run in runs]

    def _logits_together(self, runs: list[Run], tokens: list[Tensor]) -> list[Tensor]:
        """The same from one pass over the runs' prefix tree, in which a token attends only to its ancestors."""
        nodes: dict[tuple[int, int], int] = {}  # (parent, token id) -> index; a parent comes before its children

        def child(parent: int, token: int) -> int:
            return nodes.setdefault((parent, token), len(nodes))

        paths = [torch.tensor(list(accumulate(ids, child, initial=-1))[1:]) for ids, _ in runs]
        inputs = self.model.language_inputs(**self.prompts.inputs([[token for _, token in nodes]], tokens))
        shared, counts = common_prefix([ids for ids, _ in runs]), [count for _, count in runs]

        positions = torch.arange(len(nodes))
        visible = (positions < shared).repeat(len(nodes), 1)  # (queries, keys)
        for path in paths:
            positions[path] = torch.arange(len(path))
            visible[path[shared:, None], path[shared:]] = True
        mask = inputs["inputs_embeds"].new_zeros(visible.shape)
        mask.masked_fill_(~visible.tril().to(mask.device), torch.finfo(mask.dtype).min)

        inputs |= {"attention_mask": mask[None, None], "position_ids": positions[None].to(mask.device)}
        ends = torch.cat([path[-count:] for path, count in zip(paths, counts, strict=True)])
        return list(self.model.logits_at(inputs, ends)[0].split(counts))
