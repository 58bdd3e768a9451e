"""Can the tower learn which way things move?

Each clip shows a square that crosses a noisy background, and has a twin with the same frames in the opposite order,
so nothing but order gives the answer. The held-out clips are drawn afresh: other places, colours, speeds and noise.
"""

import numpy as np
import torch
import torch.nn.functional as F

from moonvit3d import Clip, MoonViT3D, MoonViT3DConfig, pack
from moonvit3d.training import DecoupledEncoder

PATCH = 8


def make_clips(pairs: int, side: int, seed: int) -> tuple[np.ndarray, torch.Tensor]:
    """uint8 (2 * pairs, 4, side, side, 3), and 1 for each clip that moves right."""
    rng, square = np.random.default_rng(seed), side // 4
    clips = rng.integers(0, 96, (pairs, 4, side, side, 3), np.uint8)
    for clip in clips:
        speed = rng.integers(square // 2, square + 1)
        top, left, colour = (
            rng.integers(side - square + 1),
            rng.integers(side - square - 3 * speed + 1),
            rng.integers(128, 256, 3),
        )
        for index, frame in enumerate(clip):
            frame[top : top + square, left + index * speed :][:, :square] = colour
    return np.concatenate([clips, clips[:, ::-1]]), torch.tensor([1] * pairs + [0] * pairs)


def held_out_accuracy(*, side: int, steps: int, time_embedding: str = "learned", seed: int = 0) -> float:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    grid = (side // PATCH,) * 2
    config = MoonViT3DConfig(
        **sizes, patch_size=PATCH, position_table_size=grid, time_embedding=time_embedding, text_hidden_size=2
    )
    model, rng = MoonViT3D(config), np.random.default_rng(seed)
    decoupled, optimizer = DecoupledEncoder(model), torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)

    def logits(clips: np.ndarray) -> torch.Tensor:
        packed = pack([Clip(clip, fps=2) for clip in clips], config)
        return decoupled.forward(packed).view(len(clips), -1, 2).mean(1)

    clips, labels = make_clips(2000, side, seed=1)
    for _ in range(steps):
        chosen = rng.choice(2000, 16, replace=False)
        twins = np.concatenate([chosen, chosen + 2000])
        optimizer.zero_grad()
        F.cross_entropy(logits(clips[twins]), labels[twins]).backward()
        decoupled.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    clips, labels = make_clips(250, side, seed=2)
    with torch.no_grad():
        return (logits(clips).argmax(1) == labels).float().mean().item()
