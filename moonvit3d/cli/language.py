"""ask and serve."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import moonvit3d
from moonvit3d._utils.checks import require_extra, require_int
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
from moonvit3d.serve.settings import ServerSettings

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


@with_option_groups
def serve(
    settings: ServerSettings, loading: Loading, sampling: Sampling, search_model: SearchModel = DEFAULT_MODEL
) -> None:
    """Serve embeddings and chat with OpenAI's HTTP API.

    \b
    Example:
      moonvit3d serve --port 8000 --media-root videos
    """
    require_extra("serve", "Serving")
    from moonvit3d.serve import app

    settings = replace(settings, search_model=search_model_or_none(search_model), sampling=sampling)
    app.serve(loading.model, loading.fastest_options, settings)
