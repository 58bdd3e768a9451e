"""The `train` command."""

import shlex
from dataclasses import replace

from moonvit3d.cli.options import sampling_flags, with_option_groups
from moonvit3d.sampling import Sampling
from moonvit3d.training.options import Options


@with_option_groups
def train(options: Options, sampling: Sampling) -> None:
    """Train on your own videos, for answers or for search.

    The language model or text encoder stays frozen. Run the same command again to resume.

    \b
    Example:
      moonvit3d train labels.csv --objective retrieval -o tuned --steps 200
      moonvit3d train data.jsonl -o my-vlm --steps 500 \\
        --lm HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from moonvit3d.training import loop, retrieval

    objective, output = options.objective, options.output
    if not loop.train(replace(options, sampling=sampling)):
        return
    if objective == "answers":
        command = ["ask", "VIDEO", "What happens?"]
    elif (split := output / retrieval.SPLIT_FILE).exists():
        command = ["evaluate", str(split)]
    else:
        command = ["index", "VIDEOS", "-o", "INDEX"]
    # A VLM stores its whole sampling, and an encoder stores these options.
    stored = ["fps", "num_frames", "max_patches", "frames_per_group", "frames_apart"]
    unstored = {name: value for name, value in sampling.to_dict().items() if name not in stored}
    flags = ["--model", str(output), *([] if objective == "answers" else sampling_flags(Sampling(**unstored)))]
    print(f"Saved to {output}. Try: moonvit3d {shlex.join(command + flags)}")
