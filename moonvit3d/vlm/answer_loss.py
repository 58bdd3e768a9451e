"""The training loss: cross-entropy on the answer's tokens only."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d.vlm.prompt_formats import MediaPlaceholder
from moonvit3d.vlm.prompts import Message, common_prefix
from moonvit3d.vlm.video_lm import VideoLM

_IGNORE_INDEX = -100


class Example(NamedTuple):
    """A tokenized question and answer.

    Attributes:
        ids: The token ids, with a placeholder for each visual token.
        answer_tokens: How many ids at the end are the answer, with the token that closes the turn.
        visual_tokens: How many ids are placeholders.
    """

    ids: list[int]
    answer_tokens: int
    visual_tokens: int


class AnswerLoss:
    """Tokenizes questions and answers as `VideoLM.ask` would, and computes the loss on the answers.

    Args:
        vlm: The VLM to train.

    Attributes:
        context_length: The most tokens that an example may have, or None if the language model states no limit.
    """

    def __init__(self, vlm: VideoLM) -> None:
        self._prompt_tokenizer, self._causal_lm = vlm._prompt_tokenizer, vlm._causal_lm
        self.context_length = self._causal_lm.context_length

    def tokenize(self, media: Sequence[MediaPlaceholder], question: str, answer: str) -> Example:
        """Tokenize one training sample.

        Args:
            media: One placeholder for each image or video, in order.
            question: What the user asks after the media.
            answer: What the assistant should say.

        Returns:
            The example, with `.ids`, `.answer_tokens` and `.visual_tokens`.

        Raises:
            ValueError: A text is not valid Unicode, or the chat template drops the media.
        """
        asked = Message("user", [*media, question])
        ids = self._prompt_tokenizer.tokenize([asked, Message("assistant", [answer])])
        start = common_prefix([ids, self._prompt_tokenizer.tokenize([asked])])

        stops = [index + 1 for index in range(start, len(ids)) if ids[index] in self._causal_lm.stop_ids]
        end = stops[-1] if stops else len(ids)  # what a template writes after the turn is never generated
        return Example(ids[:end], end - start, sum(sum(each.tokens_per_group) for each in media))

    def __call__(
        self, examples: Sequence[Example], tokens: Tensor, on_results: Callable[[list[bool]], object] | None = None
    ) -> Tensor:
        """Run the language model on one batch.

        Args:
            examples: Results of `tokenize`.
            tokens: Their visual tokens in order, (tokens, width). Gradients reach them.
            on_results: Is told for each example whether every token of its answer was the likeliest.

        Returns:
            The cross-entropy, summed over all answer tokens.

        Raises:
            ValueError: The number or width of the tokens does not fit the examples.
        """
        inputs = self._causal_lm.inputs([example.ids[:-1] for example in examples], [tokens])
        longest = max(example.answer_tokens for example in examples)
        logits = self._causal_lm.logits_at(inputs, torch.arange(-longest, 0))  # rows are padded on the left

        labels = [
            [_IGNORE_INDEX] * (longest - count) + ids[len(ids) - count :] for ids, count, _ in examples
        ]  # (batch, longest)
        flat_labels = torch.tensor(labels, device=logits.device).flatten()
        if on_results:
            is_right = (logits.argmax(2).flatten() == flat_labels) | (flat_labels == _IGNORE_INDEX)
            on_results(is_right.view(len(examples), longest).all(1).tolist())
        return F.cross_entropy(logits.flatten(0, 1), flat_labels, ignore_index=_IGNORE_INDEX, reduction="sum")
