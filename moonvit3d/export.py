"""The encoder as one graph, for runtimes other than PyTorch: a `torch.export` program, or ONNX."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config

from moonvit3d._utils.atomic import atomic_folder
from moonvit3d._utils.checks import require_extra
from moonvit3d._utils.files import StrPath, check_output_file, expand_home
from moonvit3d.checkpoints import check_save_folder, open_checkpoint, save_checkpoint
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model import MoonViT3D
from moonvit3d.model.dense import DenseMoonViT3D
from moonvit3d.model.loading import identify, read_strictly

FORMAT_VERSION = 1
OPSET = 20  # the first with a Gelu op. Later ones add an Attention op, which fewer runtimes can read
_DYNAMIC_AXES = {0: "groups", 1: "frames", 3: "height", 4: "width"}
_SINGLE_FILE_BYTES = 1_500_000_000  # of weights; protobuf stops at 2 GiB


def export_program(model: MoonViT3D, *, frames_apart: bool | None = None) -> ExportedProgram:
    """Record the model as one graph of standard torch ops.

    The graph takes normalised `pixel_values`, (groups, frames, 3, height, width), with all but the 3 dynamic.
    It gives `tokens`, (groups, tokens, width), and `vectors`, (groups, width).

    Args:
        model: In float32 on the CPU.
        frames_apart: As in `Sampling`: by default the checkpoint decides.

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
            dense, dynamic = DenseMoonViT3D(model, frames_apart).eval(), dict.fromkeys(_DYNAMIC_AXES, Dim.DYNAMIC)
            return torch.export.export(dense, (example,), dynamic_shapes=(dynamic,))
    finally:
        for module, training in modes.items():
            module.training = training


def export_onnx(model: MoonViT3D, path: StrPath, *, frames_apart: bool | None = None) -> list[Path]:
    """Write the graph of `export_program` as an ONNX file. A failed export leaves an earlier one as it was.

    Args:
        model: In float32 on the CPU.
        path: The file to write. Weights of more than 1.5 GB go beside it, under its name with ".data" added.
        frames_apart: As for `export_program`.

    Returns:
        The files written, `path` first.

    Raises:
        ImportError: The `onnx` extra is not installed.
        ValueError: The path cannot be written, or the model is not one that `export_program` takes.
    """
    check_onnx_output(path)
    exported = torch.onnx.export(
        export_program(model, frames_apart=frames_apart),
        output_names=["tokens", "vectors"],
        dynamic_shapes=(_DYNAMIC_AXES,),  # gives the axes their names
        opset_version=OPSET,
        verbose=False,
    )
    assert exported is not None
    _annotate(exported, model, model.config.with_method(frames_apart).frames_apart)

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


def _annotate(exported: torch.onnx.ONNXProgram, model: MoonViT3D, frames_apart: bool) -> None:
    """Add shapes and metadata. Local paths, as in the exporter's stack traces, are kept out of the file."""
    tokens = exported.model.graph.outputs[0]
    assert tokens.shape is not None
    tokens.shape = type(tokens.shape)(["groups", "tokens_per_group", model.config.token_size])
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    identity = model.identity
    if identity.source and Path(identity.source).is_absolute():
        identity = replace(identity, source=Path(identity.source).name)
    exported.model.doc_string = describe_preprocessing(model.config)
    exported.model.metadata_props.update(
        format="moonvit3d.onnx",
        format_version=str(FORMAT_VERSION),
        model=json.dumps(asdict(identity)),
        attention="per-frame" if frames_apart else "joint",
        config=json.dumps(model.config.to_dict()),
    )


def describe_preprocessing(config: MoonViT3DConfig) -> str:
    """Say in numbered steps, one a line, how to turn frames into `pixel_values` for a model with this `config`."""
    size, window = config.patch_size, config.patch_size * config.merge_size
    if config.resize != "stretch":
        fill = "Pad the right and bottom with black" if config.resize == "pad" else "Resize it again, up"
        resize = (
            f"Keeping the aspect ratio, shrink a frame to at most {config.max_frame_patches:,} patches of {size}x{size}"
            f" pixels, and an image to {config.max_image_patches:,}, with Pillow's {config.resample} filter. "
            f"{fill} to multiples of {window}."
        )
    else:
        trained = min(math.prod(config.position_table_size), config.max_frame_patches)
        resize = (
            f"Resize with Pillow's {config.resample} filter, so that the sides are multiples of {window}, near the "
            f"original aspect ratio, and hold about {trained:,} patches of {size}x{size} pixels."
        )
    if config.crop_pixels:
        resize += f" Make each side {config.crop_pixels} pixels longer than that; the graph ignores them."

    frames = "1 frame" if config.frames_per_group == 1 else f"up to {config.frames_per_group} consecutive frames"
    steps = [
        f"Sample video at {config.fps:g} frames per second, as RGB. A group is {frames}, or one image.",
        resize,
        f"Divide by 255, subtract {config.image_mean} and divide by {config.image_std}.",
        "Stack groups of one size and length as float32 (groups, frames, 3, height, width). Never repeat a frame to "
        "fill a group: run a shorter group separately.",
    ]
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def extract_encoder(source: StrPath, folder: StrPath) -> None:
    """Like loading and then saving, but the tensors keep the dtype that they were stored in."""
    if expand_home(folder).resolve() == expand_home(source).resolve():
        raise ValueError(f"{folder}: the output would overwrite the source. Choose another folder.")
    check_save_folder(folder)
    checkpoint = open_checkpoint(source)
    model, config, stored = read_strictly(checkpoint, MoonViT3D)
    model.load_state_dict({name: tensor.clone() for name, tensor in stored.items()}, assign=True)
    rounded_from = identify(checkpoint, config, stored, model).rounded_from
    save_checkpoint(folder, config, model.state_dict(), checkpoint.text_encoder_files, rounded_from)
