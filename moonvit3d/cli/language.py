"""ask and serve."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import moonvit3d
from moonvit3d._utils.checks import require_int
from moonvit3d._utils.console import printable_json, progress_bar
from moonvit3d._utils.files import expand_home
from moonvit3d._utils.text import require_unicode
from moonvit3d.cli.options import (
    SOME_FILES_FAILED,
    AsJson,
    Loading,
    SearchModel,
    media_or_embedding,
    search_model_or_none,
    with_option_groups,
)
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.errors import INPUT_FAILURES
from moonvit3d.sampling import Sampling

if TYPE_CHECKING:
    from moonvit3d.inference.embedding import Embedding
    from moonvit3d.media.files import Found


@dataclass(frozen=True)
class VlmLoading(Loading):
    model: Annotated[str, Option(help="SmolVLM, or a trained folder.")] = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@with_option_groups
def ask(
    media: Annotated[str, Argument(metavar="VIDEO", help="A video, image or folder, or this model's embedding.")],
    question: Annotated[str, Argument(metavar="QUESTION", help="What to ask.")],
    loading: VlmLoading,
    sampling: Sampling,
    yes_no: Annotated[bool, Option("--yes-no", help="Decide between yes and no.")] = False,
    choices: Annotated[str | None, Option(help="Decide between these, such as cat,dog,bird.")] = None,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    search_model: SearchModel = DEFAULT_MODEL,
    as_json: AsJson = False,
) -> None:
    """Answer a question about a video, an image or a folder.

    A folder gives one line of JSON for each file, and exits with 3 if some files failed.

    \b
    Example:
      moonvit3d ask walk.mp4 "Which animal is this?" --choices cat,dog,bird
    """
    if yes_no and choices is not None:
        raise ValueError("Pass --yes-no or --choices, not both.")
    require_int("--max-new-tokens", max_new_tokens)
    require_unicode(question)
    from moonvit3d.vlm import Choice, VideoLM, YesNo

    closed: list[Any] = [YesNo(question)] if yes_no else []
    if choices is not None:
        closed = [Choice(question, [choice.strip() for choice in choices.split(",")])]
    found = _find_media(media) if media and expand_home(media).is_dir() else None
    source = media if found else media_or_embedding(media)
    if source is media and not found:
        _check_media(media, loading, sampling)
    vlm = VideoLM.from_pretrained(
        loading.model, search_model=search_model_or_none(search_model), **loading.fastest_options
    )

    def answer(each: "str | Embedding", **display: Any) -> dict[str, Any]:
        result: dict[str, Any]
        if closed:
            (decision,) = vlm.decide(each, closed, sampling=sampling, **display)
            result, times = {"answer": decision.answer, "probabilities": decision.probabilities}, decision.looked_at
        else:
            text = vlm.ask(each, question, sampling=sampling, max_new_tokens=max_new_tokens, **display)
            result, times = {"answer": text}, text.looked_at
        return result | ({"looked_at": times[0]} if times else {})

    if found:
        _answer_each(found, answer)
    elif as_json:
        print(json.dumps(answer(source, progress=True), ensure_ascii=False))
    else:
        display = {} if closed else {"on_text": lambda text: print(text, end="", flush=True)}
        result = answer(source, progress=True, **display)
        shares = (f"{share:7.1%}  {option}" for option, share in result.get("probabilities", {}).items())
        print(result["answer"] if closed else "", *shares, sep="\n", flush=True)
        if times := result.get("looked_at"):
            listed = ", ".join(f"{int(seconds // 60)}:{seconds % 60:04.1f}" for seconds in times)
            print(f"The question chose the frames. Looked at {listed}.", file=sys.stderr)


def _find_media(folder: str) -> "Found":
    from moonvit3d.media.files import find_media

    found = find_media([str(expand_home(folder))])
    if not found.files:
        raise ValueError(next(iter(found.failures.values()), f"{folder}: holds no image or video. Check the path."))
    return found


def _answer_each(found: "Found", answer: Callable[[str], dict[str, Any]]) -> None:
    """An error that is not the file's fault, such as a question that is too long, ends the run."""
    from moonvit3d.media import isolated_decoding

    failures = dict(found.failures)
    for path, cause in failures.items():
        print(printable_json({"path": path, "error": cause}))

    with isolated_decoding(), progress_bar("Answering", len(found.files), show=True) as advance:
        for path in found.files:
            try:
                result = answer(path)
            except INPUT_FAILURES as error:
                result = {"error": failures.setdefault(path, str(error))}
            print(printable_json({"path": path} | result), flush=True)
            advance(1)
    if failures:
        raise Exit(SOME_FILES_FAILED)


def _check_media(media: str, loading: Loading, sampling: Sampling) -> None:
    """Refuses, before any weights are fetched, a bad input or a sampling that does not fit it."""
    from moonvit3d.media import open_media

    with open_media(media, loading.decoder) as source:
        moonvit3d.plan(source, loading.model, sampling)
        source.verify()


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
