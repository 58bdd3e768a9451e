"""SigLIP and SmolVLM, inflated to 3D. On a single frame the result is the source model's own."""

from dataclasses import replace

import torch

from moonvit3d.architectures import SIGLIP_BASE
from moonvit3d.checkpoints.families.family import TIME_TABLE, Family, Renaming, Tensors, expect, fuse_qkv
from moonvit3d.checkpoints.files import Json
from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig

_PILLOW_FILTERS = dict(enumerate(("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")))

# What transformers assumes for keys that a config leaves out.
_SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "resample": 3,
}
_SMOLVLM_DEFAULTS = _SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32, "resample": 1}


def _block_names(theirs: str, ours: str) -> list[tuple[str, str]]:
    return [
        (f"{theirs}.*.layer_norm1", f"{ours}.*.norm0"),
        (f"{theirs}.*.layer_norm2", f"{ours}.*.norm1"),
        *((f"{theirs}.*.self_attn.{part}_proj", f"{ours}.*.wqkv.{part}") for part in "qkv"),
        (f"{theirs}.*.self_attn.out_proj", f"{ours}.*.wo"),
        (theirs, ours),
    ]


def _tower_names(prefix: str) -> list[tuple[str, str]]:
    return [
        (f"{prefix}.embeddings.patch_embedding", "tower.patch_embed"),
        (f"{prefix}.embeddings.position_embedding.weight", "tower.positions.space"),
        *_block_names(f"{prefix}.encoder.layers", "tower.blocks"),
        (f"{prefix}.post_layernorm", "tower.final_norm"),
    ]


_TEXT_NAMES = Renaming(
    ("embeddings.position_embedding.weight", "positions"),
    *_block_names("encoder.layers", "blocks"),
    ("final_layer_norm", "final_norm"),
)
_SIGLIP_NAMES = Renaming(
    *_tower_names("vision_model"),
    ("vision_model.head.probe", "vector_head.attention.latent"),
    ("vision_model.head.attention.in_proj_weight", "vector_head.attention.q.weight"),  # k and v are split off below
    ("vision_model.head.attention.in_proj_bias", "vector_head.attention.q.bias"),
    ("vision_model.head.attention.out_proj", "vector_head.attention.proj"),
    ("vision_model.head.layernorm", "vector_head.attention.norm"),
    ("vision_model.head", "vector_head.attention"),
)
_SMOLVLM_NAMES = Renaming(
    *_tower_names("model.vision_model"), ("model.connector.modality_projection.proj", "projector.proj")
)


def _read_tower(vision: Json, preprocessor: Json, defaults: Json) -> MoonViT3DConfig:
    vision = defaults | vision
    expect(vision, "hidden_act", "gelu_pytorch_tanh")
    expect(preprocessor, "do_normalize", True)
    expect(preprocessor, "resample", *_PILLOW_FILTERS)
    side, spare_pixels = divmod(vision["image_size"], vision["patch_size"])
    copied = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    settings: Json = {key: vision[key] for key in copied} | {
        "norm_eps": vision["layer_norm_eps"],
        "position_table_size": (side, side),
        "resample": _PILLOW_FILTERS[(defaults | preprocessor)["resample"]],
        "crop_pixels": spare_pixels,  # the source's patch convolution never reaches them
        "image_mean": preprocessor.get("image_mean", SIGLIP_BASE.image_mean),
        "image_std": preprocessor.get("image_std", SIGLIP_BASE.image_std),
        "max_image_patches": side**2,
        "max_frame_patches": side**2,
    }
    return replace(SIGLIP_BASE, **settings)


def _read_siglip(raw: Json, preprocessor: Json) -> MoonViT3DConfig:
    vision = raw if raw["model_type"] == "siglip_vision_model" else raw.get("vision_config") or {}
    config = _read_tower(vision, preprocessor, _SIGLIP_DEFAULTS)
    return config if vision.get("vision_use_head", True) else replace(config, vector_pooling="mean")


def _read_smolvlm(raw: Json, preprocessor: Json) -> MoonViT3DConfig:
    return replace(
        _read_tower(raw.get("vision_config") or {}, preprocessor, _SMOLVLM_DEFAULTS),
        merge_size=raw.get("scale_factor", 2),
        projector="linear",
        text_hidden_size=raw["text_config"].get("hidden_size", 4096),
        vector_pooling="mean",
    )


def _convert(names: Renaming, config: MoonViT3DConfig, tensors: Tensors) -> tuple[MoonViT3DConfig, Tensors]:
    ours = fuse_qkv({names.to_ours(name): tensor for name, tensor in tensors.items()}, names.to_theirs)
    rows, columns = config.position_table_size
    table = ours.get("tower.positions.space")
    if table is not None and len(table) == rows * columns:
        ours["tower.positions.space"] = table.unflatten(0, (rows, columns))
    ours[TIME_TABLE] = torch.zeros(MAX_GROUP_FRAMES, config.hidden_size)
    for kind in ("weight", "bias"):
        query, keys_values = f"vector_head.attention.q.{kind}", f"vector_head.attention.kv.{kind}"
        if query in ours:
            ours[query], ours[keys_values] = ours[query].tensor_split([config.hidden_size])
    return config, ours


def convert_text_tower(raw: Json, tensors: Tensors) -> tuple[MoonViT3DConfig, torch.Tensor, Tensors]:
    """SigLIP's text config and tensors -> the blocks' config, the token embeddings, and the other tensors."""
    config = _read_tower(raw, {}, _SIGLIP_DEFAULTS)  # the two towers have the same defaults
    ours = {_TEXT_NAMES.to_ours(name.removeprefix("text_model.")): tensor for name, tensor in tensors.items()}
    ours.pop("embeddings.position_ids", None)
    return config, ours.pop("embeddings.token_embedding.weight"), fuse_qkv(ours, _TEXT_NAMES.to_theirs)


def _convert_siglip(config: MoonViT3DConfig, tensors: Tensors) -> tuple[MoonViT3DConfig, Tensors]:
    """transformers 5 may save a `SiglipVisionModel` without the prefix."""
    prefixed = {"vision_model." + name.removeprefix("vision_model."): tensor for name, tensor in tensors.items()}
    return _convert(_SIGLIP_NAMES, config, prefixed)


SIGLIP = Family(
    read_config=_read_siglip,
    is_vision=lambda name: name.startswith(("vision_model.", "embeddings.", "encoder.", "post_layernorm.", "head.")),
    convert=_convert_siglip,
    their_name=_SIGLIP_NAMES.to_theirs,
)
SMOLVLM = Family(
    read_config=_read_smolvlm,
    is_vision=lambda name: name.startswith(("model.vision_model.", "model.connector.")),
    convert=lambda config, tensors: _convert(_SMOLVLM_NAMES, config, tensors),
    their_name=_SMOLVLM_NAMES.to_theirs,
)
