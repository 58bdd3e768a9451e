"""MoonViT-3D as the vision tower of a language model."""

from moonvit3d._utils.checks import require_package

require_package("transformers", "transformers", "moonvit3d.vlm")  # only some tokenizers need the rest of the extra

from moonvit3d.vlm.answer_loss import AnswerLoss  # noqa: E402
from moonvit3d.vlm.chat_format import ChatFormat as ChatFormat  # noqa: E402
from moonvit3d.vlm.chat_format import to_prompt_embeds  # noqa: E402
from moonvit3d.vlm.completions import Completer as Completer  # noqa: E402
from moonvit3d.vlm.completions import Decoding as Decoding  # noqa: E402
from moonvit3d.vlm.language_files import is_vlm as is_vlm  # noqa: E402
from moonvit3d.vlm.language_files import load_language_model  # noqa: E402
from moonvit3d.vlm.language_files import read_prompt_format as read_prompt_format  # noqa: E402
from moonvit3d.vlm.prompt_formats import MediaPlaceholder  # noqa: E402
from moonvit3d.vlm.questions import Choice, Score, YesNo  # noqa: E402
from moonvit3d.vlm.splicing import splice  # noqa: E402
from moonvit3d.vlm.swap import swap_vision_tower  # noqa: E402
from moonvit3d.vlm.video_lm import VideoLM  # noqa: E402

# The other names above are for the server, and may change.
__all__ = [
    "AnswerLoss",
    "Choice",
    "MediaPlaceholder",
    "Score",
    "VideoLM",
    "YesNo",
    "load_language_model",
    "splice",
    "swap_vision_tower",
    "to_prompt_embeds",
]
