"""A request's media: from URLs to open inputs that are within the limits. Nothing is fetched."""

import asyncio
import hashlib
import io
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import anyio
from anyio import to_thread

from moonvit3d._utils.text import is_data_url, read_data_url
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.inference.encoder import Encoder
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
    """The content of a data: URL. A subclass can be given a `name`."""


@dataclass(frozen=True)
class OpenInputs:
    """The open images and videos of one request, in reading order. They are decoded in child processes."""

    config: MoonViT3DConfig
    settings: ServerSettings
    cancellation: Cancellation
    sources: list[Source] = field(default_factory=list)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call, on a thread, a function that reads these inputs. If the client leaves, its decoding ends."""
        call = asyncio.ensure_future(to_thread.run_sync(function, *arguments))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            self.cancellation.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(call, return_exceptions=True)
            raise

    def check_frames(self, sampling: Sampling) -> None:
        frames, remedy = 0, "In its sampling, set fps, num_frames or end_seconds."
        for source in self.sources:
            frames += plan(source, self.config, sampling).frames
            _check(source, frames, self.settings.limit_frames, "sampled frames", remedy)

    def check_tokens(self, jobs: Sequence[Job]) -> None:
        """Checks the request's visual tokens, and the patches of its largest group. Each source has one job."""
        config, settings = self.config, self.settings
        tokens, group_limit = 0, settings.limit_group_patches or _usual_group_patches(config, settings.sampling)
        for source, job in zip(self.sources, jobs, strict=True):
            planned = plan(source, config, job.sampling)
            tokens += len(job.samples) * config.count_tokens(*planned.grid_hw) if job.samples else planned.tokens
            _check(source, tokens, settings.limit_tokens, "visual tokens", "In its sampling, set max_tokens.")

            frames = min(planned.frames, job.sampling.frames_per_group or config.frames_per_group)
            patches = frames * planned.grid_hw[0] * planned.grid_hw[1]
            _check(source, patches, group_limit, "patches in a group", "In its sampling, lower max_patches.")


@asynccontextmanager
async def open_inputs(
    urls: Mapping[str, str], settings: ServerSettings, encoder: Encoder, *, digests: bool = False
) -> AsyncIterator[OpenInputs]:
    """Opens each URL. Errors name an input by its key in `urls`, so they never show a path on this machine."""
    pixel_limit.set(min(settings.limit_pixels, MAX_PIXELS))  # for this request's task, and the threads that it uses

    def open_one(name: str, url: str) -> None:
        file: Any = stack.enter_context(_open_url(name, url, settings.media_root))
        file.path, file.name = getattr(file, "name", None), name  # messages use the name, and the decoder the path
        inputs.sources.append(source := stack.enter_context(open_media(file, encoder.decoder)))
        pixels = sum(each.width * each.height for each in inputs.sources)  # they may all be decoded at once
        _check(source, pixels, settings.limit_pixels, "pixels", "Scale the inputs down, or send fewer.")
        if digests:
            file.seek(0)
            source.digest = hashlib.file_digest(file, "sha256").digest()

    with isolated_decoding() as cancellation, ExitStack() as stack:
        inputs = OpenInputs(encoder.config, settings, cancellation)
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

    # Every failure gets the same answer, so that a client cannot learn which files exist outside the root.
    refusal = ApiError(403, f"{name}: is not a readable file under the media root. Give its absolute path, as file:///")
    try:
        parts, real_root = urlsplit(url[:_MAX_URL_CHARACTERS], allow_fragments=False), root.resolve()
        name_in_url = unquote(parts.path, errors="surrogateescape")
        named = root / (name_in_url[1:] if Path(name_in_url[1:]).drive else name_in_url)  # as in file:///C:/media
        # Check the text first. If root/../x/../root/file were resolved, its success would show that x exists.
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


def _check(source: Source, count: int, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{source.name}: takes the request to {count:,} {unit}, over the limit of {limit:,}. {remedy}")


def _usual_group_patches(config: MoonViT3DConfig, sampling: Sampling) -> int:
    """The model's largest group, plus a quarter, because each side is rounded up after `max_patches` applies."""
    frame = sampling.max_patches or config.max_frame_patches
    usual = max(config.max_image_patches, frame * (sampling.frames_per_group or config.frames_per_group))
    return max(_LEAST_GROUP_PATCHES, usual + usual // 4)
