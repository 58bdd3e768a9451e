"""The "cpu" back end beside OpenVINO, its int8 by NNCF, and transformers, in one interleaved run. About 6 minutes.

OpenVINO gets ONNX graphs with fixed shapes, which suits it best. Installing it with
`pip install --no-deps openvino nncf tabulate pydot` leaves out its usage reports.

Usage: python benchmarks/peers.py --inputs FOLDER [--baseline CHECKOUT] [--only CASE...]
"""

import copy
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

os.environ["NNCF_CI"] = "1"  # sends no usage report

import nncf
import openvino
import torch
import torch.nn.functional as F
import transformers
from einops import rearrange

from material import CLIPS, footage
from measuring import SIGLIP2, interleave, publish, ratio, spread, start_python, timing_options
from moonvit3d import MoonViT3D, MoonViT3DConfig, Sampling, read_frames
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.model.backends.primitives import describe_kernels, has_bfloat16
from moonvit3d.model.dense import DenseMoonViT3D
from moonvit3d.preprocess import cost

PRECISIONS = ("float32", "bfloat16", "int8") if has_bfloat16() else ("float32", "int8")
Contenders = dict[str, Callable[[], object]]
BASELINE = """
import sys, torch
from moonvit3d import MoonViT3D
model, (patches, grids) = MoonViT3D.from_pretrained(sys.argv[1], quantize="int8"), torch.load(sys.argv[2])
assert model.tower.resolve_backend().kernels.startswith("avx"), "Compile this checkout's kernels."
for _ in sys.stdin:
    with torch.no_grad():
        sys.stdout.buffer.write(model.forward_vectors(patches, grids).numpy().tobytes())
    sys.stdout.flush()
"""


def cut(frames: torch.Tensor, size: int) -> torch.Tensor:
    return rearrange(frames, "t c (h ph) (w pw) -> (t h w) c ph pw", ph=size, pw=size)


def ours(model: MoonViT3D, frames: torch.Tensor, grids: list[list[int]]) -> Contenders:
    """From (frames, 3, H, W) to vectors, as the runtimes' graphs go."""

    def run(variant: MoonViT3D) -> torch.Tensor:
        return variant.forward_vectors(cut(frames, model.config.patch_size), torch.tensor(grids))

    variants = {"float32": model, "bfloat16": copy.deepcopy(model).bfloat16(), "int8": copy.deepcopy(model)}
    variants["int8"].quantize_int8()
    return {f"ours {precision}": partial(run, variants[precision]) for precision in PRECISIONS}


def runtimes(
    module: torch.nn.Module, pixels: torch.Tensor, folder: Path, calibration: Sequence[torch.Tensor] = ()
) -> Contenders:
    """Each gives the graph's last output."""
    exported, calibrated = folder / "model.onnx", folder / "int8.xml"
    if not exported.exists():
        torch.onnx.export(module, (pixels,), exported, input_names=["pixels"], opset_version=20, verbose=False)
    core, contenders = openvino.Core(), {}
    graph = core.read_model(exported)
    variants = {"float32": (graph, {"INFERENCE_PRECISION_HINT": "f32"})} | (
        {"bfloat16": (graph, {})} if has_bfloat16() else {}
    )
    if calibration:
        if not calibrated.exists():
            batches = nncf.Dataset([each.numpy() for each in calibration])
            quantized = nncf.quantize(graph.clone(), batches, model_type=nncf.ModelType.TRANSFORMER)
            openvino.save_model(quantized, calibrated, compress_to_fp16=False)
        variants["int8"] = core.read_model(calibrated), {}
    for name, (model, hint) in variants.items():
        compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads(), **hint})
        contenders[f"OpenVINO {name}"] = lambda compiled=compiled: compiled(pixels.numpy()).to_tuple()[-1]
    return contenders


@contextmanager
def baseline_int8(checkout: Path, inputs: Path) -> Iterator[Callable[[], torch.Tensor]]:
    """SigLIP 2 on that checkout's code, in a process that runs the saved frames each time that it is asked."""
    with start_python("-c", BASELINE, SIGLIP2, inputs.resolve(), checkout=checkout, stdin=subprocess.PIPE) as child:

        def run() -> torch.Tensor:
            child.stdin.write(b"\n")
            child.stdin.flush()
            return torch.frombuffer(bytearray(child.stdout.read(8 * 768 * 4)), dtype=torch.float32).view(8, 768)

        yield run


