"""Records the dense model with `torch.export`, and writes that as ONNX."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.files import StrPath, check_output_file, expand_home
from moonvit3d.export.instructions import describe_preprocessing
from moonvit3d.model import MoonViT3D
from moonvit3d.model.dense import DenseMoonViT3D

FORMAT_VERSION = 1
OPSET = 20  # the first with Gelu. Later ones have Attention, which fewer runtimes read, and which they fuse anyway
_DYNAMIC_AXES = {0: "groups", 1: "frames", 3: "height", 4: "width"}
_SINGLE_FILE_BYTES = 1_500_000_000  # of weights; protobuf stops at 2 GiB


def export_program(model: MoonViT3D) -> ExportedProgram:
    """Record the model as one graph of standard torch ops.

    The graph takes normalised `pixel_values`, (groups, frames, 3, height, width), with all but the 3 dynamic.
    It gives `tokens`, (groups, tokens, width), and `vectors`, (groups, width).

    Args:
        model: In float32 on the CPU.

    Returns:
        The program, which shares the model's weights. Its input needs at least two merge windows a side.

    Raises:
        ValueError: The model is quantized, or has another dtype or device.
    """
    if not isinstance(model, MoonViT3D):
        raise ValueError(f"Export takes a MoonViT3D, such as encoder.model, not a {type(model).__name__}.")
    if model.identity.quantize or (model.device.type, model.dtype) != ("cpu", torch.float32):
        raise ValueError(
            "Export takes a float32 model. Load it with device='cpu' and without dtype= or quantize=, "
            "and lower the precision in the runtime."
        )
    window = model.config.patch_size * model.config.merge_size
    example = torch.zeros(2, 3, 3, 5 * window, 7 * window)  # a size of 1 would be recorded as a constant
    modes = {module: module.training for module in model.modules()}
    try:
        # Without this setting, which torch's ONNX exporter uses too, the program would refuse a single frame.
        with torch.no_grad(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            dynamic = dict.fromkeys(_DYNAMIC_AXES, Dim.DYNAMIC)
            return torch.export.export(DenseMoonViT3D(model).eval(), (example,), dynamic_shapes=(dynamic,))
    finally:
        for module, training in modes.items():
            module.training = training


def export_onnx(model: MoonViT3D, path: StrPath) -> list[Path]:
    """Write the graph of `export_program` as an ONNX file. A failed export leaves an earlier one as it was.

    Args:
        model: In float32 on the CPU.
        path: The file to write. Weights of more than 1.5 GB go beside it, under its name with ".data" added.

    Returns:
        The files written, `path` first.

    Raises:
        ImportError: The `onnx` extra is not installed.
        ValueError: The path cannot be written, or the model is not one that `export_program` takes.
    """
    check_onnx_output(path)
    exported = torch.onnx.export(
        export_program(model),
        output_names=["tokens", "vectors"],
        dynamic_shapes=(_DYNAMIC_AXES,),  # gives the axes their names
        opset_version=OPSET,
        verbose=False,
    )
    assert exported is not None
    _annotate(exported, model)

    path = expand_home(path).resolve()
    is_large = sum(parameter.nbytes for parameter in model.parameters()) > _SINGLE_FILE_BYTES
    with atomic_folder(path.parent) as staged:  # the graph refers to its weights by name, so both keep theirs
        exported.save(staged / path.name, external_data=is_large)
        files = [path.with_name(file.name) for file in sorted(staged.iterdir())]
        if len(files) > 1:
            for file in files:  # a kill between the two moves must not pair a graph with another's weights
                file.unlink(missing_ok=True)
    return files


def check_onnx_output(path: StrPath, inputs: tuple[StrPath, ...] = ()) -> None:
    """Raise what would stop `export_onnx` from writing there, so that it can be known before a model loads."""
    require_extra("onnx", "Exporting to ONNX")
    for file in (path, f"{path}.data"):
        check_output_file(file, inputs)


def _annotate(exported: torch.onnx.ONNXProgram, model: MoonViT3D) -> None:
    """Says what the file is. The exporter's stack traces go, since they hold the paths of whoever exported it."""
    tokens = exported.model.graph.outputs[0]
    assert tokens.shape is not None
    tokens.shape = type(tokens.shape)(["groups", "tokens_per_group", model.config.token_size])
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    exported.model.doc_string = describe_preprocessing(model.config)
    exported.model.metadata_props.update(
        format="moonvit3d.onnx",
        format_version=str(FORMAT_VERSION),
        model=json.dumps(asdict(model.identity)),
        config=json.dumps(model.config.to_dict()),
    )
