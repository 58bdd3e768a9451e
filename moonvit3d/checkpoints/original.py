"""A checkpoint's vision part in transformers' own classes, to compare with. It uses none of our converters."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from moonvit3d import architectures
from moonvit3d._utils.hub import quiet_transformers
from moonvit3d.checkpoints.checkpoint import Checkpoint, read_preprocessor_config
from moonvit3d.checkpoints.families import moonshot
from moonvit3d.checkpoints.families.family import Tensors
from moonvit3d.checkpoints.families.inflated import SIGLIP, SMOLVLM
from moonvit3d.checkpoints.files import Json
from moonvit3d.checkpoints.shards import read_tensors


class Outputs(NamedTuple):
    states: list[Tensor]  # (patches, D): the embedded patches, and then each block's output
    tokens: Tensor
    vectors: Tensor | None


@dataclass
class Original:
    """A 2D tower, which takes one square image. It runs in float32 on the CPU."""

    tower: Any
    layers: nn.ModuleList
    projector: nn.Module
    processor: Any

    def preprocess(self, inputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """From each input's uint8 frames, (T, H, W, 3), to normalised patches and their grids."""
        pixels, size = self.processor(inputs[0][0], return_tensors="pt").pixel_values, self.tower.config.patch_size
        side = pixels.shape[-1] // size
        kept = pixels.flatten(0, -3)[:, : side * size, : side * size]
        return rearrange(kept, "c (h p) (w q) -> (h w) c p q", p=size, q=size), torch.tensor([(1, side, side)])

    def run(self, patches: Tensor, grid_thw: Tensor) -> Outputs:
        states: list[Tensor] = []
        self.layers[0].register_forward_pre_hook(lambda _, given: states.append(given[0]))
        for layer in self.layers:
            layer.register_forward_hook(lambda _, given, output: states.append(output))
        features, vectors = self._run_tower(patches, grid_thw)
        return Outputs([state.flatten(0, -2) for state in states], self.projector(features).flatten(0, -2), vectors)

    def _run_tower(self, patches: Tensor, grid_thw: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self.tower(rearrange(patches, "(h w) c p q -> 1 c (h p) (w q)", h=int(grid_thw[0, 1])))
        return output.last_hidden_state, F.normalize(output.pooler_output) if "pooler_output" in output else None

    def norms(self) -> list[nn.LayerNorm]:
        return [each for each in (*self.tower.modules(), *self.projector.modules()) if isinstance(each, nn.LayerNorm)]


@dataclass
class _Kimi(Original):
    video_processor: Any

    def preprocess(self, inputs: Sequence[Any]) -> tuple[Tensor, Tensor]:
        image = self.processor(inputs[0][0], return_tensors="pt")
        clips = [self.video_processor([frames], return_tensors="pt") for frames in inputs[1:]]
        patches = torch.cat([image.pixel_values, *(clip.pixel_values_videos for clip in clips)])
        return patches, torch.cat([image.image_grid_thw, *(clip.video_grid_thw for clip in clips)])

    def _run_tower(self, patches: Tensor, grid_thw: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.tower(patches, grid_thw).pooler_output, None


def _load_siglip(library: Any, raw: Json, preprocessor: Json, tensors: Tensors) -> Original:
    vision = raw if raw["model_type"] == "siglip_vision_model" else raw.get("vision_config") or {}
    tower = _load(library.SiglipVisionModel, library.SiglipVisionConfig(**vision), tensors)
    size = dict.fromkeys(("height", "width"), tower.config.image_size)
    processor = library.SiglipImageProcessorPil.from_dict({"size": size} | preprocessor)
    return Original(tower, tower.encoder.layers, nn.Identity(), processor)


def _load_smolvlm(library: Any, raw: Json, preprocessor: Json, tensors: Tensors) -> Original:
    config = library.AutoConfig.for_model(**raw | {"text_config": _no_language_model(raw), "pad_token_id": None})
    whole = _load(library.MODEL_MAPPING[type(config)], config, tensors)
    size = {"longest_edge": config.vision_config.image_size}
    one_tile = {"do_image_splitting": False, "size": size}
    processor = library.SmolVLMImageProcessorPil.from_dict({"max_image_size": size} | preprocessor | one_tile)
    return Original(whole.vision_model, whole.vision_model.encoder.layers, whole.connector, processor)


def _load_kimi(library: Any, raw: Json, preprocessor: Json, tensors: Tensors) -> Original:
    """transformers reads neither Moonshot's config keys nor an extract's tensor names, so those are respelled."""
    vision = raw.get("vision_config") or raw
    respelled = {key.partition("_")[2]: value for key, value in vision.items() if key.startswith(("vt_", "init_"))}
    known = library.Kimi_K25VisionConfig.__annotations__
    vision_config = {key: value for key, value in (vision | respelled).items() if key in known}
    tensors = {
        str(moonshot.with_prefix(name)).replace("linear_1", "proj.0").replace("linear_2", "proj.2"): tensor
        for name, tensor in tensors.items()
    }
    last = tensors.get("mm_projector.proj.2.weight", tensors.get("mm_projector.out_proj.weight"))
    config = library.Kimi_K25Config(
        vision_config=vision_config,
        text_config=_no_language_model({"text_config": {"hidden_size": 2 if last is None else len(last)}}),
        projection_layer_norm_eps=vision.get("projector_ln_eps", raw.get("projection_layer_norm_eps", 1e-5)),
    )
    config.projection_hidden_size = config.vision_config.hidden_size
    absent = ("mm_projector",) if last is None else ()
    whole = _load(library.Kimi_K25ForConditionalGeneration, config, tensors, *absent).model
    projector = nn.Flatten() if absent else whole.mm_projector

    media = preprocessor.get("media_proc_cfg") or preprocessor
    both = {key: media[key] for key in ("image_mean", "image_std", "size") if key in media}
    both["patch_size"] = config.vision_config.patch_size
    if side := media.get("patch_limit_on_one_side"):
        both["size"] = {"max_height": side, "max_width": side}
    image = {"max_patches": media.get("in_patch_limit", media.get("max_patches"))}
    video = {
        "max_patches": media.get("in_patch_limit_each_frame"),
        "temporal_patch_size": media.get("temporal_merge_kernel_size"),
    }
    video = moonshot.without_none(video) | (preprocessor.get("video_processor") or {})
    processor = library.Kimi_K25ImageProcessor.from_dict(both | moonshot.without_none(image))
    video_processor = library.Kimi_K25VideoProcessor.from_dict(both | video | {"do_sample_frames": False})
    return _Kimi(whole.vision_tower, whole.vision_tower.layers, projector, processor, video_processor)


def _no_language_model(raw: Json) -> Json:
    """A text config with only the width that the projector needs."""
    width = {key: value for key, value in raw["text_config"].items() if key == "hidden_size"}
    return width | {"model_type": "llama", "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 4}


def _load(model_class: Any, config: Any, tensors: Tensors, *absent: str) -> Any:
    """transformers renames the tensors itself. It would fill a missing one with random values, so that is refused."""
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    not_needed = ("language_model", "text_model", "lm_head", *absent)
    if missing := [name for name in report["missing_keys"] if not any(part in name for part in not_needed)]:
        raise ValueError(f"transformers does not find {min(missing)} in this checkpoint.")
    return model


def load_original(checkpoint: Checkpoint) -> Original | str:
    """transformers' model, or the reason why there is none. Only the vision weights are read."""
    raw, family = checkpoint.raw_config, checkpoint.family
    loaders = {SIGLIP: _load_siglip, SMOLVLM: _load_smolvlm}
    is_k25 = family is moonshot.MOONSHOT and moonshot.architecture(raw) is architectures.K25
    if not is_k25 and family not in loaders:
        return "transformers has no class for this checkpoint, only for Kimi K2.5, SigLIP and SmolVLM as released."
    if find_spec("transformers") is None:
        return "transformers is not installed. Run: pip install 'moonvit3d[transformers]'"
    import transformers

    if not hasattr(transformers, "Kimi_K25VisionModel"):
        return f"transformers {transformers.__version__} is too old. Run: pip install 'moonvit3d[transformers]'"
    preprocessor, tensors = read_preprocessor_config(checkpoint.files), read_tensors(checkpoint.files, family.is_vision)
    with quiet_transformers():
        return loaders.get(family, _load_kimi)(transformers, raw, preprocessor, tensors)
