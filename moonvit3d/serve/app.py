"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from moonvit3d.inference.encoder import Encoder
from moonvit3d.serve.chat_media import ChatMedia
from moonvit3d.serve.embeddings import Embeddings
from moonvit3d.serve.engine import Engine
from moonvit3d.serve.gate import Gate
from moonvit3d.serve.local_chat import LocalChat
from moonvit3d.serve.metrics import Metrics
from moonvit3d.serve.responses import ApiError, json_response
from moonvit3d.serve.schemas import ChatRequest, EmbeddingRequest, describe
from moonvit3d.serve.settings import Settings
from moonvit3d.serve.worker import Worker
from moonvit3d.vlm import VideoLM


def create_app(model: Encoder | VideoLM, name: str, settings: Settings) -> FastAPI:
    """The ASGI application. `name` is what responses call the model."""
    encoder, metrics = model.encoder if isinstance(model, VideoLM) else model, Metrics()
    worker = Worker(encoder, metrics)
    embeddings = Embeddings(encoder, worker, settings)
    chat: Engine | LocalChat | None = None
    if settings.engine:
        chat = Engine(settings.engine, settings.engine_api_key, ChatMedia(model, worker, settings, metrics))
    elif isinstance(model, VideoLM):
        chat = LocalChat(model, name, ChatMedia(model, worker, settings, metrics), settings.limits.tokens)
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
