"""The loss: cross-entropy on the answer's tokens, and on nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d.training.data import Sample
from moonvit3d.vlm import VideoLM
from moonvit3d.vlm.formats import Visual
from moonvit3d.vlm.prompts import Message, common_prefix

_IGNORED = -100


class Example(NamedTuple):
    ids: list[int]
    answer_tokens: int  # at the end of `ids`, with the token that closes the turn
    visual_tokens: int


def make_example(vlm: VideoLM, sample: Sample, visuals: Sequence[Visual]) -> Example:
    """The prompt is exactly the one that `ask` writes."""
    question = Message("user", [*visuals, sample.question])
    ids = vlm._prompter.tokenize([question, Message("assistant", [sample.answer])])
    start = common_prefix([ids, vlm._prompter.tokenize([question])])
    stops = [index + 1 for index in range(start, len(ids)) if ids[index] in vlm._language.stop_ids]
    end = stops[-1] if stops else len(ids)  # what a template writes after the turn is never generated
    return Example(ids[:end], end - start, sum(sum(visual.tokens_per_group) for visual in visuals))


def summed_loss(vlm: VideoLM, examples: Sequence[Example], tokens: Tensor) -> Tensor:
    """Rows are padded on the left, so the answers all lie in the last few positions."""
    inputs = vlm._language.inputs([example.ids[:-1] for example in examples], [tokens])
    longest = max(example.answer_tokens for example in examples)
    logits = vlm._language.logits_at(inputs, torch.arange(-longest, 0))
    targets = [[_IGNORED] * (longest - e.answer_tokens) + e.ids[len(e.ids) - e.answer_tokens :] for e in examples]
    flat = torch.tensor(targets, device=logits.device).flatten()
    return F.cross_entropy(logits.flatten(0, 1), flat, ignore_index=_IGNORED, reduction="sum")
