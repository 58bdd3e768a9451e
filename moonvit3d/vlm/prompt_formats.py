"""How each kind of VLM writes an image or a video into its prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from num2words import num2words

from moonvit3d.config import MoonViT3DConfig
from moonvit3d.media.schedule import clock
from moonvit3d.preprocess import InputPlan


@dataclass(frozen=True)
class Visual:
    """What a prompt must know of one image or video."""

    start_seconds: list[float]  # of each group
    end_seconds: float  # 0 for an image
    tokens_per_group: list[int]

    @classmethod
    def of(cls, groups: Any, which: slice = slice(None)) -> Self:
        """From an `Embedding`, or from those groups of a `Packed` that belong to one input."""
        starts, ends = groups.start_seconds[which].tolist(), groups.end_seconds[which].tolist()
        return cls(starts, ends[-1], groups.tokens_per_group[which].tolist())

    @classmethod
    def planned(cls, input_plan: InputPlan, config: MoonViT3DConfig, *, every_frame_a_cut: bool = False) -> Self:
        schedule, samples = input_plan.schedule, input_plan.schedule.samples or 0
        starts = [
            schedule.seconds(k) for k in range(0, samples, 1 if every_frame_a_cut else input_plan.frames_per_group)
        ]
        tokens = config.count_tokens(input_plan.geometry.rows, input_plan.geometry.columns)
        return cls(starts, schedule.seconds(samples), [tokens] * len(starts))

    @property
    def is_image(self) -> bool:
        return self.end_seconds == 0


# Each takes the text that stands for one group's tokens. Saved VLMs name these, so what they write must not change.
def _smolvlm(visual: Visual, slot: str) -> str:
    """One group stands where the model was trained to see one frame."""
    picture = f"<fake_token_around_image><global-img>{slot}<fake_token_around_image>"
    if visual.is_image:
        return picture
    count, duration = num2words(len(visual.start_seconds)), timedelta(seconds=int(visual.end_seconds))
    frames = "".join(f"\nFrame from {int(s) // 60:02d}:{int(s) % 60:02d}:{picture}" for s in visual.start_seconds)
    return f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"


def _kimi(visual: Visual, slot: str) -> str:
    if visual.is_image:
        return f"<|media_begin|>image<|media_content|>{slot}<|media_end|>"
    return "".join(f"{clock(s)}<|media_begin|>video<|media_content|>{slot}<|media_end|>" for s in visual.start_seconds)


def _plain(visual: Visual, slot: str) -> str:
    """Ordinary text, so that the language model needs no new token."""
    return f"Image:{slot}\n" if visual.is_image else "".join(f"{clock(s)} Video:{slot}\n" for s in visual.start_seconds)


FORMATS: dict[str, Callable[[Visual, str], str]] = {"smolvlm": _smolvlm, "kimi": _kimi, "plain": _plain}
