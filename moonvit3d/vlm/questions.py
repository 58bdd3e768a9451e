"""Questions with a closed set of answers, and how each is put to the language model."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple

from moonvit3d._utils.checks import require_int

MAX_OPTIONS = 26


class Wording(NamedTuple):
    """A question as the language model gets it."""

    prompt: str
    replies: dict[Any, list[str]]  # for each option, the replies that mean it
    in_words: bool = False  # whole replies are scored, against no media; otherwise the first token in which they differ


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


@dataclass(frozen=True)
class Question:
    """The base of the closed questions."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise ValueError(f"A question needs a text, not {self.text!r}.")

    def wording(self) -> Wording:
        raise NotImplementedError


def _distinct(name: str, options: Any) -> tuple[Hashable, ...]:
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise ValueError(f"{name} must be a list, not {options!r}.")
    options = tuple(options)
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise ValueError(f"There must be 2 to {MAX_OPTIONS} {name}, not {len(options)}.")
    texts = {str(option).strip() for option in options}
    if min(len(set(options)), len(texts)) < len(options) or "" in texts:
        raise ValueError(f"The {name} must all differ, and none may be empty: {options!r}.")
    return tuple(options)


def _in_words(text: str, options: Sequence[Hashable]) -> Wording:
    """The prompt does not list the options, so their order cannot matter. Each is scored alone and in a sentence."""
    texts = {option: str(option).strip() for option in options}
    # A full stop adds noise, but nothing else tells "cat" from the beginning of "cat food".
    is_nested = any(long.lower().startswith(short.lower()) for short, long in permutations(texts.values(), 2))
    stop = "." if is_nested else ""
    replies = {
        option: [f"{each[0].upper()}{each[1:]}{stop}", f"The answer is {each}{stop}"] for option, each in texts.items()
    }
    return Wording(text, replies, in_words=True)


@dataclass(frozen=True)
class YesNo(Question):
    """A question whose options are "yes" and "no".

    Args:
        text: The question.

    Raises:
        ValueError: The text is empty.
    """

    def wording(self) -> Wording:
        return Wording(f"{self.text}\nAnswer yes or no.", {"yes": ["Yes", "yes"], "no": ["No", "no"]})


@dataclass(frozen=True)
class Choice(Question):
    """A multiple-choice question.

    Args:
        text: The question.
        options: 2 to 26 texts, each a whole answer. The model does not see the list, so its order changes nothing.

    Raises:
        ValueError: The text is empty, or the options are too few, too many, empty or not distinct.
    """

    options: Sequence[Hashable]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "options", _distinct("options", self.options))

    def wording(self) -> Wording:
        return _in_words(self.text, self.options)


@dataclass(frozen=True)
class Score(Question):
    """A question whose answer is a level on a scale.

    Args:
        text: The question.
        levels: 2 to 26 levels in order. A number n stands for 1 to n. Words are scored like a `Choice`.

    Raises:
        ValueError: The text is empty, or the levels are too few, too many, empty or not distinct.
    """

    levels: Sequence[Hashable] | int

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = self.levels
        if isinstance(levels, int):
            levels = range(1, require_int("levels", levels, 2, MAX_OPTIONS) + 1)
        object.__setattr__(self, "levels", _distinct("levels", levels))

    def wording(self) -> Wording:
        assert isinstance(self.levels, tuple)
        numbers = {level: str(level).strip() for level in self.levels}
        if not all(re.fullmatch(r"-?\d+(\.\d+)?", number) for number in numbers.values()):
            return _in_words(self.text, self.levels)
        prompt = f"{self.text}\nAnswer with one of the numbers {', '.join(sorted(numbers.values(), key=float))}."
        if all(len(number) == 1 for number in numbers.values()):
            return Wording(prompt, {level: [number] for level, number in numbers.items()})
        return _in_words(self.text, self.levels)._replace(prompt=prompt)  # 1 and 10 may begin with the same token
