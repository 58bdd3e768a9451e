"""Images and videos in, tokens and vectors out."""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Self, overload

import torch
from torch import Tensor

from moonvit3d._utils.paths import StrPath
from moonvit3d._utils.progress import progress_bar
from moonvit3d._utils.validation import require_choice
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference import pipeline
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.planning import planned_flops
from moonvit3d.inference.text_encoder import TextEncoder
from moonvit3d.media import DECODERS, Media
from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling, sampling_or_default


class Encoder:
    """A `MoonViT3D` with everything between it and a file."""

    def __init__(self, model: MoonViT3D, *, decoder: str = "pyav") -> None:
        if not isinstance(model, MoonViT3D):
            raise ValueError(f"Encoder takes a MoonViT3D, not {model!r}. To load one, use Encoder.from_pretrained.")
        require_choice("decoder", decoder, DECODERS)
        self.model = model
        self.decoder = decoder

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        quantize: str | None = None,
        decoder: str = "pyav",
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load from a hub id or a folder. Only files that hold vision tensors are fetched.

        By default it runs on a GPU if there is one, in bfloat16 there and in float32 on a CPU.
        """
        require_choice("decoder", decoder, DECODERS)
        model = MoonViT3D.from_pretrained(
            source,
            device=device,
            dtype=dtype,
            backend=backend,
            quantize=quantize,
            revision=revision,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
        )
        return cls(model, decoder=decoder)

    @property
    def config(self) -> MoonViT3DConfig:
        return self.model.config

    @overload
    def encode(  # type: ignore[overload-overlap]
        self,
        media: list[Any] | tuple[Any, ...],
        sampling: Sampling | None = None,
        *,
        tokens: bool = True,
        progress: bool = False,
    ) -> list[Embedding]: ...

    @overload
    def encode(
        self, media: object, sampling: Sampling | None = None, *, tokens: bool = True, progress: bool = False
    ) -> Embedding: ...

    def encode(
        self, media: Media, sampling: Sampling | None = None, *, tokens: bool = True, progress: bool = False
    ) -> Embedding | list[Embedding]:
        """One input gives an `Embedding`. A list is several inputs, which share batches, and gives a list."""
        sampling = sampling_or_default(sampling)
        several = isinstance(media, list | tuple)
        inputs = list(media) if several else [media]
        total = planned_flops(inputs, self.config, sampling) if progress else None
        embeddings = []
        with progress_bar("Encoding", total, show=progress) as advance:
            jobs = map(pipeline.Job, inputs)
            results = pipeline.embed_each(self.model, jobs, sampling, self.decoder, keep_tokens=tokens, advance=advance)
            with closing(results):
                for result in results:
                    if isinstance(result, Exception):
                        raise result
                    embeddings.append(result)
        return embeddings if several else embeddings[0]

    def stream(self, media: Media, sampling: Sampling | None = None) -> Generator[Embedding, None, None]:
        """One `Embedding` per encoded group, in constant memory. Decoding stops when the loop is left."""
        sampling, identity = sampling_or_default(sampling), self.model.identity
        jobs = [pipeline.Job(media)]
        events = pipeline.run(
            self.model, jobs, sampling, self.decoder, keep_tokens=True, at_once=sampling.skip_unchanged
        )
        with closing(events):
            for event in events:
                if isinstance(event, pipeline.Encoded):
                    collector = pipeline.Collector(self.config, identity, sampling)
                    collector.add(event)
                    yield collector.finish()
                elif isinstance(event, pipeline.Finished) and event.error:
                    raise event.error

    def encode_text(self, texts: str | Sequence[str]) -> Tensor:
        """float32 unit vectors, (texts, hidden), to compare with `vectors`. One string counts as a list of one."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ValueError("encode_text takes a string, or a list of one or more strings.")
        return self._text_encoder(texts)

    def save_pretrained(self, folder: StrPath) -> None:
        """Write a standalone folder that loads back bit for bit, with the text encoder if there is one."""
        self.model.save_pretrained(folder)

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        if self.model.text_encoder_files is None:
            raise ValueError(f"{self.model.identity} has no text encoder. SigLIP models have one.")
        return TextEncoder(self.model.text_encoder_files, self.model.device, self.model.dtype)

    def __repr__(self) -> str:
        model, identity = self.model, self.model.identity
        with torch.no_grad():
            backend = model.tower.ops().name
        quantize = f", quantize={identity.quantize!r}" if identity.quantize else ""
        return (
            f"Encoder(source={identity.source!r}, device='{model.device}', dtype={model.dtype}, "
            f"backend={backend!r}{quantize}, decoder={self.decoder!r})"
        )
