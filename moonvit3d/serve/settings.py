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
    """What one request may ask for, and how many requests may wait.

    Attributes:
        body_bytes: The size of its body.
        pixels: Its images, and one frame of each video, together and before resizing.
        frames: Its sampled frames. An image counts as one.
        tokens: Its visual tokens; and the tokens of an answer that this server generates.
        group_patches: The patches of one group, which nothing can interrupt. None is the larger of 16,384 and what the
            model and the server's own sampling use.
        requests: How many may be running or waiting.
    """

    body_bytes: int
    pixels: int
    frames: int
    tokens: int
    group_patches: int | None
    requests: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_int(f"The limit on {name.replace('_', ' ')}", value)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Everything about a server but its model.

    Attributes:
        limits: On requests.
        cache_bytes: For the visual tokens of recent conversations.
        host: The address to bind.
        port: 0 takes a free one.
        api_key: What clients send as a bearer token.
        media_root: The folder under which `file:` URLs may point.
        engine: The URL of a vLLM server that answers chats.
        engine_api_key: The key that it asks for.
        search_model: Chooses the frames of long videos, for a VLM that knows only frames. None spreads them evenly.
        sampling: What a request's own options are laid over.

    Raises:
        ValueError: A value is invalid, or the address needs a key.
    """

    limits: Limits
    cache_bytes: int
    host: str = "127.0.0.1"
    port: int = 0
    api_key: str | None = field(default=None, repr=False)
    media_root: Path | None = None
    engine: str | None = None
    engine_api_key: str | None = field(default=None, repr=False)
    search_model: str | None = None
    sampling: Sampling = field(default_factory=Sampling)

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
