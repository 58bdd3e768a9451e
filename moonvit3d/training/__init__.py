"""Training a projector or a tower with a language model."""

from moonvit3d.training.decoupled import DecoupledEncoder

__all__ = ["DecoupledEncoder"]
