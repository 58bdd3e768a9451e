"""Checks on options and format versions. Each raises an error that names the value."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from moonvit3d._utils.paths import StrPath


def require_int(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not low <= (number := int(value)) <= (math.inf if high is None else high):  # type: ignore[call-overload]
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return int(number)


def require_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (allow_zero and number == 0)):
        raise ValueError(
            f"{name} must be a finite number {'of 0 or more' if allow_zero else 'above 0'}, not {value!r}."
        )
    return number


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_template(template: object) -> None:
    if not isinstance(template, str) or "{}" not in template:
        raise ValueError(f"A template must hold {{}} for the label, as in 'a video of {{}}', not {template!r}.")


def check_format_version(found: object, newest: int, name: StrPath, error: type[ValueError] = ValueError) -> None:
    if str(found) not in map(str, range(1, newest + 1)):
        raise error(f"{name}: has format version {found}, and this moonvit3d reads up to {newest}. Upgrade moonvit3d.")
