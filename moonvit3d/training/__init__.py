"""Training: with a language model on questions and answers, or against a text encoder for retrieval."""

from moonvit3d.training.decoupled import DecoupledEncoder

__all__ = ["DecoupledEncoder"]
