"""The default objective: a frozen language model answers questions about the media."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d._utils.files import listed_path
from moonvit3d.evaluation import Accuracy
from moonvit3d.inference.encoder import Encoder
from moonvit3d.model.loading import resolve_dtype
from moonvit3d.preprocess import MediaPlaceholder
from moonvit3d.sampling import record_training
from moonvit3d.training.checkpoint import RunIdentity, identify_run, settle_sampling, weights_digest
from moonvit3d.training.data import check_lines, media_names, plan_media, read_json_lines, require_text, verify_media
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.stages import CachedStage, Forward, LiveStage, Minibatch, autocast
from moonvit3d.vlm import VideoLM, load_language_model
from moonvit3d.vlm.conversations import Attachment, read_conversations
from moonvit3d.vlm.prompts import IGNORED_LABEL, PLACEHOLDER, Message

Labelled = tuple[list[int], list[int]]  # token ids and labels


@dataclass(frozen=True)
class Conversation:
    """One line of the training file for answers. The parts of its messages are texts and absolute paths."""

    line: int
    messages: list[Message]

    @property
    def media(self) -> list[Path]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Path)]

    def with_media(self, values: Iterator[Any]) -> list[Message]:
        """The messages, with the next value in place of each path."""
        return [Message(m.role, [next(values) if isinstance(p, Path) else p for p in m.parts]) for m in self.messages]

    def describe(self) -> list[Any]:
        """Its texts and its media's base names. Checkpoints hold a digest of this."""
        match self.messages:
            case [Message("user", [*media, str(question)]), Message("assistant", [str(answer)])] if media == self.media:
                return [question, answer, [path.name for path in media]]
        return [[m.role, [[p.name] if isinstance(p, Path) else p for p in m.parts]] for m in self.messages]


