"""ask and train."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import moonvit3d
from moonvit3d._utils.paths import expand_home
from moonvit3d._utils.progress import progress_bar
from moonvit3d._utils.terminal import printable_json
from moonvit3d._utils.text import require_unicode
from moonvit3d._utils.validation import require_int
from moonvit3d.cli.options import (
    DEFAULT_MODEL,
    SOME_FILES_FAILED,
    Device,
    Json,
    Loading,
    media_or_embedding,
    sampling_flags,
    with_option_groups,
)
from moonvit3d.errors import INPUT_FAILURES
from moonvit3d.sampling import Sampling

if TYPE_CHECKING:
    from moonvit3d.inference.embedding import Embedding
    from moonvit3d.media.folders import Found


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
    as_json: Json = False,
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
    from moonvit3d.model.placement import with_fastest_dtype
    from moonvit3d.vlm import Choice, VideoLM, YesNo

    closed: list[Any] = [YesNo(question)] if yes_no else []
    if choices is not None:
        closed = [Choice(question, [choice.strip() for choice in choices.split(",")])]
    found = _find_media(media) if media and expand_home(media).is_dir() else None
    source = media if found else media_or_embedding(media)
    if source is media and not found:
        _check_media(media, loading, sampling)
    vlm = VideoLM.from_pretrained(loading.model, **with_fastest_dtype(loading.options))

    def answer(each: "str | Embedding", **display: Any) -> dict[str, Any]:
        if not closed:
            return {"answer": vlm.ask(each, question, sampling=sampling, max_new_tokens=max_new_tokens, **display)}
        (decision,) = vlm.decide(each, closed, sampling=sampling, **display)
        return {"answer": decision.answer, "probabilities": decision.probabilities}

    if found:
        _answer_each(found, answer)
    elif as_json:
        print(json.dumps(answer(source, progress=True), ensure_ascii=False))
    elif closed:
        result = answer(source, progress=True)
        shares = (f"{share:7.1%}  {option}" for option, share in result["probabilities"].items())
        print(result["answer"], *shares, sep="\n")
    else:
        answer(source, progress=True, on_text=lambda text: print(text, end="", flush=True))
        print()


def _find_media(folder: str) -> "Found":
    from moonvit3d.media.folders import find_media

    found = find_media({str(expand_home(folder)): []})
    if not found.files:
        raise ValueError(next(iter(found.failures.values()), f"{folder}: holds no image or video. Check the path."))
    return found


def _answer_each(found: "Found", answer: Callable[[str], dict[str, Any]]) -> None:
    """An error that is not the file's fault, such as a question that is too long, ends the run."""
    failures = dict(found.failures)
    for path, cause in failures.items():
        print(printable_json({"path": path, "error": cause}))

    with progress_bar("Answering", len(found.files), show=True) as advance:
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
def train(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="JSON lines of question, answer and media. For retrieval: of media and text, or evaluate's CSV.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for checkpoint, log and result.")],
    steps: Annotated[int, Option(help="Optimizer steps.")],
    sampling: Sampling,
    objective: Annotated[str, Option(help="answers, through a language model; or retrieval, for search.")] = "answers",
    batch_size: Annotated[int, Option(help="Samples per step, over all ranks.")] = 64,
    model: Annotated[str, Option(help="The tower; or, for answers without --lm, a VLM.")] = DEFAULT_MODEL,
    lm: Annotated[str | None, Option(help="Answers: a causal language model to attach the tower to.")] = None,
    text_model: Annotated[str | None, Option(help="Retrieval: a SigLIP, if the tower has no text encoder.")] = None,
    template: Annotated[str | None, Option(help="Retrieval: a label's text. Default: 'a video of {}'.")] = None,
    held_out: Annotated[
        str | None, Option(help="Retrieval: the split to score, or none. Default: val, test, or a tenth of the clips.")
    ] = None,
    train: Annotated[
        str | None, Option(help="tower, to train it too. Default: only the projector, or for retrieval the head.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="For projector, head and time table. Default: 5e-4, or for retrieval 2e-4.")
    ] = None,
    tower_learning_rate: Annotated[float, Option(help="For the rest of the tower.")] = 2e-5,
    gradient_accumulation: Annotated[int, Option(help="Answers: micro-batches of each rank's batch.")] = 1,
    merge: Annotated[int, Option(help="With --lm, a token is this many patches square.")] = 2,
    toggle_tokens: Annotated[
        int | None, Option(help="Toggle: in every second phase, solved samples get this many tokens per input.")
    ] = None,
    toggle_every: Annotated[int | None, Option(help="Toggle: the steps of one phase.")] = None,
    save_every: Annotated[int, Option(help="Steps between checkpoints, and between held-out scores.")] = 100,
    seed: Annotated[int, Option(help="For a new projector or head, and the order of the data.")] = 0,
    device: Device = None,
    dtype: Annotated[str | None, Option(help="bfloat16 or float32. Default: bfloat16 on a GPU, else float32.")] = None,
    workers: Annotated[int, Option(help="With --train tower, the processes that decode. 0 for none.")] = 2,
) -> None:
    """Train on your own videos, for answers or for search.

    The language model or text encoder stays frozen. Run the same command again to resume.

    \b
    Example:
      moonvit3d train labels.csv --objective retrieval -o tuned --steps 200
      moonvit3d train data.jsonl -o my-vlm --steps 500 \\
        --lm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    arguments = dict(locals())
    from moonvit3d.training import options, trainer

    if trainer.train(options.Options(**arguments), progress=True):
        flags = shlex.join(["--model", str(output), *sampling_flags(sampling)])
        command = "index VIDEOS -o INDEX" if objective == "retrieval" else 'ask VIDEO "question"'
        print(f"Saved to {output}. Try: moonvit3d {command} {flags}")
