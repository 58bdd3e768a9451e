"""A request's media: from URLs to open inputs that are within the limits. Nothing is fetched."""

import asyncio
import hashlib
import io
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import anyio
from anyio import to_thread

from moonvit3d._utils.text import is_data_url, read_data_url
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.planning import plan
from moonvit3d.media import Source, open_media
from moonvit3d.media.source import MAX_PIXELS, pixel_limit
from moonvit3d.sampling import Sampling
from moonvit3d.serve.responses import ApiError
from moonvit3d.serve.settings import Settings

T = TypeVar("T")
_LEAST_GROUP_PATCHES = 16384


class _Interruptible:
    """A thread cannot be cancelled, but its next read can fail."""

    is_interrupted = False

    def read(self, size: int | None = -1, /) -> Any:
        if self.is_interrupted:
            raise OSError("the client left")
        return super().read(size)  # type: ignore[misc]


class _Upload(_Interruptible, io.BytesIO):
    pass


class _LocalFile(_Interruptible, io.FileIO):
    pass


class Inputs:
    """The open images and videos of one request, in reading order."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.files: list[_Upload | _LocalFile] = []

    def digests(self) -> list[bytes]:
        for file in self.files:
            file.seek(0)
        return [hashlib.file_digest(file, "sha256").digest() for file in self.files]

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call, on a thread, a function that reads these inputs. If the client leaves, it ends at its next read."""
        call = asyncio.ensure_future(to_thread.run_sync(function, *arguments))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            for file in self.files:
                file.is_interrupted = True
            with anyio.CancelScope(shield=True):
                await asyncio.gather(call, return_exceptions=True)
            raise


@asynccontextmanager
async def open_inputs(urls: Mapping[str, str], settings: Settings, decoder: str) -> AsyncIterator[Inputs]:
    """Probe each URL. Errors call it by its key, and so never show a path on this machine."""
    inputs = Inputs()
    pixel_limit.set(min(settings.limits.pixels, MAX_PIXELS))  # for this request's task, and the threads that it uses

    def open_one(name: str, url: str) -> None:
        inputs.files.append(file := _open_url(name, url, settings.media_root))
        stack.callback(file.close)
        file.name = name
        inputs.sources.append(stack.enter_context(open_media(file, decoder)))
        check_pixels(inputs.sources, settings)

    with ExitStack() as stack:
        for name, url in urls.items():
            await inputs.run(open_one, name, url)
        yield inputs


def _open_url(name: str, url: str, root: Path | None) -> _Upload | _LocalFile:
    if is_data_url(url):
        return _Upload(read_data_url(url, name))
    if url[:5].lower() != "file:":
        raise ValueError(f"{name}: this server fetches no URL. Send the content as a data: URL.")
    if root is None:
        raise ApiError(403, f"{name}: file: URLs need a server with --media-root. Send the content as a data: URL.")

    # One answer for all that cannot be read, so that nobody learns what exists outside the root.
    refusal = ApiError(403, f"{name}: is no readable file under the media root. Give its absolute path, as file:///...")
    try:
        parts = urlsplit(url, allow_fragments=False)
        path = (root / unquote(parts.path, errors="surrogateescape")).resolve(strict=True)
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(root) or not path.is_file():
            raise refusal
        file = _LocalFile(path, opener=lambda at, flags: os.open(at, flags | os.O_NOFOLLOW | os.O_NONBLOCK))
    except (OSError, ValueError, RuntimeError) as error:  # a loop of links is a RuntimeError
        raise refusal from error
    if Path(f"/proc/self/fd/{file.fileno()}").resolve() != path:  # a folder became a link since the check
        file.close()
        raise refusal
    return file


def check_pixels(sources: Sequence[Source], settings: Settings) -> None:
    """They count together, since all of a request's inputs can be decoded at once."""
    pixels = sum(source.width * source.height for source in sources)
    _check(sources[-1], pixels, settings.limits.pixels, "pixels", "Scale the inputs down, or send fewer.")


def check_frames(sources: Sequence[Source], sampling: Sampling, config: MoonViT3DConfig, settings: Settings) -> None:
    frames, remedy = 0, "In its sampling, set fps, num_frames or end_seconds."
    for source in sources:
        frames += plan(source, config, sampling).frames
        _check(source, frames, settings.limits.frames, "sampled frames", remedy)


def check_tokens(
    sources: Sequence[Source], samplings: Sequence[Sampling], config: MoonViT3DConfig, settings: Settings
) -> None:
    """The request's visual tokens, and the patches of its largest group."""
    tokens, group_limit = 0, settings.limits.group_patches or _usual_group_patches(config, settings.sampling)
    for source, sampling in zip(sources, samplings, strict=True):
        planned = plan(source, config, sampling)
        tokens += planned.tokens
        _check(source, tokens, settings.limits.tokens, "visual tokens", "In its sampling, set max_tokens.")

        frames = min(planned.frames, sampling.frames_per_group or config.frames_per_group)
        patches = frames * planned.grid_hw[0] * planned.grid_hw[1]
        _check(source, patches, group_limit, "patches in a group", "In its sampling, lower max_patches.")


def _check(source: Source, count: int, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{source.name}: takes the request to {count:,} {unit}, over the limit of {limit:,}. {remedy}")


def _usual_group_patches(config: MoonViT3DConfig, sampling: Sampling) -> int:
    """With a quarter to spare, since `max_patches` is a ceiling before each side is rounded up."""
    frame = sampling.max_patches or config.max_frame_patches
    usual = max(config.max_image_patches, frame * (sampling.frames_per_group or config.frames_per_group))
    return max(_LEAST_GROUP_PATCHES, usual + usual // 4)
