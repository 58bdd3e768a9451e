"""How each kind of VLM writes an image or a video into its prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from moonvit3d._utils.checks import require_package
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.media.schedule import clock
from moonvit3d.preprocess import InputPlan


@dataclass(frozen=True)
class MediaPlaceholder:
    """What a prompt needs to know of one image or video.

    Attributes:
        start_seconds: The start of each group.
        end_seconds: The end of the last group; 0 for an image.
        tokens_per_group: The number of visual tokens of each group.
    """

    start_seconds: list[float]
    end_seconds: float
    tokens_per_group: list[int]

    @classmethod
    def of(cls, groups: Any, which: slice = slice(None)) -> Self:
        """Describe an input that is encoded or packed.

        Args:
            groups: An `Embedding`, or the result of `pack`.
            which: The groups that belong to this input, where several were packed.

        Returns:
            Its placeholder.
        """
        starts, ends = groups.start_seconds[which].tolist(), groups.end_seconds[which].tolist()
        return cls(starts, ends[-1], groups.tokens_per_group[which].tolist())

    @classmethod
    def planned(cls, input_plan: InputPlan, config: MoonViT3DConfig, *, one_frame_per_group: bool = False) -> Self:
        """Describe an input before it is decoded.

        Args:
            input_plan: Its plan.
            config: The encoder's config.
            one_frame_per_group: Assume the most groups that splitting at cuts or motion can give.

        Returns:
            Its placeholder.
        """
        schedule, samples = input_plan.schedule, input_plan.schedule.samples or 0
        stride = 1 if one_frame_per_group else input_plan.frames_per_group
        starts = [schedule.seconds(sample) for sample in range(0, samples, stride)]
        tokens = config.count_tokens(input_plan.geometry.rows, input_plan.geometry.columns)
        return cls(starts, schedule.seconds(samples), [tokens] * len(starts))

    @property
    def is_image(self) -> bool:
        return self.end_seconds == 0


# Each takes the text that stands for one group's tokens. Saved VLMs name these, so what they write must not change.
def _smolvlm(media: MediaPlaceholder, tokens_mark: str) -> str:
    """A group takes the place of one frame in SmolVLM's own prompt."""
    picture = f"<fake_token_around_image><global-img>{tokens_mark}<fake_token_around_image>"
    if media.is_image:
        return picture

    require_package("num2words", "transformers", "SmolVLM's video prompt")
    from num2words import num2words

    count, duration = num2words(len(media.start_seconds)), timedelta(seconds=int(media.end_seconds))
    frames = "".join(f"\nFrame from {int(s) // 60:02d}:{int(s) % 60:02d}:{picture}" for s in media.start_seconds)
    return f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"


def _kimi(media: MediaPlaceholder, tokens_mark: str) -> str:
    if media.is_image:
        return f"<|media_begin|>image<|media_content|>{tokens_mark}<|media_end|>"
    return "".join(
        f"{clock(s)}<|media_begin|>video<|media_content|>{tokens_mark}<|media_end|>" for s in media.start_seconds
    )


def _plain(media: MediaPlaceholder, tokens_mark: str) -> str:
    """Ordinary text, so that the language model needs no new token."""
    return (
        f"Image:{tokens_mark}\n"
        if media.is_image
        else "".join(f"{clock(s)} Video:{tokens_mark}\n" for s in media.start_seconds)
    )


FORMATS: dict[str, Callable[[MediaPlaceholder, str], str]] = {"smolvlm": _smolvlm, "kimi": _kimi, "plain": _plain}
