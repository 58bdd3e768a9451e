"""The options of `moonvit3d serve`. `--help` imports this file, so it must not need torch or an extra."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from typer import Option

from moonvit3d._utils.checks import require_int
from moonvit3d._utils.files import expand_home
from moonvit3d.sampling import Sampling

MEGABYTE = 10**6


@dataclass(frozen=True, kw_only=True, repr=False)  # a repr would show the keys
class ServerSettings:
    host: Annotated[str, Option(help="Any but this machine's own loopback needs an API key.")] = "127.0.0.1"
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000
    api_key: Annotated[str | None, Option(envvar="MOONVIT3D_API_KEY", help="What clients must send.")] = None
    engine: Annotated[str | None, Option(metavar="URL", help="A vLLM server that answers chats.")] = None
    engine_api_key: Annotated[str | None, Option(envvar="MOONVIT3D_ENGINE_API_KEY", help="The engine's key.")] = None
    media_root: Annotated[Path | None, Option(metavar="FOLDER", help="Allow file: URLs under it.")] = None
    cache_mb: Annotated[int, Option(help="For the visual tokens of recent chats.")] = 1000
    limit_body_mb: Annotated[int, Option(help="The largest request.")] = 100
    limit_pixels: Annotated[int, Option(help="Per request: its images, and a frame of each video.")] = 2**27
    limit_frames: Annotated[int, Option(help="Sampled frames per request.")] = 2048
    limit_tokens: Annotated[int, Option(help="Visual tokens per request.")] = 2**17
    limit_group_patches: Annotated[int | None, Option(help="Default: 16,384, or what the model needs.")] = None
    limit_requests: Annotated[int, Option(help="Requests running or waiting.")] = 64
    search_model: str | None = None
    sampling: Sampling = field(default_factory=Sampling)  # a request's own options override it

    def __post_init__(self) -> None:
        require_int("--port", self.port, low=0, high=65535)
        require_int("--cache-mb", self.cache_mb, low=0)
        for name, value in vars(self).items():
            if name.startswith("limit_") and value is not None:
                require_int(f"--{name.replace('_', '-')}", value)
        for key in (self.api_key, self.engine_api_key):
            if key is not None and not (key and all("!" <= character <= "~" for character in key)):
                raise ValueError("An API key must be one or more ASCII characters, without spaces.")
        if self.host not in ("127.0.0.1", "localhost", "::1") and self.api_key is None:
            raise ValueError(f"Others may reach {self.host!r}, so it needs an API key: MOONVIT3D_API_KEY or --api-key.")

        if self.engine is not None:
            url = urlsplit(self.engine)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError(f"The engine {self.engine!r} is not a URL. Give one such as http://127.0.0.1:8001.")
        if self.media_root is not None:
            object.__setattr__(self, "media_root", root := expand_home(self.media_root).absolute())
            if not root.is_dir():
                raise ValueError(f"{root}: the media root is not a folder. Check the path.")
