"""Moonshot's towers and LocateAnything's, whole or extracted, in Moonshot's spelling or in transformers'."""

import re
from dataclasses import replace
from typing import Any

from einops import rearrange

from moonvit3d import architectures
from moonvit3d.checkpoints.families.family import Family, Renaming, Tensors, expect, fuse_qkv
from moonvit3d.checkpoints.files import Json
from moonvit3d.config import Chessboard, MoonViT3DConfig

_MODEL_TYPES = {
    "kimi_k25": architectures.K25,
    "kimi_k3": architectures.K3,
    "kimi_k31": architectures.K3,
    "kimi_vl": architectures.KIMI_VL,
    "locateanything": architectures.LOCATE_ANYTHING,
}
_VIDEO_KEYS = {"init_pos_emb_time", "pos_emb_time", "video_attn_type", "merge_type", "vt_hidden_size"}
_TOWER = re.compile(r"(model\.)?(vision_tower|vision_model)\.|(?=(patch_embed|encoder|layers|final_layernorm)\.)")
_PROJECTOR = re.compile(
    r"(model\.)?(mm_projector|multi_modal_projector)\.|(?=(pre_norm|post_norm|(in_|out_)?proj|linear_[12]|mlp1)\.)"
)

_ON_DISK = (
    ("vision_tower.patch_embed.proj", "tower.patch_embed"),
    ("vision_tower.encoder.patch_embed.proj", "tower.patch_embed"),  # where transformers' save_pretrained puts it
    ("vision_tower.patch_embed.pos_emb.weight", "tower.positions.space"),
    ("vision_tower.encoder.blocks.*.mlp.fc0", "tower.blocks.*.mlp.fc1"),
    ("vision_tower.encoder.blocks.*.mlp.fc1", "tower.blocks.*.mlp.fc2"),
    ("vision_tower.encoder.blocks", "tower.blocks"),
    ("vision_tower.encoder.final_layernorm", "tower.final_norm"),
    ("mm_projector.proj.0", "projector.proj.fc1"),
    ("mm_projector.proj.2", "projector.proj.fc2"),
    ("mm_projector.linear_1", "projector.proj.fc1"),
    ("mm_projector.linear_2", "projector.proj.fc2"),
    ("mm_projector.mlp1.0", "projector.joined_norm"),
    ("mm_projector.mlp1.1", "projector.proj.fc1"),
    ("mm_projector.mlp1.3", "projector.proj.fc2"),
)
_IN_TRANSFORMERS = (
    ("vision_tower.patch_embed.proj", "tower.patch_embed"),
    ("vision_tower.patch_embed.pos_emb.position_embeddings", "tower.positions.space"),
    ("vision_tower.layers.*.norm1", "tower.blocks.*.norm0"),
    ("vision_tower.layers.*.norm2", "tower.blocks.*.norm1"),
    *((f"vision_tower.layers.*.attn.{part}_proj", f"tower.blocks.*.wqkv.{part}") for part in "qkv"),
    ("vision_tower.layers.*.attn.proj", "tower.blocks.*.wo"),
    ("vision_tower.layers", "tower.blocks"),
    ("vision_tower.final_layernorm", "tower.final_norm"),
    ("mm_projector.in_proj", "projector.proj.fc1"),
    ("mm_projector.out_proj", "projector.proj.fc2"),
    ("mm_projector", "projector"),
)
_NAMES = Renaming(*_ON_DISK, *_IN_TRANSFORMERS)
_REQUIRED_SETTINGS = {
    "hidden_act": "gelu_pytorch_tanh",
    "activation_func": "gelu_pytorch_tanh",
    "pos_emb_type": "divided_fixed",
    "merge_type": "sd2_tpool",
    "video_attn_type": "spatial_temporal",
    "projector_hidden_act": "gelu",
    "mlp_type": "mlp2",
}


def architecture(raw: Json) -> MoonViT3DConfig | None:
    """None for another family. 2D and 3D towers have the same tensors, so an extract is told by its config keys."""
    if raw.get("model_type") in _MODEL_TYPES:
        return _MODEL_TYPES[raw["model_type"]]
    vision = raw.get("vision_config") or raw
    if not vision.keys() & {"init_pos_emb_height", "pos_emb_height", "vt_hidden_size"}:
        return architectures.KIMI_VL if raw.get("model_type") == "moonvit" else None
    if vision.get("norm_type") == "rmsnorm":
        return architectures.K3
    return architectures.K25 if vision.keys() & _VIDEO_KEYS else architectures.KIMI_VL


