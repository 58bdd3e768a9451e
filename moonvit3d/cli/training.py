"""train."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moonvit3d._utils.files import expand_home
from moonvit3d.cli.options import Device, sampling_flags, with_option_groups
from moonvit3d.config import DEFAULT_MODEL
from moonvit3d.sampling import Sampling


@with_option_groups
def train(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="JSON lines of messages, or of question, answer and media. For retrieval: evaluate's CSV.",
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
        float | None, Option(help="For the projector or head. Default: 5e-4, or for retrieval 2e-4.")
    ] = None,
    tower_learning_rate: Annotated[float, Option(help="For the tower.")] = 2e-5,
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
    from moonvit3d.training import loop, options, retrieval

    if not loop.train(options.Options(**arguments), progress=True):
        return
    if objective == "answers":
        command = ["ask", "VIDEO", "What happens?"]
    elif (split := expand_home(output) / retrieval.SPLIT_FILE).exists():
        command = ["evaluate", str(split)]
    else:
        command = ["index", "VIDEOS", "-o", "INDEX"]
    # A VLM stores its whole sampling, and an encoder stores these options.
    stored = ["fps", "num_frames", "max_patches", "frames_per_group", "frames_apart"]
    unstored = {name: value for name, value in sampling.to_dict().items() if name not in stored}
    flags = ["--model", str(output), *([] if objective == "answers" else sampling_flags(Sampling(**unstored)))]
    print(f"Saved to {output}. Try: moonvit3d {shlex.join(command + flags)}")
