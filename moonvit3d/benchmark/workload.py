"""What one series runs: a model, a frame size, a kind of attention and a precision, in our code or in transformers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from moonvit3d._utils.checks import require_choice, require_extra, require_int
from moonvit3d.architectures import is_architecture
from moonvit3d.config import MAX_GROUP_FRAMES, MoonViT3DConfig
from moonvit3d.inference.encoder import Encoder
from moonvit3d.inference.planning import Plan, plan, read_config
from moonvit3d.media import Clip
from moonvit3d.media.source import check_size
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.model.layout import PackedLayout
from moonvit3d.model.loading import resolve_running
from moonvit3d.model.tower import Tower
from moonvit3d.preprocess import cost, pack
from moonvit3d.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Fields without a comment are the options of `Encoder.from_pretrained`."""

    model: str  # a hub id, a folder, or the name of an architecture to build with random weights
    width: int
    height: int
    attention: str = "group"  # or "frame" or "full", neither of which pools over time
    layers: int | None = None  # only the first blocks, and then no projector, which would outweigh them
    device: str | None = None
    dtype: str | None = None
    backend: str = "auto"
    quantize: str | None = None
    keep_output: bool = False  # `encode` instead of `stream`
    is_peer: bool = False  # transformers' model instead of ours

    def __post_init__(self) -> None:
        check_size("--size", self.width, self.height)
        require_choice("--attention", self.attention, ("frame", "group", "full"))
        require_choice("--quantize", self.quantize, (None, "int8"))

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        return resolve_running(lambda: self.config, self.device, self.dtype, self.backend, self.quantize)[:2]

    @cached_property
    def own_config(self) -> MoonViT3DConfig:
        return read_config(self.model)

    @property
    def config(self) -> MoonViT3DConfig:
        depth = self.own_config.num_hidden_layers
        layers = depth if self.layers is None else require_int("--layers", self.layers, 1, depth)
        projector = self.own_config.projector if layers == depth else "none"
        unlimited = replace(self.own_config, max_video_patches=None, max_video_frames=None, single_frames=False)
        return replace(unlimited, num_hidden_layers=layers, projector=projector, frames_per_group=MAX_GROUP_FRAMES)

    @property
    def sampling(self) -> Sampling:
        """Every frame is taken, at the size that was asked for, whatever the checkpoint's own limits."""
        patch = self.config.patch_size
        return Sampling(
            fps=2,
            max_patches=max(1, self.width // patch) * max(1, self.height // patch),
            frames_per_group=MAX_GROUP_FRAMES if self.attention == "group" else 1,
            frames_apart=False,
        )

    @property
    def setting(self) -> dict[str, Any]:
        """What tells this series from another in the results."""
        layers, depth = self.config.num_hidden_layers, self.own_config.num_hidden_layers
        return {
            "model": self.model,
            "random_weights": is_architecture(self.model),
            "layers": f"{layers} of {depth}" if layers < depth else "all",
            "projector_dropped": self.config.projector != self.own_config.projector,
            "size": f"{self.width}x{self.height}",
            "attention": self.attention,
            "backend": "transformers" if self.is_peer else self.backend,
            "precision": self.quantize or str(self.placement[1]).removeprefix("torch."),
            "keep_output": self.keep_output,
        }

    def clip(self, frames: int) -> Clip:
        """One frame of noise, repeated without copies, so that the input takes no memory."""
        noise = np.random.default_rng(0).integers(0, 256, (self.height, self.width, 3), dtype=np.uint8)
        return Clip(np.broadcast_to(noise, (frames, *noise.shape)), fps=2)

    def plan(self, frames: int) -> Plan:
        planned = plan(self.clip(frames), self.config, self.sampling)
        if self.attention != "full":
            return planned
        whole, apart = (cost.group_flops(self.config, (frames, *planned.grid_hw), each) for each in (False, True))
        return replace(planned, groups=1, flops=planned.flops + whole - apart)

    def load(self) -> MoonViT3D:
        device, dtype = self.placement
        if is_architecture(self.model):
            model = MoonViT3D(self.config, backend=self.backend).to(device, dtype).eval()
        else:
            model = MoonViT3D.from_pretrained(self.model, device=device, dtype=dtype, backend=self.backend)
            model.config = self.config
            del model.tower.blocks[self.config.num_hidden_layers :]
            if self.config.projector == "none":
                model.projector = Projector(self.config)
        if self.quantize:
            model.quantize_int8()
        return model

    def runner(self) -> Callable[[Clip], object]:
        """A function that takes a clip from its pixels to its tokens, and waits for the device."""
        if self.is_peer:
            return self._in_one_call(_peer_model(self.config, *self.placement))
        model = self.load()
        if self.attention == "full":
            model.config = model.config.with_method(frames_apart=False)
            model.tower.__class__ = _FullAttentionTower
            return self._in_one_call(model)
        encoder, sampling = Encoder(model), self.sampling
        if self.keep_output:
            return lambda clip: encoder.encode(clip, sampling)
        return lambda clip: deque(encoder.stream(clip, sampling), maxlen=0)

    def _in_one_call(self, model: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Clip], object]:
        @torch.no_grad()
        def run(clip: Clip) -> float:
            packed = pack([clip], self.config, self.sampling)
            return model(packed.pixel_values, packed.grid_thw).flatten()[0].item()

        return run


