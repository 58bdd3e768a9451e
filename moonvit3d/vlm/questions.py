"""Questions with a closed set of answers, each of which the language model can give in one token."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from moonvit3d._utils.validation import require_int


@dataclass(frozen=True)
class Decision:
    """The result of one closed question."""

    probabilities: dict[Any, float]  # over exactly the question's options; they sum to 1 and are not calibrated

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

    def _prompt_and_replies(self) -> tuple[str, dict[Any, list[str]]]:
        """What is asked, and for each option the replies that mean it."""
        raise NotImplementedError


def _distinct(name: str, options: Any) -> tuple[Hashable, ...]:
    if isinstance(options, str) or not isinstance(options, Iterable):
        raise ValueError(f"{name} must be a list, not {options!r}.")
    options = tuple(options)
    if not 2 <= len(options) <= len(ascii_uppercase):
        raise ValueError(f"There must be 2 to {len(ascii_uppercase)} {name}, not {len(options)}.")
    if len(set(options)) < len(options) or not all(str(option).strip() for option in options):
        raise ValueError(f"The {name} must all differ, and none may be empty: {options!r}.")
    return tuple(options)


def _lettered(text: str, options: Sequence[Hashable]) -> tuple[str, dict[Any, list[str]]]:
    letters = dict(zip(options, ascii_uppercase, strict=False))
    lines = "".join(f"{letter}. {option}\n" for option, letter in letters.items())
    replies = {option: [letter] for option, letter in letters.items()}
    return f"{text}\n{lines}Answer with the option's letter from the given choices directly.", replies


@dataclass(frozen=True)
class YesNo(Question):
    """A question whose options are "yes" and "no".

    Args:
        text: The question.

    Raises:
        ValueError: The text is empty.
    """

    def _prompt_and_replies(self) -> tuple[str, dict[Any, list[str]]]:
        return f"{self.text}\nAnswer yes or no.", {"yes": ["Yes", "yes"], "no": ["No", "no"]}


@dataclass(frozen=True)
class Choice(Question):
    """A multiple-choice question.

    Args:
        text: The question.
        options: 2 to 26 texts, which the model sees with letters.

    Raises:
        ValueError: The text is empty, or the options are too few, too many, empty or not distinct.
    """

    options: Sequence[Hashable]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "options", _distinct("options", self.options))

    def _prompt_and_replies(self) -> tuple[str, dict[Any, list[str]]]:
        return _lettered(self.text, self.options)


@dataclass(frozen=True)
class Score(Question):
    """A question whose answer is a level on a scale.

    Args:
        text: The question.
        levels: 2 to 26 levels in order. A number n stands for 1 to n.

    Raises:
        ValueError: The text is empty, or the levels are too few, too many, empty or not distinct.
    """

    levels: Sequence[Hashable] | int

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = (
            range(1, require_int("levels", self.levels, 2, 26) + 1) if isinstance(self.levels, int) else self.levels
        )
        object.__setattr__(self, "levels", _distinct("levels", levels))

    def _prompt_and_replies(self) -> tuple[str, dict[Any, list[str]]]:
        assert isinstance(self.levels, tuple)
        if not all(len(str(level)) == 1 and str(level).isdigit() for level in self.levels):
            return _lettered(self.text, self.levels)
        listed = ", ".join(map(str, self.levels))
        return f"{self.text}\nAnswer with one of the numbers {listed}.", {level: [str(level)] for level in self.levels}
