"""What bfloat16 and int8 cost in accuracy on SigLIP so400m. About 4 minutes on two cores.

Usage: python benchmarks/precision.py
"""

import statistics
from typing import Any

import torch
import torch.nn.functional as F

from material import CLIPS, footage, photo
from measuring import publish
from moonvit3d import Embedding, Encoder, Sampling
from moonvit3d.model.backends.primitives import has_bfloat16

SO400M = "google/siglip-so400m-patch14-384"
PRECISIONS = {"int8": {"quantize": "int8"}} | ({"bfloat16": {"dtype": "bfloat16"}} if has_bfloat16() else {})


def so400m() -> dict[str, Any]:
    """Released weights, against float32. `moonvit3d verify` compares float32 with transformers."""
    exact = Encoder.from_pretrained(SO400M, device="cpu")
    results: dict[str, Any] = {}

    def encode_all(encoder: Encoder) -> list[Embedding]:
        photos = [photo(name) for name in ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png")]
        clips = encoder.encode([footage(name) for name in CLIPS], Sampling(num_frames=4, max_patches=256))
        return encoder.encode(photos) + clips

    references = encode_all(exact)
    for name, options in PRECISIONS.items():
        pairs = list(zip(references, encode_all(Encoder.from_pretrained(SO400M, device="cpu", **options)), strict=True))
        per_vector = [(a.vector @ b.vector).item() for a, b in pairs]
        per_token = torch.cat([F.cosine_similarity(a.tokens, b.tokens.float()) for a, b in pairs])
        results[name] = {
            "vector_cosine": {"mean": statistics.mean(per_vector), "min": min(per_vector)},
            "token_cosine": {"mean": per_token.mean().item(), "5th_percentile": per_token.quantile(0.05).item()},
        }
    return results


if __name__ == "__main__":
    with torch.no_grad():
        publish("precision", so400m(), per_cpu=True)
