"""A request's media: from URLs to open inputs that are within the limits. Nothing is fetched."""

import asyncio
import hashlib
import io
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import anyio
from anyio import to_thread

from moonvit3d._utils.text import is_data_url, read_data_url
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.jobs import Job
from moonvit3d.inference.planning import plan
from moonvit3d.media import Cancellation, Source, isolated_decoding, open_media
from moonvit3d.media.source import MAX_PIXELS, pixel_limit
from moonvit3d.sampling import Sampling
from moonvit3d.serve.responses import ApiError
from moonvit3d.serve.settings import ServerSettings

T = TypeVar("T")
_NO_LINK_OR_PIPE = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)  # Windows has neither
_LEAST_GROUP_PATCHES = 16384
_MAX_URL_CHARACTERS = 2**14  # of a file: URL; no path is that long


class _Upload(io.BytesIO):
    """Unlike its base, it can be given a name."""


class OpenInputs:
    """The open images and videos of one request, in reading order. They are decoded in child processes."""

    def __init__(self, cancellation: Cancellation) -> None:
        self.sources: list[Source] = []
        self._cancellation = cancellation

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call, on a thread, a function that reads these inputs. If the client leaves, its decoding ends."""
        call = asyncio.ensure_future(to_thread.run_sync(function, *arguments))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            self._cancellation.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(call, return_exceptions=True)
            raise


@asynccontextmanager
async def open_inputs(
    urls: Mapping[str, str], settings: ServerSettings, decoder: str, *, digests: bool = False
) -> AsyncIterator[OpenInputs]:
    """Probe each URL. Errors call it by its key, and so never show a path on this machine."""
    pixel_limit.set(min(settings.limits.pixels, MAX_PIXELS))  # for this request's task, and the threads that it uses

    def open_one(name: str, url: str) -> None:
        file: Any = stack.enter_context(_open_url(name, url, settings.media_root))
        file.path, file.name = getattr(file, "name", None), name  # messages use the name, and the decoder the path
        inputs.sources.append(source := stack.enter_context(open_media(file, decoder)))
        check_pixels(inputs.sources, settings)
        if digests:
            file.seek(0)
            source.digest = hashlib.file_digest(file, "sha256").digest()

    with isolated_decoding() as cancellation, ExitStack() as stack:
        inputs = OpenInputs(cancellation)
        for name, url in urls.items():
            await inputs.run(open_one, name, url)
        yield inputs


def _open_url(name: str, url: str, root: Path | None) -> _Upload | io.FileIO:
    if is_data_url(url):
        return _Upload(read_data_url(url, name))
    if url[:5].lower() != "file:":
        raise ValueError(f"{name}: this server fetches no URL. Send the content as a data: URL.")
    if root is None:
        raise ApiError(403, f"{name}: file: URLs need a server with --media-root. Send the content as a data: URL.")

    # One answer for all that cannot be read, so that nobody learns what exists outside the root.
    refusal = ApiError(403, f"{name}: is no readable file under the media root. Give its absolute path, as file:///...")
    try:
        parts, real_root = urlsplit(url[:_MAX_URL_CHARACTERS], allow_fragments=False), root.resolve()
        name_in_url = unquote(parts.path, errors="surrogateescape")
        named = root / (name_in_url[1:] if Path(name_in_url[1:]).drive else name_in_url)  # as in file:///C:/media
        # Before the file system is asked anything, since a way out and back in would tell what lies on it.
        inside = next((named.relative_to(each) for each in (root, real_root) if named.is_relative_to(each)), None)
        if parts.netloc not in ("", "localhost") or inside is None or ".." in inside.parts:
            raise refusal
        path = (real_root / inside).resolve(strict=True)
        if not path.is_relative_to(real_root) or not path.is_file():
            raise refusal
        file = io.FileIO(path, opener=lambda at, flags: os.open(at, flags | _NO_LINK_OR_PIPE))
    except (OSError, ValueError, RuntimeError) as error:  # a loop of links is a RuntimeError
        raise refusal from error
    # A folder may have become a link since the check. Linux says what was opened; elsewhere we can only look again.
    opened = Path(f"/proc/self/fd/{file.fileno()}") if sys.platform == "linux" else path
    with suppress(OSError, RuntimeError):
        if opened.resolve() == path and os.path.samestat(opened.stat(), os.fstat(file.fileno())):
            return file
    file.close()
    raise refusal


def check_pixels(sources: Sequence[Source], settings: ServerSettings) -> None:
    """They count together, since all of a request's inputs can be decoded at once."""
    pixels = sum(source.width * source.height for source in sources)
    _check(sources[-1], pixels, settings.limits.pixels, "pixels", "Scale the inputs down, or send fewer.")


def check_frames(
    sources: Sequence[Source], sampling: Sampling, config: MoonViT3DConfig, settings: ServerSettings
) -> None:
    frames, remedy = 0, "In its sampling, set fps, num_frames or end_seconds."
    for source in sources:
        frames += plan(source, config, sampling).frames
        _check(source, frames, settings.limits.frames, "sampled frames", remedy)


def check_tokens(jobs: Sequence[Job], config: MoonViT3DConfig, settings: ServerSettings) -> None:
    """The request's visual tokens, and the patches of its largest group."""
    tokens, group_limit = 0, settings.limits.group_patches or _usual_group_patches(config, settings.sampling)
    for job in jobs:
        source, sampling = job.media, job.sampling
        assert isinstance(source, Source)
        planned = plan(source, config, sampling)
        tokens += planned.tokens if job.samples is None else len(job.samples) * config.count_tokens(*planned.grid_hw)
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
