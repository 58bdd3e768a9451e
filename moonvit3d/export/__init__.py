"""The encoder as one graph, for runtimes other than PyTorch."""

from moonvit3d.export.graphs import export_onnx, export_program
from moonvit3d.export.instructions import describe_preprocessing

__all__ = ["describe_preprocessing", "export_onnx", "export_program"]
