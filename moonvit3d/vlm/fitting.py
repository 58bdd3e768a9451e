"""Chooses the sampling of each input of a prompt, so that the prompt fits the language model's context."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from moonvit3d.inference.embedding import Embedding
from moonvit3d.media import Source, can_reopen, open_media
from moonvit3d.model import MoonViT3D
from moonvit3d.preprocess import plan_input
from moonvit3d.sampling import Sampling
from moonvit3d.vlm.conversations import Attachment
from moonvit3d.vlm.prompt_formats import MediaPlaceholder

# At SmolVLM's trained 1024, attention over four frames makes a group slower on a CPU than the four frames apart.
CPU_FRAME_PATCHES = 448


@dataclass(frozen=True)
class Fit:
    """A prompt's planned size.

    Attributes:
        samplings: The sampling of each input, but for those that are encoded already or cannot be planned.
        placeholders: The planned placeholder of each input.
        prompt_tokens: The length of the longest prompt.
        encoder_flops: The work of encoding the inputs.
    """

    samplings: dict[Attachment, Sampling]  # inputs that are encoded already, or cannot be planned, are absent
    placeholders: dict[Attachment, MediaPlaceholder]
    prompt_tokens: int
    encoder_flops: int


def with_cpu_patch_limit(model: MoonViT3D, sampling: Sampling, *, is_image: bool) -> Sampling:
    """Apply the lower default resolution that video has on a CPU with an inflated tower.

    Args:
        model: The encoder's model.
        sampling: What the caller asked for.
        is_image: Images keep their resolution.

    Returns:
        The sampling to use.
    """
    config = model.config
    slow = model.device.type == "cpu" and config.resize == "stretch" and config.max_frame_patches > CPU_FRAME_PATCHES
    if slow and not is_image and sampling.max_patches is None:
        return replace(sampling, max_patches=CPU_FRAME_PATCHES)
    return sampling


def fit_to_context(
    model: MoonViT3D,
    inputs: list[Attachment],
    sampling: Sampling,
    prompt_length: Callable[[Mapping[Attachment, MediaPlaceholder]], int],
    limit: int | None,
) -> Fit:
    """Lower one token budget for all inputs until the prompt fits, with a warning. The longest shrink first.

    Each try is measured by tokenizing, since every group brings a timestamp as well as its visual tokens.

    Args:
        model: The encoder's model.
        inputs: The prompt's media.
        sampling: What the caller asked for.
        prompt_length: Gives the prompt's length with these placeholders.
        limit: The most tokens that the prompt may have, or None.

    Returns:
        The first plan that fits.

    Raises:
        ValueError: No budget is small enough.
        MediaError: An input cannot be opened.
    """
    unknown = MediaPlaceholder([0.0], 0.0, [0])  # a stream that can be read only once is checked after it is encoded
    fixed = {each: MediaPlaceholder.of(each.media) if isinstance(each.media, Embedding) else unknown for each in inputs}
    with ExitStack() as stack:
        sources: dict[Attachment, Source] = {
            each: stack.enter_context(open_media(each.media))
            for each in inputs
            if not isinstance(each.media, Embedding) and can_reopen(each.media)
        }

        def attempt(tried: Sampling) -> Fit:
            samplings = {
                each: with_cpu_patch_limit(model, tried, is_image=source.is_image) for each, source in sources.items()
            }
            input_plans = {each: plan_input(sources[each], model.config, samplings[each]) for each in sources}
            planned = {
                each: MediaPlaceholder.planned(input_plan, model.config, one_frame_per_group=tried.split_at_cuts)
                for each, input_plan in input_plans.items()
            }
            flops = sum(input_plan.flops(model.config) for input_plan in input_plans.values())
            return Fit(samplings, fixed | planned, prompt_length(fixed | planned), flops)

        fit = first = attempt(sampling)
        if limit is None or not sources or fit.prompt_tokens <= limit:
            return fit

        text_tokens = prompt_length(fixed)
        while fit.prompt_tokens > limit:
            largest = max(sum(fit.placeholders[each].tokens_per_group) for each in sources)
            budget = min(largest - 1, largest * (limit - text_tokens) // max(1, fit.prompt_tokens - text_tokens))
            try:
                fit = attempt(replace(sampling, max_tokens=budget, split_at_cuts=False))
            except ValueError as error:
                raise ValueError(
                    f"The language model has room for {limit:,} tokens of prompt, and {text_tokens:,} are taken "
                    "before the media. Shorten the text, or lower max_new_tokens or max_patches."
                ) from error
        names = ", ".join(sources[each].name for each in sources if fit.placeholders[each] != first.placeholders[each])

    warnings.warn(
        f"{names}: the prompt would be {first.prompt_tokens:,} tokens and the language model has room for {limit:,}, "
        f"so it is sampled with max_tokens={budget}{' and without split_at_cuts' if sampling.split_at_cuts else ''}.",
        stacklevel=5,
    )
    return fit