def _first(values: Json, *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def without_none(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if value is not None}


def _read_preprocessing(preprocessor: Json) -> Json:
    media = preprocessor.get("media_proc_cfg") or preprocessor
    video = preprocessor.get("video_processor") or {}  # transformers' spelling
    expect(media, "fixed_output_tokens", None)
    settings = {
        "image_mean": media.get("image_mean"),
        "image_std": media.get("image_std"),
        "max_image_patches": _first(media, "in_patch_limit", "in_token_limit", "max_patches"),
        "max_frame_patches": _first(media, "in_patch_limit_each_frame", "in_token_limit") or video.get("max_patches"),
        "max_side_patches": media.get("patch_limit_on_one_side", (video.get("size") or {}).get("max_height")),
        "frames_per_group": media.get("temporal_merge_kernel_size", video.get("temporal_patch_size")),
        "fps": media.get("sample_fps", video.get("fps")),
    }
    if board := media.get("transparent_bg_config"):
        expect(board, "pattern", "chessboard")
        levels = board.get("chessboard_white_value", 255), board.get("chessboard_gray_value", 180)
        top_left, other = levels if board.get("chessboard_square_on_top_left", True) else levels[::-1]
        settings["chessboard"] = Chessboard(
            square_pixels=board.get("chessboard_square_size", 8),
            top_left=top_left,
            other=other,
            after_resize=media.get("transparent_bg_fill_stage") != "before_resize",
        )
    # For the limits on a whole video, null means no limit. For the other keys, it means the family's default.
    limits = {"max_video_patches": "in_patch_limit_video", "max_video_frames": "max_num_frames_each_video"}
    return without_none(settings) | {name: media[key] for name, key in limits.items() if key in media}


def read_config(raw: Json, preprocessor: Json) -> MoonViT3DConfig:
    base, vision = architecture(raw), raw.get("vision_config") or raw
    assert base is not None
    for key, supported in _REQUIRED_SETTINGS.items():
        expect(vision, key, supported)
    projectors = {"patchmerger": "prenorm_mlp", "patchmergerv2": "mlp_postnorm", "identity": "none"}
    expect(vision, "mm_projector_type", *projectors)
    merge = vision.get("merge_kernel_size", 2)
    merge_rows, merge_columns = (merge, merge) if isinstance(merge, int) else merge
    if merge_rows != merge_columns:
        raise ValueError(f"merge_kernel_size is {merge}, and only square windows are supported")

    text_size = vision.get("text_hidden_size") or (raw.get("text_config") or {}).get("hidden_size")
    tower_only = text_size is None and raw.get("model_type") not in _MODEL_TYPES
    settings = {
        "hidden_size": _first(vision, "vt_hidden_size", "hidden_size"),
        "intermediate_size": _first(vision, "vt_intermediate_size", "intermediate_size"),
        "num_hidden_layers": _first(vision, "vt_num_hidden_layers", "num_hidden_layers"),
        "num_attention_heads": _first(vision, "vt_num_attention_heads", "num_attention_heads"),
        "qkv_size": vision.get("qkv_hidden_size"),
        "patch_size": vision.get("patch_size"),
        "norm": vision.get("norm_type"),
        "norm_eps": {"layernorm": 1e-5, "rmsnorm": 2**-23}.get(vision.get("norm_type", "")),
        "bias": vision.get("linear_bias"),
        "position_table_size": tuple(
            _first(vision, f"init_pos_emb_{side}", f"pos_emb_{side}") or 64 for side in ("height", "width")
        ),
        "position_interpolation": vision.get("pos_emb_interpolation_mode"),
        "rope_theta": (vision.get("rope_parameters") or {}).get("rope_theta"),
        "merge_size": merge_rows,
        "projector": "none" if tower_only else projectors.get(vision.get("mm_projector_type", "")),
        "projector_eps": vision.get("projector_ln_eps") or raw.get("projection_layer_norm_eps"),
        "text_hidden_size": text_size,
    }
    return replace(base, **without_none(settings), **_read_preprocessing(preprocessor))


def with_prefix(name: str) -> str | None:
    """A vision tensor's name with the prefix that K2.5 gives it, or None for any other tensor."""
    for pattern, prefix in ((_TOWER, "vision_tower."), (_PROJECTOR, "mm_projector.")):
        if match := pattern.match(name):
            return prefix + name[match.end() :]
    return None


def _reorder_for_rope(tensors: Tensors, pattern: str, heads: int) -> Tensors:
    """transformers pairs channel i with i + d/2, where Moonshot pairs neighbours, so it permutes q's and k's rows."""
    return {
        name: rearrange(tensor, pattern, heads=heads, two=2) if re.search(r"\.wqkv\.[qk]\.", name) else tensor
        for name, tensor in tensors.items()
    }


def to_transformers(config: MoonViT3DConfig, tensors: Tensors) -> Tensors:
    """Our tower and projector as transformers' K2.5 holds them in memory: the inverse of `convert`."""
    split = {name: tensor for name, tensor in tensors.items() if not name.startswith("vector_head.")}
    for name in [name for name in split if ".wqkv." in name]:
        parts = (name.replace(".wqkv.", f".wqkv.{part}.") for part in "qkv")
        split.update(zip(parts, split.pop(name).chunk(3), strict=True))
    split = _reorder_for_rope(split, "(heads pairs two) ... -> (heads two pairs) ...", config.num_attention_heads)
    return {Renaming(*_IN_TRANSFORMERS).to_theirs(name): tensor for name, tensor in split.items()}


def convert(config: MoonViT3DConfig, tensors: Tensors) -> tuple[MoonViT3DConfig, Tensors]:
    ours = {_NAMES.to_ours(with_prefix(name) or name): tensor for name, tensor in tensors.items()}
    if len(ours) < len(tensors):
        raise ValueError("some vision tensors are there twice, under different names")
    ours = _reorder_for_rope(ours, "(heads two pairs) ... -> (heads pairs two) ...", config.num_attention_heads)
    last = ours.get("projector.proj.fc2.weight")
    if config.projector == "none" and last is not None:  # an extract whose config describes only the tower
        kind: Any = "mlp_postnorm" if "projector.post_norm.weight" in ours else "prenorm_mlp"
        config = replace(config, projector=kind, text_hidden_size=len(last))
        if "projector.joined_norm.weight" in ours:  # LocateAnything's, whose vision config is Kimi-VL's
            config = replace(config, projector="joined_norm_mlp", resize="round_up")
    return config, fuse_qkv(ours, _NAMES.to_theirs)


MOONSHOT = Family(read_config, lambda name: with_prefix(name) is not None, convert, _NAMES.to_theirs)
