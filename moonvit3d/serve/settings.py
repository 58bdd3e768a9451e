"""What a server lets in, and how much."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from moonvit3d._utils.checks import require_int
from moonvit3d._utils.files import expand_home
from moonvit3d.sampling import Sampling

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one request may ask for, and how many requests may be running or waiting."""

    body_bytes: int
    pixels: int  # its images, and one frame of each video, together and before resizing
    frames: int  # sampled; an image counts as one
    tokens: int  # visual ones; and those of an answer that this server generates
    group_patches: int | None  # nothing can interrupt a group. None follows the model and the sampling
    requests: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_int(f"The limit on {name.replace('_', ' ')}", value)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Everything about a server but its model. `moonvit3d serve --help` describes the fields."""

    limits: Limits
    cache_bytes: int
    host: str = "127.0.0.1"
    port: int = 0
    api_key: str | None = field(default=None, repr=False)
    media_root: Path | None = None
    engine: str | None = None
    engine_api_key: str | None = field(default=None, repr=False)
    search_model: str | None = None
    sampling: Sampling = field(default_factory=Sampling)  # a request's own options are laid over it

    def __post_init__(self) -> None:
        require_int("The port", self.port, low=0, high=65535)
        require_int("The cache's size", self.cache_bytes, low=0)
        for key in (self.api_key, self.engine_api_key):
            if key is not None and not (key and all("!" <= character <= "~" for character in key)):
                raise ValueError("An API key must be one or more ASCII characters, without spaces.")
        if self.host not in LOCAL_HOSTS and self.api_key is None:
            raise ValueError(
                f"Others may reach {self.host!r}, so it needs an API key. Set MOONVIT3D_API_KEY or pass --api-key."
            )

        if self.engine is not None:
            url = urlsplit(self.engine)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError(f"The engine {self.engine!r} is no URL. Give one such as http://127.0.0.1:8001.")
        if self.media_root is not None:
            object.__setattr__(self, "media_root", root := expand_home(self.media_root).absolute())
            if not root.is_dir():
                raise ValueError(f"{root}: the media root is not a folder. Check the path.")
