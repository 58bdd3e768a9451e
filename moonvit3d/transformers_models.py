"""After this import, transformers' Auto classes load a saved encoder or VLM."""

from moonvit3d._utils.checks import require_extra

require_extra("transformers", "moonvit3d.transformers_models")

from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText, AutoProcessor  # noqa: E402

from moonvit3d.vlm.modeling import MoonViT3DForConditionalGeneration  # noqa: E402
from moonvit3d.vlm.processor import MoonViT3DProcessor  # noqa: E402
from moonvit3d.vlm.vision_model import MoonViT3DModel, MoonViT3DTransformersConfig  # noqa: E402

AutoConfig.register("moonvit3d", MoonViT3DTransformersConfig)
AutoModel.register(MoonViT3DTransformersConfig, MoonViT3DModel)
AutoModelForImageTextToText.register(MoonViT3DTransformersConfig, MoonViT3DForConditionalGeneration)
AutoProcessor.register(MoonViT3DTransformersConfig, MoonViT3DProcessor)
