"""The ways to run the tower, and the choice between them. Only this folder imports the kernels."""

from moonvit3d_kernels.reference import Keys

__all__ = ["Keys"]