def peers_of(workloads: list[Workload]) -> list[Workload]:
    """The same series in transformers, which has K2.5 on frames and groups, and SigLIP on frames."""
    require_extra("transformers", "--peer")
    config, device = workloads[0].own_config, str(workloads[0].placement[0])
    is_k25 = (config.time_embedding, config.norm, config.projector) == ("sinusoid", "layernorm", "prenorm_mlp")
    kinds = ("frame", "group") if is_k25 else ("frame",) if config.vector_pooling == "attention" else ()
    peers = [replace(each, is_peer=True, device=device, quantize=None) for each in workloads if each.attention in kinds]
    if not peers:
        print("transformers has no such series. It has K2.5 with --attention frame or group, and SigLIP with frame.")
    return list({str(each.setting): each for each in peers}.values())  # our back ends share one


class _FullAttentionTower(Tower):
    def _layout(self, pixel_values: Tensor, grid_thw: Tensor, frames_apart: bool = False) -> PackedLayout:
        layout = super()._layout(pixel_values, grid_thw)
        one = layout.sequences._replace(cu_seqlens=layout.sequences.cu_seqlens[[0, -1]], max_seqlen=len(pixel_values))
        return layout._replace(sequences=one)


def _peer_model(
    config: MoonViT3DConfig, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor, Tensor], Tensor]:
    """transformers' model of the same shape, with random weights, on our packed input."""
    import transformers
    from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25MultimodalProjection

    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size"
    sizes = {name: getattr(config, name) for name in names}
    if config.vector_pooling == "attention":
        side = config.position_table_size[0] * config.patch_size
        siglip: Any = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes, image_size=side))
        siglip.to(device, dtype).eval()

        def run_siglip(patches: Tensor, grid_thw: Tensor) -> Any:
            _, rows, columns = grid_thw[0].tolist()
            images = rearrange(patches, "(t h w) c ph pw -> t c (h ph) (w pw)", h=rows, w=columns)
            return siglip(images.to(device, dtype), interpolate_pos_encoding=True).pooler_output

        return run_siglip

    host: Any = transformers.Kimi_K25Config(vision_config=sizes, projection_hidden_size=config.hidden_size)
    host.text_config.hidden_size = config.token_size
    projector = torch.nn.Identity() if config.projector == "none" else Kimi_K25MultimodalProjection(host)
    parts = torch.nn.ModuleList([transformers.Kimi_K25VisionModel(host.vision_config), projector])
    tower: Any = parts.to(device, dtype).eval()[0]
    tower.set_attn_implementation("sdpa")
    return lambda patches, grid_thw: parts[1](tower(patches.to(device, dtype), grid_thw.to(device)).pooler_output)
