"""MoonViT-3D as the vision tower of a language model."""

from moonvit3d._utils.checks import require_package

require_package("transformers", "transformers", "moonvit3d.vlm")  # only some tokenizers need the rest of the extra

from moonvit3d._utils.hub import load_language_model  # noqa: E402
from moonvit3d.vlm.decisions import Choice, Score, YesNo  # noqa: E402
from moonvit3d.vlm.engine import to_prompt_embeds  # noqa: E402
from moonvit3d.vlm.prompts import splice  # noqa: E402
from moonvit3d.vlm.swap import swap_vision_tower  # noqa: E402
from moonvit3d.vlm.video_lm import VideoLM  # noqa: E402

__all__ = [
    "Choice",
    "Score",
    "VideoLM",
    "YesNo",
    "load_language_model",
    "splice",
    "swap_vision_tower",
    "to_prompt_embeds",
]
