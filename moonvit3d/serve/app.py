"""The routes, and the server that runs them until a signal comes."""

import signal
import socket
import sys
import time
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from anyio import to_thread
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.inference.encoder import Encoder
from moonvit3d.serve.chat import ChatMedia, Engine, LocalChat
from moonvit3d.serve.embeddings import Embeddings
from moonvit3d.serve.gate import Connection, Gate
from moonvit3d.serve.responses import ApiError, Metrics, json_response
from moonvit3d.serve.schemas import ChatRequest, EmbeddingRequest, describe, parse_body
from moonvit3d.serve.settings import ServerSettings
from moonvit3d.serve.worker import Worker
from moonvit3d.vlm import VideoLM
from moonvit3d.vlm.engine import lone_tower_format

_IDLE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they close it first
SHUTDOWN_SECONDS = 25  # within the 30 s that Kubernetes gives


class _BoundedRequest(Request):
    async def json(self) -> Any:
        try:
            return await to_thread.run_sync(parse_body, await self.body())
        except ValueError as error:
            raise HTTPException(400, str(error)) from None


class _BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


def create_app(model: Encoder | VideoLM, name: str, settings: ServerSettings) -> FastAPI:
    """The ASGI application. `name` is what responses call the model."""
    encoder, metrics = model.encoder if isinstance(model, VideoLM) else model, Metrics()
    worker = Worker(encoder, metrics)
    embeddings = Embeddings(encoder, worker, settings)
    chat: Engine | LocalChat | None = None
    if settings.engine:
        chat = Engine(settings.engine, settings.engine_api_key, ChatMedia(model, worker, settings, metrics))
    elif isinstance(model, VideoLM):
        chat = LocalChat(model, name, ChatMedia(model, worker, settings, metrics), settings.limit_tokens)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "moonvit3d"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        worker.stop()
        if isinstance(chat, Engine):
            await chat.close()

    app = FastAPI(
        title="moonvit3d",
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else [],  # for the page's button
        exception_handlers=dict.fromkeys((RequestValidationError, ValidationError, HTTPException), _refuse),
    )
    app.add_middleware(Gate, settings, metrics)
    app.router.route_class = _BoundedRoute

    @app.post("/v1/embeddings")
    async def create_embeddings(request: EmbeddingRequest) -> Response:
        """One vector for each text in `input`, or for each image and video in `messages`."""
        return json_response({"object": "list", "model": name} | await embeddings.answer(request))

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        """The next turn of a conversation with text, images and videos."""
        if chat is None:
            raise ValueError("This model has no language model. Start the server with a VLM, or with --engine.")
        return await chat.answer(request)

    @app.get("/v1/models")
    async def list_models() -> Response:
        """The engine's models, if there is one, and then this server's."""
        cards = await chat.models() if isinstance(chat, Engine) else []
        own = [] if any(each.get("id") == name for each in cards) else [card]
        return json_response({"object": "list", "data": cards + own})

    @app.get("/health")
    async def health() -> Response:
        """200 while this server's own model can work."""
        worker.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def read_metrics() -> Response:
        """In Prometheus' text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}. /docs describes the routes.").response()
    return ApiError(400, describe(error.errors())).response()


def make_server(model: Encoder | VideoLM, name: str, settings: ServerSettings) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(model, name, settings),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        http=Connection,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def bind(settings: ServerSettings) -> socket.socket:
    """Takes the port before the model loads. Connections are refused until `listen` is called."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if sys.platform != "win32":  # there, this option would let two servers share a port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise OSError(f"{settings.host}, port {settings.port}: {error.strerror}. Choose another.") from error
    return listener


def serve(source: str, loading: dict[str, Any], settings: ServerSettings) -> None:
    """Serve a checkpoint. SIGTERM and Ctrl-C give running requests some time to finish."""
    with bind(settings) as listener:
        checkpoint = open_checkpoint(source)
        # Refuse an unknown prompt format before the weights load. Kimi's projector may show only in its weights.
        may_be_kimi = checkpoint.config.time_embedding == "sinusoid" and checkpoint.config.frames_per_group > 1
        if settings.engine and not (may_be_kimi or checkpoint.is_vlm):
            lone_tower_format(checkpoint.files.source, checkpoint.config)
        kind = VideoLM if not settings.engine and checkpoint.is_vlm else Encoder
        server = make_server(kind.from_pretrained(source, **loading), source, settings)

        warnings.simplefilter("always", UserWarning)  # to show each only once, Python would keep every text for ever
        signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, which would be fatal
        listener.listen()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(f"Serving {source} at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        server.run([listener])
