"""The "cpu" back end beside OpenVINO, ONNX Runtime and transformers, in one interleaved run. About 12 minutes.

Every contender has the same random weights. The runtimes get ONNX graphs with fixed shapes, which suits them best.
Install OpenVINO with `pip install --no-deps openvino`, which leaves out its usage reports.

Usage: python benchmarks/peers.py [CASE...]
"""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import openvino
import torch
import torch.nn.functional as F
import transformers
from einops import rearrange
from onnxruntime.quantization import quantize_dynamic

from measuring import interleave, publish, ratio, spread
from moonvit3d import MoonViT3D, MoonViT3DConfig
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.model.backends import primitives
from moonvit3d.model.backends.int8 import Int8Linear
from moonvit3d.model.backends.primitives import describe_kernels, has_bfloat16
from moonvit3d.model.dense import DenseMoonViT3D
from moonvit3d.preprocess import cost
from moonvit3d.sampling import Method
from moonvit3d_kernels.cpu.reference import Rows

ROUNDS = 7
PRECISIONS = ("float32", "bfloat16", "int8") if has_bfloat16() else ("float32", "int8")
Contenders = dict[str, Callable[[], object]]


def ours(model: MoonViT3D, frames: torch.Tensor, grids: list[list[int]], suffix: str = "") -> Contenders:
    """From (frames, 3, H, W) to vectors, as the runtimes' graphs go."""
    size = model.config.patch_size

    def run(variant: MoonViT3D) -> torch.Tensor:
        patches = rearrange(frames, "t c (h ph) (w pw) -> (t h w) c ph pw", ph=size, pw=size)
        return variant.vectors_and_tokens(patches, torch.tensor(grids), Method(), with_tokens=False)[0]

    variants = {"float32": model, "bfloat16": copy.deepcopy(model).bfloat16(), "int8": copy.deepcopy(model)}
    variants["int8"].quantize_int8()
    return {f"ours {precision}{suffix}": partial(run, variants[precision]) for precision in PRECISIONS}


def runtimes(module: torch.nn.Module, pixels: torch.Tensor, folder: Path) -> Contenders:
    """Each gives the graph's last output."""
    graph, quantized, threads = folder / "model.onnx", folder / "int8.onnx", torch.get_num_threads()
    exported = torch.onnx.export(module, (pixels,), input_names=["pixels"], opset_version=20, verbose=False).model_proto
    graph.write_bytes(exported.SerializeToString())
    del exported.graph.value_info[:]  # the quantizer infers shapes again, and trips over these
    quantize_dynamic(exported, quantized, op_types_to_quantize=["MatMul"])

    options, inputs, contenders = onnxruntime.SessionOptions(), {"pixels": pixels.numpy()}, {}
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    for name, file in (("float32", graph), ("int8", quantized)):
        session = onnxruntime.InferenceSession(file, options)
        contenders[f"ONNX Runtime {name}"] = lambda session=session: session.run(None, inputs)[-1]
    for name, hint in (("float32", {"INFERENCE_PRECISION_HINT": "f32"}), ("default", {})):
        compiled = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads, **hint})
        contenders[f"OpenVINO {name}"] = lambda compiled=compiled: compiled(inputs).to_tuple()[-1]
    return contenders


def siglip(folder: Path) -> tuple[Contenders, int]:
    """Four frames apart. The runtimes get transformers' own model."""
    whole = transformers.SiglipModel(transformers.SiglipConfig(text_config={"num_hidden_layers": 1, "vocab_size": 8}))
    whole.save_pretrained(folder / "siglip")
    model, theirs = MoonViT3D.from_pretrained(folder / "siglip", device="cpu"), whole.vision_model.eval()
    frames, narrow = torch.randn(4, 3, 224, 224), copy.deepcopy(theirs).bfloat16()
    contenders = ours(model, frames, [[1, 14, 14]] * 4) | runtimes(theirs, frames, folder)
    contenders["transformers float32"] = lambda: theirs(frames).pooler_output
    contenders["transformers bfloat16"] = lambda: narrow(frames.bfloat16()).pooler_output
    return contenders | ours(model, frames, [[4, 14, 14]], ", one group"), 4 * cost.group_flops(
        model.config, (1, 14, 14)
    )