def siglip2(folder: Path) -> tuple[Contenders, int]:
    """Released weights on 8 real frames. NNCF is calibrated on 40 others of the same clips."""
    model = MoonViT3D.from_pretrained(SIGLIP2, device="cpu")
    theirs = transformers.SiglipVisionModel.from_pretrained(SIGLIP2)
    pictures = [frame.pixels for name in CLIPS for frame in read_frames(footage(name), Sampling(num_frames=16))]
    pixels = transformers.AutoImageProcessor.from_pretrained(SIGLIP2)(pictures, return_tensors="pt").pixel_values
    frames, *calibration = (pixels[first::6].contiguous() for first in range(6))
    torch.save((cut(frames, 16), torch.tensor([[1, 14, 14]] * 8)), folder / "frames.pt")
    contenders = ours(model, frames, [[1, 14, 14]] * 8) | runtimes(theirs, frames, folder, calibration)
    narrow = copy.deepcopy(theirs).bfloat16()
    contenders["transformers float32"] = lambda: theirs(frames).pooler_output
    contenders["transformers bfloat16"] = lambda: narrow(frames.bfloat16()).pooler_output
    return contenders, 8 * cost.group_flops(model.config, (1, 14, 14))


def kimi(side: int, layers: int, folder: Path) -> tuple[Contenders, int]:
    """One group of four frames. transformers' K2.5 does not export, so the runtimes get our dense model."""
    config = MoonViT3DConfig(num_hidden_layers=layers, projector="none")
    theirs = transformers.Kimi_K25VisionModel(transformers.Kimi_K25VisionConfig(num_hidden_layers=layers)).eval()
    theirs.set_attn_implementation("sdpa")
    model, frames, grids = MoonViT3D(config).eval(), torch.randn(4, 3, 14 * side, 14 * side), [[4, side, side]]
    model.load_state_dict(moonshot.convert(config, theirs.state_dict())[1])
    patches = cut(frames, 14)

    def run(tower: torch.nn.Module) -> torch.Tensor:
        return tower(patches.to(tower.dtype), torch.tensor(grids)).pooler_output.float().mean((0, 1))[None]

    contenders = ours(model, frames, grids) | runtimes(DenseMoonViT3D(model).eval(), frames[None], folder)
    contenders["transformers float32"] = partial(run, theirs)
    contenders["transformers bfloat16"] = partial(run, copy.deepcopy(theirs).bfloat16())
    return contenders, cost.group_flops(config, (4, side, side))


def compare(contenders: Contenders, flops: int, rounds: int) -> dict[str, Any]:
    if not has_bfloat16():
        del contenders["transformers bfloat16"]
    outputs = {name: F.normalize(torch.as_tensor(run()).float()) for name, run in contenders.items()}  # also warms up
    cosines = {name: (output * outputs["ours float32"]).sum(1).min().item() for name, output in outputs.items()}
    assert min(cosines.values()) > 0.8, cosines  # all compute the same thing

    seconds = interleave(contenders, rounds)
    peers = [name for name in contenders if not name.startswith("ours")]
    return {
        "flops": flops,
        "seconds": {name: spread(seconds[name]) for name in contenders},
        "speedup": {
            each: {peer: ratio(seconds[peer], seconds[f"ours {each}"]) for peer in peers} for each in PRECISIONS
        },
        "lowest_cosine_to_our_float32": cosines,
    }


CASES = {"siglip2": siglip2, "k25-4x16x16": partial(kimi, 16, 6), "k25-4x32x32": partial(kimi, 32, 2)}

if __name__ == "__main__":
    options = timing_options(__doc__, CASES).parse_args()
    torch.set_grad_enabled(False)
    versions = {name: version(name) for name in ("openvino", "nncf")} | {"kernels": describe_kernels()}
    for case in options.only:
        torch.manual_seed(0)  # so that a kept graph has the same weights
        (folder := options.inputs / case).mkdir(parents=True, exist_ok=True)
        contenders, flops = CASES[case](folder)
        if options.prepare:
            continue
        with ExitStack() as stack:
            if options.baseline and case == "siglip2":
                contenders["baseline int8"] = stack.enter_context(baseline_int8(options.baseline, folder / "frames.pt"))
            publish(f"peers-{case}", versions | compare(contenders, flops, options.rounds), per_cpu=True)
