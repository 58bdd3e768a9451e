"""Binds, loads the model, and serves until a signal comes."""

import signal
import socket
import sys
import warnings
from typing import Any

import uvicorn

from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.inference.encoder import Encoder
from moonvit3d.serve.app import create_app
from moonvit3d.serve.settings import Settings
from moonvit3d.vlm import VideoLM, is_vlm, read_prompt_format

_IDLE_SECONDS = 75  # above the clients' and load balancers' own, or a request could meet a closing connection


def make_server(model: Encoder | VideoLM, name: str, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(model, name, settings),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def bind(settings: Settings) -> socket.socket:
    """Connections are refused until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise OSError(
            f"Port {settings.port} of {settings.host} cannot be used ({error.strerror}). Choose another."
        ) from error
    return listener


def serve(source: str, loading: dict[str, Any], settings: Settings) -> None:
    """Serve a checkpoint. SIGTERM and Ctrl-C let running requests finish."""
    with bind(settings) as listener:
        checkpoint = open_checkpoint(source)
        may_be_kimi = checkpoint.config.time_embedding == "sinusoid" and checkpoint.config.frames_per_group > 1
        if settings.engine and not may_be_kimi:  # whose projector may show only in its weights
            read_prompt_format(checkpoint, checkpoint.config)  # refuses a model without one before it loads
        kind = VideoLM if not settings.engine and is_vlm(checkpoint) else Encoder
        server = make_server(kind.from_pretrained(source, **loading), source, settings)

        warnings.simplefilter("always", UserWarning)  # to show each only once, Python would keep every text for ever
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, which would be fatal
        listener.listen()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(f"Serving {source} at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        server.run([listener])
