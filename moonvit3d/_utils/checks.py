"""Checks on options, format versions, optional dependencies and adapters. Each error names the cause."""

import math
from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral, Real
from typing import TYPE_CHECKING

from moonvit3d._utils.files import StrPath

if TYPE_CHECKING:
    from torch import nn

_PACKAGES = {
    "transformers": ("transformers", "sentencepiece"),
    "index": ("pyarrow",),
    "dask": ("distributed",),
    "serve": ("fastapi", "uvicorn", "httpx", "prometheus_client", "transformers"),
    "sentence-transformers": ("sentence_transformers", "sentencepiece"),
    "plot": ("matplotlib",),
    "onnx": ("onnx", "onnxscript"),
    "heif": ("pillow_heif",),
    "raw": ("rawpy",),
    "decord": ("decord",),
}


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


def require_extra(extra: str, purpose: str, error: type[Exception] = ImportError) -> None:
    """Raise `error` with the install line unless the extra is installed."""
    for package in _PACKAGES[extra]:
        require_package(package, extra, purpose, error)


def require_package(package: str, extra: str, purpose: str, error: type[Exception] = ImportError) -> None:
    """Raise `error` with the install line of `extra` unless this one package of it is installed."""
    if find_spec(package) is None:
        raise error(f"{purpose} needs {package}. Run: pip install 'moonvit3d[{extra}]'")


def is_peft_model(model: object) -> bool:
    return hasattr(type(model), "get_base_model")


def has_adapters(model: "nn.Module") -> bool:
    return is_peft_model(model) or any(hasattr(module, "adapter_layer_names") for module in model.modules())


def require_merged(model: "nn.Module", name: str) -> None:
    if has_adapters(model):
        raise ValueError(
            f"{name} has unmerged adapters, so the saved folder could not be loaded. "
            "Call peft's merge_and_unload() first, or save only the adapter with peft."
        )