def kimi(side: int, layers: int, folder: Path) -> tuple[Contenders, int]:
    """One group of four frames. transformers' K2.5 does not export, so the runtimes get our dense model."""
    config = MoonViT3DConfig(num_hidden_layers=layers, projector="none")
    theirs = transformers.Kimi_K25VisionModel(transformers.Kimi_K25VisionConfig(num_hidden_layers=layers)).eval()
    theirs.set_attn_implementation("sdpa")
    model, frames, grids = MoonViT3D(config).eval(), torch.randn(4, 3, 14 * side, 14 * side), [[4, side, side]]
    model.load_state_dict(moonshot.convert(config, theirs.state_dict())[1])
    patches = rearrange(frames, "t c (h ph) (w pw) -> (t h w) c ph pw", ph=14, pw=14)

    def run(tower: torch.nn.Module) -> torch.Tensor:
        return tower(patches.to(tower.dtype), torch.tensor(grids)).pooler_output.float().mean((0, 1))[None]

    contenders = ours(model, frames, grids) | runtimes(DenseMoonViT3D(model).eval(), frames[None], folder)
    contenders["transformers float32"] = partial(run, theirs)
    contenders["transformers bfloat16"] = partial(run, copy.deepcopy(theirs).bfloat16())
    return contenders, cost.group_flops(config, (4, side, side))


def products() -> tuple[Contenders, int]:
    """The MLP's first product in each precision, ten times over: the limit of this hardware."""
    x, layer = torch.randn(1024, 1152), torch.nn.Linear(1152, 4304, bias=False)
    once = {
        "float32": partial(primitives.linear, x, layer.weight),
        "bfloat16": partial(primitives.linear, x.bfloat16(), layer.weight.bfloat16()),
        "int8": partial(Int8Linear(layer).product, Rows(x.byte()), torch.bfloat16 if has_bfloat16() else x.dtype),
    }

    def repeat(product: Callable[[], object]) -> None:
        for _ in range(10):
            product()

    return {name: partial(repeat, once[name]) for name in PRECISIONS}, 10 * 2 * x.numel() * 4304


def compare(contenders: Contenders, flops: int) -> dict[str, Any]:
    if not has_bfloat16():
        del contenders["transformers bfloat16"]
    outputs = {name: F.normalize(torch.as_tensor(run()).float()) for name, run in contenders.items()}  # also warms up
    cosines = {
        name: (output * outputs["ours float32"]).sum(1).min().item()
        for name, output in outputs.items()
        if "group" not in name
    }
    assert min(cosines.values()) > 0.9, cosines  # all compute the same thing

    limits, limit_flops = products()
    seconds = interleave(contenders | limits, ROUNDS)
    peers = [name for name in contenders if not name.startswith("ours")]
    return {
        "seconds": {name: spread(seconds[name]) for name in contenders},
        "speedup": {
            each: {peer: ratio(seconds[peer], seconds[f"ours {each}"]) for peer in peers} for each in PRECISIONS
        },
        "matmul_gflops": {each: spread([limit_flops / s / 1e9 for s in seconds[each]]) for each in PRECISIONS},
        "share_of_matmul_rate": {
            each: ratio([flops / s for s in seconds[f"ours {each}"]], [limit_flops / s for s in seconds[each]])
            for each in PRECISIONS
        },
        "cosine_to_our_float32": cosines,
    }


CASES = {"siglip-base": siglip, "k25-4x16x16": partial(kimi, 16, 6), "k25-4x32x32": partial(kimi, 32, 2)}

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            versions = {name: version(name) for name in ("openvino", "onnxruntime")} | {"kernels": describe_kernels()}
            publish(f"peers-{case}", versions | compare(*CASES[case](Path(scratch))))
