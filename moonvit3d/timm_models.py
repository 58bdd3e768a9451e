"""Importing this registers `moonvit3d_so400m` (Kimi K2.5's tower) and `moonvit3d_base_siglip` with timm.

They take normalised images, (B, C, H, W), or clips, (B, C, T, H, W), of any size. A clip is cut into groups of up
to 4 frames. Patches are not merged, and there is no projector. A model that was trained for retrieval keeps its head.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model, resolve_pretrained_cfg
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from moonvit3d import architectures
from moonvit3d._utils.checks import require_choice, require_number
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.model import MoonViT3D, dense
from moonvit3d.model.batches import pack_clips

__all__: list[str] = []  # timm adds the models' names


class MoonViT3DBackbone(nn.Module):
    """The tower, with timm's interface. Its methods take timm's usual arguments, and document only what differs.

    Args:
        model: Gives the tower and, if it has them, the attention pool and the trained vector head.
        num_classes: The classifier's outputs; 0 for no classifier.
        global_pool: "avg", "max", "map" (the attention pool, and the default where there is one), or "" for none.
        in_chans: Must be 3.
        drop_rate: Dropout before the classifier.
        drop_path_rate: Stochastic depth for each group of frames, rising from 0 in the first block to this in the last.
        img_size: Ignored, since every size works.

    Raises:
        ValueError: An option is not supported.
    """

    def __init__(
        self,
        model: MoonViT3D,
        *,
        num_classes: int = 0,
        global_pool: str | None = None,
        in_chans: int = 3,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        img_size: object = None,
    ) -> None:
        super().__init__()
        require_choice("in_chans", in_chans, (3,))
        if require_number("drop_path_rate", drop_path_rate, allow_zero=True) > 1:
            raise ValueError(f"drop_path_rate is a probability, so at most 1, not {drop_path_rate}.")
        blocks: Any = model.tower.blocks
        for index, block in enumerate(blocks):
            block.drop_path_rate = drop_path_rate * index / max(1, len(blocks) - 1)

        config = replace(model.config, merge_size=1, projector="none")
        self.tower, self.attn_pool = model.tower, model.vector_head.attention
        self.tower.config = config
        self.num_features = self.head_hidden_size = self.embed_dim = config.hidden_size
        self.num_prefix_tokens, self.in_chans = 0, in_chans
        self.feature_info = [
            {"module": f"tower.blocks.{index}", "num_chs": config.hidden_size, "reduction": config.patch_size}
            for index in range(config.num_hidden_layers)
        ]
        self.projection = model.vector_head.projection
        self.global_pool = self._own_pool = "avg" if self.attn_pool is None else "map"
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes, global_pool)
        self.train()

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier. The arguments are the constructor's, and `global_pool=None` keeps the pooling."""
        if global_pool is not None:
            require_choice("global_pool", global_pool, ("", "avg", "max", *(["map"] if self.attn_pool else [])))
            self.global_pool = global_pool
        weight, self.num_classes = self.tower.patch_embed.weight, num_classes
        self.head_hidden_size = self.tower.config.vector_size if self._uses_projection else self.num_features
        self.head = nn.Linear(self.head_hidden_size, num_classes).to(weight) if num_classes else nn.Identity()

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.tower.grad_checkpointing = enable

    def no_weight_decay(self) -> set[str]:
        return {"tower.positions.space", "tower.positions.time_weight", "attn_pool.latent"}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        blocks = [(r"^tower\.blocks\.(\d+)", None), (r"^tower\.final_norm", (99999,))]
        return {"stem": r"^tower\.(patch_embed|positions)", "blocks": blocks}

    def forward_features(self, x: Tensor) -> Tensor:
        """Run the tower.

        Args:
            x: Normalised images, (B, 3, H, W), or clips, (B, 3, T, H, W).

        Returns:
            (B, groups * rows * columns, C): the patches after the final norm, pooled over each group's frames.
            A trained vector head reads motion, so with one a clip keeps its frames: (B, T, rows * columns, C).

        Raises:
            ValueError: The input has another shape, or is smaller than a patch.
        """
        if dense.is_being_exported() or self.projection is not None:
            return self.forward_intermediates(x, 1, output_fmt="NLC")[0]
        features: Tensor = self.tower(*self._pack(x))
        return features.reshape(len(x), -1, self.num_features)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Gives (B, classes), or (B, C) with `pre_logits` or no classifier. Without pooling, the patch axis stays."""
        if self._uses_projection:
            groups = (x if x.ndim == 4 else x[:, None]).split(self.tower.config.frames_per_group, 1)
            vectors = [dense.group_vectors(each, self.attn_pool, self.projection) * each.shape[1] for each in groups]
            x = F.normalize(torch.stack(vectors).sum(0))
        elif self.global_pool == "map" and self.attn_pool:
            x = self.attn_pool(x)
        elif self.global_pool:
            x = x.flatten(1, -2).mean(1) if self.global_pool == "avg" else x.flatten(1, -2).amax(1)
        x = self.head_drop(x)
        output: Tensor = x if pre_logits else self.head(x)
        return output

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Give the result of `forward_features`, and the outputs of blocks from before any pooling.

        `indices` holds the blocks, or is a number n for the last n, or None for all. `norm` applies the final norm to
        each output. `output_fmt` is "NLC" or "NCHW", which for a clip is (B, C, T, rows, columns). `stop_early` skips
        the later blocks, and `intermediates_only` also leaves out the first result.
        """
        require_choice("output_fmt", output_fmt, ("NCHW", "NLC"))
        depth, size = len(self.tower.blocks), self.tower.config.patch_size
        layers, deepest = feature_take_indices(depth, indices)
        clips, last = self._as_clips(x), deepest if stop_early or intermediates_only else depth - 1
        if dense.is_being_exported():
            features = dense.clip_features(self.tower, clips.transpose(1, 2), [*layers, last])
        else:
            features = self.tower.forward_features(*self._pack(x), [*layers, last])
        *outputs, final = (y.reshape(x.shape[0], -1, self.num_features) for y in features)
        outputs = [self.tower.final_norm(y) if norm else y for y in outputs]
        if output_fmt == "NCHW":
            shape = *x.shape[2:-2], x.shape[-2] // size, x.shape[-1] // size
            outputs = [y.transpose(1, 2).unflatten(2, shape).contiguous() for y in outputs]
        if intermediates_only:
            return outputs
        frames = self.tower.final_norm(final).reshape(x.shape[0], clips.shape[2], -1, self.num_features)
        if self.projection is not None and x.ndim == 5:
            return frames, outputs
        return torch.cat([group.mean(1) for group in frames.split(self.tower.config.frames_per_group, 1)], 1), outputs

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the blocks after the last one in `indices`. `prune_norm` is ignored: the final norm always stays."""
        layers, deepest = feature_take_indices(len(self.tower.blocks), indices)
        self.tower.blocks = self.tower.blocks[: deepest + 1]
        if prune_head:
            self.attn_pool = self.projection = None
            self.reset_classifier(0, "")
        return list(layers)

    @property
    def _uses_projection(self) -> bool:
        """A trained vector head fits only the pooling that it was trained with."""
        return self.projection is not None and self.global_pool == self._own_pool

    def _as_clips(self, x: Tensor) -> Tensor:
        size = self.tower.config.patch_size
        if x.ndim not in (4, 5) or x.shape[1] != 3 or x.shape[-2] < size or x.shape[-1] < size:
            raise ValueError(
                f"Expected (B, 3, H, W) or (B, 3, T, H, W), at least {size} pixels a side, not {tuple(x.shape)}."
            )
        return x if x.ndim == 5 else x[:, :, None]

    def _pack(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return pack_clips(self._as_clips(x).transpose(1, 2), self.tower.config)


def _data_config(hub_id: str, size: int) -> dict[str, Any]:
    normalisation = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "interpolation": "bicubic", "crop_pct": 1.0}
    layers = {"first_conv": "tower.patch_embed", "classifier": "head", "num_classes": 0}
    return {"hf_hub_id": hub_id, "input_size": (3, size, size), "fixed_input_size": False} | normalisation | layers


default_cfgs = generate_default_cfgs(
    {
        "moonvit3d_so400m.kimi_k25": _data_config("moonshotai/Kimi-K2.5", 448),
        "moonvit3d_base_siglip.webli": _data_config("google/siglip-base-patch16-224", 224),
    }
)


def _create(variant: str, config: MoonViT3DConfig, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    """Weights come through our own loader, which fetches only the vision shards; timm does the rest."""
    cache_dir, frames_apart = options.pop("cache_dir", None), options.pop("frames_apart", None)
    if pretrained:
        where = resolve_pretrained_cfg(variant, options.get("pretrained_cfg"), options.get("pretrained_cfg_overlay"))
        model = MoonViT3D.from_pretrained(where.file or str(where.hf_hub_id), device="cpu", cache_dir=cache_dir)
    else:
        model = MoonViT3D(replace(config, projector="none"))
    if frames_apart is None and model.config.single_frames:  # a released 2D tower, which is about to be trained
        frames_apart = False
    model.config, model.tower.warns_of_order = model.config.with_method(frames_apart), False
    placement = {name: options.pop(name, None) for name in ("device", "dtype")}
    features = {"out_indices": options.pop("out_indices", min(3, len(model.tower.blocks))), "feature_cls": "getter"}
    backbone: nn.Module = build_model_with_cfg(
        MoonViT3DBackbone, variant, False, feature_cfg=features, model=model, **options
    )
    return backbone.to(**placement)


@register_model
def moonvit3d_so400m(pretrained: bool = False, **options: Any) -> nn.Module:
    """The vision tower of Kimi K2.5.

    Args:
        pretrained: Load the released weights.
        **options: timm's options, those of `MoonViT3DBackbone`, and `frames_apart`. A released tower attends jointly
            unless that is set; one that was trained on groups attends as it was trained.

    Returns:
        The backbone, in training mode.

    Raises:
        CheckpointError: The weights cannot be loaded.
    """
    return _create("moonvit3d_so400m", architectures.K25, pretrained, options)


@register_model
def moonvit3d_base_siglip(pretrained: bool = False, **options: Any) -> nn.Module:
    """SigLIP-base, inflated to 3D. Its arguments, result and errors are those of `moonvit3d_so400m`."""
    return _create("moonvit3d_base_siglip", architectures.SIGLIP_BASE, pretrained, options)
