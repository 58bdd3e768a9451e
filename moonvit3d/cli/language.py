"""ask and train."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import moonvit3d
from moonvit3d._utils.validation import require_int
from moonvit3d.cli.options import (
    DEFAULT_MODEL,
    Device,
    Json,
    Loading,
    media_or_embedding,
    sampling_flags,
    with_option_groups,
)
from moonvit3d.sampling import Sampling


@dataclass(frozen=True)
class VlmLoading(Loading):
    model: Annotated[str, Option(help="SmolVLM, or a trained folder.")] = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    dtype: Annotated[
        str | None, Option(help="Such as float32. Default: bfloat16 where the hardware has it, else float32.")
    ] = None


@with_option_groups
def ask(
    media: Annotated[str, Argument(metavar="VIDEO", help="A video or image, or an embedding from the same model.")],
    question: Annotated[str, Argument(metavar="QUESTION", help="What to ask.")],
    loading: VlmLoading,
    sampling: Sampling,
    yes_no: Annotated[bool, Option("--yes-no", help="Decide between yes and no.")] = False,
    choices: Annotated[str | None, Option(help="Decide between these, such as cat,dog,bird.")] = None,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    as_json: Json = False,
) -> None:
    """Answer a question about a video or an image.

    \b
    Example:
      moonvit3d ask walk.mp4 "Which animal is this?" --choices cat,dog,bird
    """
    if yes_no and choices is not None:
        raise ValueError("Pass --yes-no or --choices, not both.")
    require_int("--max-new-tokens", max_new_tokens)
    from moonvit3d.model.placement import with_fastest_dtype
    from moonvit3d.vlm import Choice, VideoLM, YesNo

    closed = YesNo(question) if choices is None else Choice(question, [choice.strip() for choice in choices.split(",")])
    source = media_or_embedding(media)
    if source is media:
        _check_media(media, loading, sampling)
    vlm = VideoLM.from_pretrained(loading.model, **with_fastest_dtype(loading.options))
    if yes_no or choices is not None:
        (decision,) = vlm.decide(source, [closed], sampling=sampling, progress=True)
        if as_json:
            print(json.dumps({"answer": decision.answer, "probabilities": decision.probabilities}, ensure_ascii=False))
        else:
            print(
                decision.answer,
                *(f"{share:7.1%}  {option}" for option, share in decision.probabilities.items()),
                sep="\n",
            )
        return
    show = None if as_json else lambda text: print(text, end="", flush=True)
    answer = vlm.ask(source, question, sampling=sampling, max_new_tokens=max_new_tokens, progress=True, on_text=show)
    print(json.dumps({"answer": answer}, ensure_ascii=False) if as_json else "")


def _check_media(media: str, loading: Loading, sampling: Sampling) -> None:
    """Refuses, before any weights are fetched, a bad input or a sampling that does not fit it."""
    from moonvit3d.media import open_media

    with open_media(media, loading.decoder) as source:
        moonvit3d.plan(source, loading.model, sampling)
        source.verify()


@with_option_groups
def train(
    data: Annotated[Path, Argument(metavar="DATA.jsonl", help="Lines with question, answer and optionally media.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder for checkpoint, log and result.")],
    steps: Annotated[int, Option(help="Optimizer steps.")],
    sampling: Sampling,
    batch_size: Annotated[int, Option(help="Samples per step, over all ranks.")] = 64,
    model: Annotated[str, Option(help="The tower; or, without --lm, a VLM to train further.")] = DEFAULT_MODEL,
    lm: Annotated[str | None, Option(help="A causal language model to attach the tower to.")] = None,
    train: Annotated[str, Option(help="projector, or tower for both.")] = "projector",
    learning_rate: Annotated[float, Option(help="For the projector and the time table.")] = 5e-4,
    tower_learning_rate: Annotated[float, Option(help="For the rest of the tower.")] = 2e-5,
    gradient_accumulation: Annotated[int, Option(help="Split each rank's batch into this many micro-batches.")] = 1,
    merge: Annotated[int, Option(help="With --lm, a token is this many patches square.")] = 2,
    save_every: Annotated[int, Option(help="Steps between checkpoints.")] = 100,
    seed: Annotated[int, Option(help="For the new projector and the order of the data.")] = 0,
    device: Device = None,
) -> None:
    """Train a projector, or the tower too, for a language model.

    The language model stays frozen. Run the same command again to resume.

    \b
    Example:
      moonvit3d train data.jsonl -o my-vlm --steps 500 \\
        --lm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    arguments = dict(locals())
    from moonvit3d.training import options, trainer

    if trainer.train(options.Options(**arguments), progress=True):
        flags = shlex.join(["--model", str(output), *sampling_flags(sampling)])
        print(f'Saved to {output}. Try: moonvit3d ask VIDEO "question" {flags}')
