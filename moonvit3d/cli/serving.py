"""serve."""

from pathlib import Path
from typing import Annotated

from typer import Option

from moonvit3d.cli.options import Loading, SearchModel, search_model_or_none, with_option_groups
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling

_MEGABYTE = 10**6


@with_option_groups
def serve(
    loading: Loading,
    sampling: Sampling,
    host: Annotated[str, Option(help="Any but this machine's own loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="MOONVIT3D_API_KEY", help="What clients must send.")] = None,
    engine: Annotated[str | None, Option(metavar="URL", help="A vLLM server that answers chats.")] = None,
    engine_api_key: Annotated[
        str | None, Option(envvar="MOONVIT3D_ENGINE_API_KEY", help="The engine's own key.")
    ] = None,
    media_root: Annotated[Path | None, Option(metavar="FOLDER", help="Allow file: URLs under it.")] = None,
    search_model: SearchModel = DEFAULT_MODEL,
    cache_mb: Annotated[int, Option(help="For the visual tokens of recent chats.")] = 1000,
    limit_body_mb: Annotated[int, Option(help="The largest request.")] = 100,
    limit_pixels: Annotated[int, Option(help="Per request: its images, and a frame of each video.")] = 2**27,
    limit_frames: Annotated[int, Option(help="Sampled frames per request.")] = 2048,
    limit_tokens: Annotated[int, Option(help="Visual tokens per request.")] = 2**17,
    limit_group_patches: Annotated[
        int | None, Option(help="Patches per group. Default: 16,384, or more if the model needs it.")
    ] = None,
    limit_requests: Annotated[int, Option(help="Requests running or waiting.")] = 64,
) -> None:
    """Serve embeddings and chat with OpenAI's HTTP API.

    \b
    Example:
      moonvit3d serve --port 8000 --media-root videos
    """
    from moonvit3d.serve.settings import Limits, ServerSettings

    limits = Limits(
        body_bytes=limit_body_mb * _MEGABYTE,
        pixels=limit_pixels,
        frames=limit_frames,
        tokens=limit_tokens,
        group_patches=limit_group_patches,
        requests=limit_requests,
    )
    settings = ServerSettings(
        limits=limits,
        cache_bytes=cache_mb * _MEGABYTE,
        host=host,
        port=port,
        api_key=api_key,
        media_root=media_root,
        engine=engine,
        engine_api_key=engine_api_key,
        search_model=search_model_or_none(search_model),
        sampling=sampling,
    )
    from moonvit3d.serve import app

    app.serve(loading.model, loading.fastest_options, settings)
