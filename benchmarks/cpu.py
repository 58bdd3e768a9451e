"""The CPU path beside transformers, int8 beside float32, and what decoding adds. About 20 minutes on two cores.

Usage: python benchmarks/cpu.py [tower] [so400m] [decoding]
"""

import copy
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from material import CLIPS, footage, photo
from measuring import SIGLIP, interleave, publish, ratio, spread
from moonvit3d import Encoder, MoonViT3D, MoonViT3DConfig, Sampling, pack
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.preprocess import cost

SO400M = "google/siglip-so400m-patch14-384"


def tower() -> dict[str, Any]:
    """K2.5's tower, with the same random weights on both sides."""
    config = MoonViT3DConfig(projector="none")
    theirs = transformers.Kimi_K25VisionModel(transformers.Kimi_K25VisionConfig()).eval()
    theirs.set_attn_implementation("sdpa")
    ours = MoonViT3D(config).eval()
    ours.load_state_dict(moonshot.convert(config, theirs.state_dict())[1])
    int8 = copy.deepcopy(ours)
    int8._quantize()
    a, layer, ops, products = torch.randn(1024, 1152), torch.nn.Linear(1152, 4304, bias=False), ours.tower.ops(), 40

    results: dict[str, Any] = {"ops": type(ops).__name__}
    # The large group runs a third of the layers, so that rounds stay short enough for a busy machine to treat alike.
    for grid, layers, rounds in (((4, 16, 16), 27, 9), ((4, 32, 32), 9, 7)):
        ours.tower.blocks, theirs.layers = ours.tower.blocks[:layers], theirs.layers[:layers]
        config = replace(config, num_hidden_layers=layers)
        inputs = torch.randn(grid[0] * grid[1] * grid[2], 3, 14, 14), torch.tensor([grid])
        contenders = {
            "transformers": partial(theirs, *inputs),
            "float32": partial(ours, *inputs),
            "matmul": lambda: [ops.linear(a, layer) for _ in range(products)],
        }
        if grid == (4, 16, 16):
            contenders["int8"] = partial(int8, *inputs)
            interleave(contenders, 1)  # warms up
        seconds = interleave(contenders, rounds)
        rates = {
            name: [cost.group_flops(config, grid) / s for s in seconds[name]] for name in ("transformers", "float32")
        }
        limit = [products * 2 * a.numel() * layer.out_features / s for s in seconds["matmul"]]
        results["x".join(map(str, grid))] = {
            "layers": layers,
            "rounds": rounds,
            "seconds": {name: spread(values) for name, values in seconds.items() if name != "matmul"},
            "speedup": {
                name: ratio(seconds["transformers"], seconds[name]) for name in ("float32", "int8") if name in seconds
            },
            "matmul_gflops": spread([rate / 1e9 for rate in limit]),
            "share_of_matmul_rate": {name: ratio(values, limit) for name, values in rates.items()},
        }
    return results


def so400m() -> dict[str, Any]:
    """Released weights: float32 against transformers, and int8 against float32."""
    exact, int8 = (Encoder.from_pretrained(SO400M, device="cpu", quantize=mode) for mode in (None, "int8"))
    square = photo("chelsea.png").resize((384, 384))
    pixels = transformers.AutoImageProcessor.from_pretrained(SO400M)(square, return_tensors="pt").pixel_values
    expected = F.normalize(transformers.SiglipVisionModel.from_pretrained(SO400M)(pixels).pooler_output)

    pairs = []
    for inputs, sampling in (
        ([photo(name) for name in ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")], None),
        ([footage(name) for name in CLIPS], Sampling(num_frames=4, max_patches=256)),
    ):
        pairs += zip(exact.encode(inputs, sampling), int8.encode(inputs, sampling), strict=True)
    per_token = torch.cat([F.cosine_similarity(a.tokens, b.tokens) for a, b in pairs])
    return {
        "relative_error_to_transformers": (exact.encode(square).vectors - expected).norm().item(),
        "int8_vector_cosine": spread([(a.vector @ b.vector).item() for a, b in pairs]),
        "int8_token_cosine": {"mean": per_token.mean().item(), "5th_percentile": per_token.quantile(0.05).item()},
    }


def decoding() -> dict[str, Any]:
    """File to vector, beside the model alone on patches that are already prepared."""
    encoder = Encoder.from_pretrained(SIGLIP, device="cpu")

    def model_alone(groups: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for pixels, grid in groups:
            pooled = encoder.model.tower(pixels, grid[None])
            encoder.model.vector_head(pooled, [len(pooled)])

    results = {}
    for name in CLIPS:
        packed = pack([footage(name)], encoder.config)
        groups = list(zip(packed.pixel_values.split(packed.grid_thw.prod(1).tolist()), packed.grid_thw, strict=True))
        contenders = {
            "model": partial(model_alone, groups),
            "file": partial(encoder.encode, footage(name), tokens=False),
        }
        seconds = interleave(contenders, 7)
        results[name] = {
            "model_seconds": spread(seconds["model"]),
            "file_over_model": ratio(seconds["file"], seconds["model"]),
        }
    return results


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        tower_name = f"tower-{torch.backends.cpu.get_cpu_capability().lower()}"  # the ratios depend on the kind of CPU
        for name, part in ((tower_name, tower), ("so400m", so400m), ("decoding", decoding)):
            if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                publish(f"cpu-{name}", part())
