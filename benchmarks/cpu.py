"""What bfloat16 and int8 cost in accuracy, and what decoding adds in time. About 4 minutes on two cores.

Usage: python benchmarks/cpu.py [so400m] [decoding]
"""

import statistics
import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from material import CLIPS, footage, photo
from measuring import SIGLIP, interleave, publish, ratio, spread
from moonvit3d import Embedding, Encoder, Sampling, pack
from moonvit3d.sampling import Method

SO400M = "google/siglip-so400m-patch14-384"


def so400m() -> dict[str, Any]:
    """Released weights: float32 against transformers, and bfloat16 and int8 against float32."""
    exact, square = Encoder.from_pretrained(SO400M, device="cpu"), photo("chelsea.png").resize((384, 384))
    pixels = transformers.AutoImageProcessor.from_pretrained(SO400M)(square, return_tensors="pt").pixel_values
    expected = F.normalize(transformers.SiglipVisionModel.from_pretrained(SO400M)(pixels).pooler_output)
    results: dict[str, Any] = {
        "relative_error_to_transformers": (exact.encode(square).vectors - expected).norm().item()
    }

    def encode_all(encoder: Encoder) -> list[Embedding]:
        photos = [photo(name) for name in ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")]
        clips = encoder.encode([footage(name) for name in CLIPS], Sampling(num_frames=4, max_patches=256))
        return encoder.encode(photos) + clips

    references = encode_all(exact)
    for name, options in {"bfloat16": {"dtype": "bfloat16"}, "int8": {"quantize": "int8"}}.items():
        pairs = list(zip(references, encode_all(Encoder.from_pretrained(SO400M, device="cpu", **options)), strict=True))
        per_vector = [(a.vector @ b.vector).item() for a, b in pairs]
        per_token = torch.cat([F.cosine_similarity(a.tokens, b.tokens.float()) for a, b in pairs])
        results[name] = {
            "vector_cosine": {"mean": statistics.mean(per_vector), "min": min(per_vector)},
            "token_cosine": {"mean": per_token.mean().item(), "5th_percentile": per_token.quantile(0.05).item()},
        }
    return results


def decoding() -> dict[str, Any]:
    """File to vector, beside the model alone on patches that are already prepared."""
    encoder = Encoder.from_pretrained(SIGLIP, device="cpu")

    def model_alone(groups: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for pixels, grid in groups:
            encoder.model.vectors_and_tokens(pixels, grid[None], Method(), with_tokens=False)

    results = {}
    for name in CLIPS:
        packed = pack([footage(name)], encoder.config)
        groups = list(zip(packed.pixel_values.split(packed.grid_thw.prod(1).tolist()), packed.grid_thw, strict=True))
        contenders = {
            "model": partial(model_alone, groups),
            "file": partial(encoder.encode, footage(name), tokens=False),
        }
        seconds = interleave(contenders, 3)
        results[name] = {
            "model_seconds": spread(seconds["model"]),
            "file_over_model": ratio(seconds["file"], seconds["model"]),
        }
    return results


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        for part in (so400m, decoding):
            if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                publish(f"cpu-{part.__name__}", part())