def read_conversations_file(path: Path) -> list[Conversation]:
    """Checks every JSON line, with `messages` or with `question`, `answer` and `media`, and opens every media file."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ValueError(f"{path}: a table of labels or captions needs --objective retrieval.")
    locate = cache(lambda name: verify_media(listed_path(name, path.absolute().parent)))

    def locate_part(part: str | Attachment) -> str | Path:
        if isinstance(part, Attachment) and not isinstance(part.media, str):
            raise ValueError("needs each image and video as a path.")
        return part if isinstance(part, str) else locate(str(part.media))

    def parse(number: int, values: dict[str, Any]) -> Conversation:
        if "messages" in values:
            (messages,) = read_conversations([values["messages"]])
            return Conversation(number, [Message(each.role, list(map(locate_part, each.parts))) for each in messages])
        if "text" in values and "question" not in values:
            raise ValueError('has "text" and no "question". For such pairs, add --objective retrieval.')
        question, answer = require_text(values, "question"), require_text(values, "answer")
        asked = Message("user", [*map(locate, media_names(values)), question])
        return Conversation(number, [asked, Message("assistant", [answer])])

    samples = read_json_lines(path, '{"question": ..., "answer": ..., "media": ...}', parse)
    if not any(sample.media for sample in samples):
        raise ValueError(f'{path}: no line has "media", so there is nothing to train the encoder on.')
    return samples


def answer_loss(vlm: VideoLM, rows: Sequence[Labelled], tokens: Tensor) -> tuple[Tensor, list[bool]]:
    """The cross-entropy summed over all labels, and for each row whether every labelled token is the likeliest."""
    inputs = vlm.prompts.pad([ids[:-1] for ids, _ in rows], [labels[1:] for _, labels in rows])
    labels = inputs.pop("labels")
    positions = (labels != IGNORED_LABEL).any(0).nonzero()[:, 0]  # rows end together, so there are few
    logits = vlm.model.logits_at(inputs | {"visual_tokens": tokens}, positions)
    labels = labels[:, positions].to(logits.device)
    is_right = ((logits.argmax(2) == labels) | (labels == IGNORED_LABEL)).all(1).tolist()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), is_right


class AnswerObjective:
    """Cross-entropy on the assistant's turns."""

    def __init__(
        self,
        options: Options,
        samples: list[Conversation],
        device: torch.device,
        ranks: Ranks,
        resumed: RunIdentity | None,
    ) -> None:
        self._options, self._samples, self._ranks, self._device = options, samples, ranks, device
        self._dtype = resolve_dtype(options.dtype, device)
        self._vlm, fingerprint = self._load()
        self._vlm.language_model.requires_grad_(False)
        model = self._vlm.encoder.model

        self.media: Sequence[Sequence[Path]] = [sample.media for sample in samples]
        self.sampling = settle_sampling(options, model, resumed)
        # Also after single frames it needs a record, or its projector would pass for one that learned from groups.
        config = replace(model.config, trained_on_groups=model.attends_jointly)
        model.config = record_training(config, self.sampling, saw_groups=self._check_lengths() > 1)
        self.stage = (
            LiveStage(model, "tokens", self.sampling, options.workers)
            if options.train == "tower"
            else CachedStage(model, "tokens", self._dtype, options.cache, ranks)
        )

        lines = [sample.describe() for sample in samples]
        frozen = {"language_model_weights": weights_digest(self._vlm.language_model.parameters())}
        self.run = identify_run(options, lines, self.media, frozen, fingerprint, model.config, self.sampling, ranks)

    def compute_gradients(self, batch: Minibatch, forward: Forward) -> tuple[float, list[bool]]:
        """The loss is the mean over all answer tokens of the global batch, however that is split up.

        An answer is right if each of its tokens is the likeliest, so that greedy decoding would give it.
        """
        ranks, own = self._ranks, [self._samples[index] for index in batch.own_samples]
        with autocast(self._device, self._dtype):
            placeholders, tokens = forward()
        unused = iter(placeholders)
        rows = [self._vlm.prompts.label(sample.with_media(unused)) for sample in own]
        answer_tokens = sum(ranks.all_gather(sum(len(labels) - labels.count(IGNORED_LABEL) for _, labels in rows)))

        total, used, is_right = 0.0, 0, list[bool]()
        size = max(1, math.ceil(len(rows) / self._options.gradient_accumulation))
        for first in range(0, len(rows), size):
            count = sum(ids.count(PLACEHOLDER) for ids, _ in rows[first : first + size])
            with autocast(self._device, self._dtype):
                summed, results = answer_loss(self._vlm, rows[first : first + size], tokens[used : used + count])
            if count:
                (summed / answer_tokens * ranks.world_size).backward()  # gradients are averaged over the ranks
            total, used, is_right = total + summed.item() / answer_tokens, used + count, is_right + results
        self.stage.backward()
        return total, is_right

    def score_held_out(self) -> dict[str, Accuracy]:
        return {}

    def save(self, folder: Path) -> None:
        self._vlm.save_pretrained(folder)

    def _load(self) -> tuple[VideoLM, str]:
        """The VLM, and the fingerprint of the model that training starts from."""
        options = self._options
        if options.lm is None:
            vlm = VideoLM.from_pretrained(options.model, device=self._device, dtype=torch.float32)
            return vlm, vlm.encoder.model.identity.fingerprint
        encoder = Encoder.from_pretrained(options.model, device=self._device, dtype=torch.float32)
        language_model, tokenizer = load_language_model(options.lm, device=self._device, dtype=self._dtype)
        torch.manual_seed(options.seed)  # every rank draws the same projector
        vlm = VideoLM.attach(encoder, language_model, tokenizer, merge=options.merge)
        return vlm, encoder.model.identity.fingerprint

    def _check_lengths(self) -> int:
        """Also gives the most frames that any group has."""
        frames = [1]
        config, sampling, context = self._vlm.encoder.config, self.sampling, self._vlm.context_length

        @cache
        def planned(path: Path) -> MediaPlaceholder:
            input_plan = plan_media(path, config, sampling, self._options.toggle_tokens)
            frames.append(max(input_plan.grids())[0])
            return MediaPlaceholder.planned(input_plan, config, one_frame_per_group=sampling.splits_groups)

        def check(_line: int, sample: Conversation) -> None:
            length = len(self._vlm.prompts.label(sample.with_media(map(planned, sample.media)))[0])
            if context is not None and length > context:
                raise ValueError(f"is {length:,} tokens, and the language model takes {context:,}. Set --max-tokens.")

        check_lines(self._options.data, ((sample.line, sample) for sample in self._samples), check)
        return max(frames)
