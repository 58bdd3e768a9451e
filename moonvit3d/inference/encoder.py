"""Images and videos in, tokens and vectors out."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor

from moonvit3d._utils.checks import require_choice, require_int, require_template
from moonvit3d._utils.console import progress_bar
from moonvit3d._utils.files import StrPath
from moonvit3d._utils.text import fill_template
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference import pipeline
from moonvit3d.inference.batcher import Batcher
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.jobs import EncodedGroup, Finished, Job
from moonvit3d.inference.runner import Runner
from moonvit3d.inference.text_encoder import TextEncoder
from moonvit3d.media import DECODERS, Media
from moonvit3d.model import MoonViT3D
from moonvit3d.sampling import Sampling, resolve_sampling, sampling_or_default

MediaList = list[Any] | tuple[Any, ...]


class Encoder:
    """Decodes, preprocesses and encodes images and videos.

    Args:
        model: The network.
        decoder: "pyav" or "decord".
        workers: Threads that open, decode and resize. By default as many as torch uses, up to 8. The results do not
            depend on it.
        sampling: Defaults for the options that a call's sampling leaves unset. A VLM's encoder has the VLM's.

    Raises:
        ValueError: An argument is of the wrong kind.
    """

    def __init__(
        self, model: MoonViT3D, *, decoder: str = "pyav", workers: int | None = None, sampling: Sampling | None = None
    ) -> None:
        if not isinstance(model, MoonViT3D):
            raise ValueError(f"Encoder takes a MoonViT3D, not {model!r}. To load one, use Encoder.from_pretrained.")
        check_feed(decoder, workers)
        self.model = model
        self.decoder = decoder
        self.workers = workers
        self.sampling = sampling_or_default(sampling or model.saved_sampling)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
        quantize: str | None = None,
        frames_apart: bool | None = None,
        decoder: str = "pyav",
        workers: int | None = None,
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a checkpoint from a hub id or a folder. Only files that hold vision tensors are fetched.

        `decoder` and `workers` are as for `Encoder`. `MoonViT3D.from_pretrained` describes the other arguments and
        the errors.
        """
        check_feed(decoder, workers)
        model = MoonViT3D.from_pretrained(
            source,
            device=device,
            dtype=dtype,
            backend=backend,
            quantize=quantize,
            frames_apart=frames_apart,
            revision=revision,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
        )
        return cls(model, decoder=decoder, workers=workers)

    @property
    def config(self) -> MoonViT3DConfig:
        return self.model.config

    def resolve(self, sampling: Sampling | None) -> Sampling:
        """A call's sampling, filled in from the encoder's own, and then from the config."""
        given = sampling_or_default(sampling).over(self.sampling)
        resolved = resolve_sampling(given, self.config)
        # Joint attention stays unset, so that on Moonshot's models `Embedding.sampling` equals the caller's.
        return resolved if resolved.frames_apart else replace(resolved, frames_apart=given.frames_apart)

    @overload
    def encode(
        self, media: MediaList, sampling: Sampling | None = None, *,
        tokens: bool = True, progress: bool = False, on_error: Literal["raise"] = "raise",
    ) -> list[Embedding]: ...  # fmt: skip

    @overload
    def encode(
        self, media: MediaList, sampling: Sampling | None = None, *,
        tokens: bool = True, progress: bool = False, on_error: Literal["return"],
    ) -> list[Embedding | Exception]: ...  # fmt: skip

    @overload
    def encode(
        self, media: Media, sampling: Sampling | None = None, *, tokens: bool = True, progress: bool = False
    ) -> Embedding: ...

    def encode(
        self,
        media: "Media | MediaList",
        sampling: Sampling | None = None,
        *,
        tokens: bool = True,
        progress: bool = False,
        on_error: Literal["raise", "return"] = "raise",
    ) -> Any:
        """Encode one input, or a list of inputs, which share batches.

        Args:
            media: An image or a video, or a list of them.
            sampling: Which frames to use, and how large.
            tokens: Whether to keep the tokens as well as the vectors.
            progress: Show a progress bar on stderr.
            on_error: With "return", an input that fails has its error in its place, and the others go on.

        Returns:
            An `Embedding`, or for a list one per input.

        Raises:
            MediaError: An input cannot be read, or its tokens would not fit in memory.
            MemoryError: One group alone is too large for the device.
            ValueError: The model's output for an input is not finite.
        """
        require_choice("on_error", on_error, ("raise", "return"))
        inputs = media if isinstance(media, list | tuple) else [media]
        sampling = self.resolve(sampling)
        jobs = [Job(each, sampling, keep_tokens=tokens) for each in inputs]
        outputs = []
        with progress_bar("Encoding", len(jobs), show=progress) as advance:
            results = pipeline.embed_each(
                self.model, jobs, decoder=self.decoder, workers=self.workers, advance=advance, count_inputs=True
            )
            with closing(results):
                for result in results:
                    if result.error and on_error == "raise":
                        raise result.error
                    outputs.append(result.error or result.embedding)
        return outputs if inputs is media else outputs[0]

    def stream(self, media: Media, sampling: Sampling | None = None) -> Generator[Embedding, None, None]:
        """Encode a video of any length in constant memory. Decoding stops when the loop is left.

        Args:
            media: An image or a video, which may be live.
            sampling: Which frames to use, and how large.

        Yields:
            One `Embedding` per encoded group.

        Raises:
            MediaError: The input cannot be read. The other errors are those of `encode`.
        """
        sampling, identity = self.resolve(sampling), self.model.identity
        job = Job(media, sampling, keep_tokens=True, at_once=sampling.skip_unchanged)
        batcher = Batcher(self.model, [job], decoder=self.decoder, workers=self.workers)
        with closing(pipeline.run(batcher, Runner(self.model))) as events:
            for _, event in events:
                if isinstance(event, EncodedGroup):
                    collector = pipeline.Collector(self.config, identity, sampling)
                    collector.add(event)
                    yield collector.finish()
                elif isinstance(event, Finished) and event.error:
                    raise event.error

    def encode_text(self, texts: str | Sequence[str], *, template: str | None = None) -> Tensor:
        """Encode texts, to compare with `vectors`.

        Args:
            texts: One string counts as a list of one.
            template: Each text replaces the `{}` in it, unless the text already fits the template. The default is
                the one that the model was trained with, if any.

        Returns:
            float32 unit vectors, (texts, width).

        Raises:
            ValueError: The model has no text encoder, there is no text, or the template has no `{}`.
        """
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ValueError("encode_text takes a string, or a list of one or more strings.")
        if template:
            require_template(template)
        return self.text_encoder(fill_template(template or self.config.text_template, texts))

    def save_pretrained(self, folder: StrPath) -> None:
        """Write the model and its text encoder to `folder`. See `MoonViT3D.save_pretrained`."""
        self.model.save_pretrained(folder)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        if self.model.text_encoder_files is None:
            raise ValueError(f"{self.model.identity} has no text encoder. SigLIP models have one.")
        return TextEncoder(self.model.text_encoder_files, self.model.device, self.model.dtype)

    def __repr__(self) -> str:
        model, identity = self.model, self.model.identity
        with torch.no_grad():
            backend = model.tower.resolve_backend()
        kernels = f", kernels={backend.kernels!r}" if backend.kernels else ""
        quantize = f", quantize={identity.quantize!r}" if identity.quantize else ""
        return (
            f"Encoder(source={identity.source!r}, device='{model.device}', dtype={model.dtype}, "
            f"backend={backend.name!r}{kernels}{quantize}, frames_apart={self.config.frames_apart}, "
            f"decoder={self.decoder!r})"
        )


def check_feed(decoder: str, workers: int | None) -> None:
    require_choice("decoder", decoder, DECODERS)
    if workers is not None:
        require_int("workers", workers)
