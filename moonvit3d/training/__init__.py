"""Training: with a language model on questions and answers, or against a text encoder for retrieval."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["DecoupledEncoder"]

if TYPE_CHECKING:
    from moonvit3d.training.decoupled import DecoupledEncoder
else:

    def __getattr__(name: str) -> object:  # lazy, so that `--help` can import `options` without torch
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.decoupled").DecoupledEncoder
