"""Running a transformers causal language model on prompts that hold visual tokens."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer

from moonvit3d.vlm.prompts import PLACEHOLDER, common_prefix
from moonvit3d.vlm.splicing import splice


class Continuation(NamedTuple):
    """The token ids of a prompt, and of a reply that may follow it."""

    prompt: list[int]
    reply: list[int]


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._on_text, self._started = on_text, False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self._started:
            text = text.lstrip()
        if text:
            self._started = True
            self._on_text(text)


class CausalLM:
    """Runs a language model on token ids and visual tokens.

    Args:
        model: A transformers causal language model.
        tokenizer: Its tokenizer.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._config = model.config.get_text_config()
        self._arguments = inspect.signature(model.forward).parameters

    @property
    def context_length(self) -> int | None:
        """The most tokens in a sequence, or None if the config states no limit."""
        return getattr(self._config, "max_position_embeddings", None)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer."""
        configured = self.model.generation_config.eos_token_id
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def inputs(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> dict[str, Tensor]:
        """Embed a batch of prompts.

        Args:
            prompts: Token ids, with placeholders.
            tokens: The visual tokens that fill the placeholders, in reading order.

        Returns:
            The model's keyword arguments, padded on the left.

        Raises:
            ValueError: The tokens do not match the placeholders.
        """
        table, length = self.model.get_input_embeddings(), max(map(len, prompts))
        device = table.weight.device
        ids = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)

        embeddings = table(ids.clamp_min(0))
        if tokens:
            embeddings = splice(embeddings, ids == PLACEHOLDER, torch.cat([each.to(embeddings) for each in tokens]))

        inputs = {"inputs_embeds": embeddings, "attention_mask": mask}
        if "position_ids" in self._arguments:  # or padding would shift the positions
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)
        return inputs

    def logits_at(self, inputs: dict[str, Tensor], positions: Tensor) -> Tensor:
        """Run the model. Where it allows that, no other logits are computed.

        Args:
            inputs: The result of `inputs`.
            positions: Indices into the sequence.

        Returns:
            float32 (batch, positions, vocabulary).
        """
        keeps = {"logits_to_keep": positions} if "logits_to_keep" in self._arguments else {}
        logits: Tensor = self.model(**inputs, use_cache=False, **keeps).logits
        return (logits if keeps else logits[:, positions]).float()

    def generate(
        self, prompt: list[int], tokens: Sequence[Tensor], max_new_tokens: int, on_text: Callable[[str], None] | None
    ) -> str:
        """Decode greedily, so that the same question gets the same answer.

        Args:
            prompt: Token ids, with placeholders.
            tokens: The visual tokens that fill them.
            max_new_tokens: Where to stop.
            on_text: Called with each chunk of text.

        Returns:
            The answer, without special tokens.
        """
        output = self.model.generate(
            **self.inputs([prompt], tokens),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=self.stop_ids or None,
            pad_token_id=next(iter(self.stop_ids), 0),
            streamer=on_text and _Streamer(self.tokenizer, on_text),
        )
        return str(self.tokenizer.decode(output[0], skip_special_tokens=True)).strip()

    def log_likelihoods(self, continuations: Sequence[Continuation], tokens: Sequence[Tensor]) -> Tensor:
        """Score continuations, in one forward pass if the model takes a block-causal mask.

        Args:
            continuations: The prefix that all their prompts share holds all the placeholders.
            tokens: The visual tokens that fill them.

        Returns:
            float64 (continuations,) on the CPU: the log-probability of each reply after its prompt.
        """
        sequences = [(*prompt, *reply[:-1]) for prompt, reply in continuations]
        counts = [len(reply) for _, reply in continuations]
        window = getattr(self._config, "sliding_window", None) or getattr(self._config, "attention_chunk_size", None)
        within_window = window is None or max(map(len, sequences)) <= window  # our mask would replace the model's own
        together = len(set(sequences)) > 1 and within_window and self.takes_block_mask
        all_logits = (self._shared_prefix_logits if together else self._separate_logits)(sequences, counts, tokens)

        scores = [
            logits.log_softmax(1)[range(len(reply)), reply].sum()
            for logits, (_, reply) in zip(all_logits, continuations, strict=True)
        ]
        return torch.stack(scores).cpu().double()

    @cached_property
    def takes_block_mask(self) -> bool:
        """Tried once on a few tokens: recurrent layers, ALiBi and flash attention refuse the mask, or ignore it."""
        if "position_ids" not in self._arguments or self._config._attn_implementation not in ("sdpa", "eager"):
            return False
        prompts, counts = [(11, 12, 13, 14, 15, 16), (11, 12, 21, 22), (11, 12, 31)], [1, 1, 1]
        other_suffixes = [(11, 12, 41, 42, 43, 44), (11, 12, 51, 52), (11, 12, 31)]
        try:
            together, again = (
                torch.cat(self._shared_prefix_logits(each, counts, [])) for each in (prompts, other_suffixes)
            )
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False

        alone, precision = torch.cat(self._separate_logits(prompts, counts, [])), torch.finfo(self.model.dtype).eps
        no_leak = (together[-1] - again[-1]).norm() <= max(1e-5, precision) * again[-1].norm()
        return bool(no_leak and (together - alone).norm() <= max(1e-4, 8 * precision) * alone.norm())

    def _separate_logits(
        self, sequences: Sequence[tuple[int, ...]], counts: Sequence[int], tokens: Sequence[Tensor]
    ) -> list[Tensor]:
        """For each sequence, the logits of its last `count` positions."""
        runs = list(zip(sequences, counts, strict=True))
        logits = {
            (ids, count): self.logits_at(self.inputs([list(ids)], tokens), torch.arange(-count, 0))[0]
            for ids, count in dict.fromkeys(runs)
        }
        return [logits[run] for run in runs]

    def _shared_prefix_logits(
        self, sequences: Sequence[tuple[int, ...]], counts: Sequence[int], tokens: Sequence[Tensor]
    ) -> list[Tensor]:
        """The same from one run on the sequences' prefix tree, in which a token attends only to its ancestors."""
        nodes: dict[tuple[int, int], int] = {}  # (parent, token id) -> index; a parent comes before its children

        def child(parent: int, token: int) -> int:
            return nodes.setdefault((parent, token), len(nodes))

        paths = [torch.tensor(list(accumulate(ids, child, initial=-1))[1:]) for ids in sequences]
        inputs = self.inputs([[token for _, token in nodes]], tokens)
        embeddings, shared = inputs["inputs_embeds"], common_prefix(sequences)

        positions = torch.arange(len(nodes))
        visible = (positions < shared).repeat(len(nodes), 1)  # (queries, keys)
        for path in paths:
            positions[path] = torch.arange(len(path))
            visible[path[shared:, None], path[shared:]] = True
        mask = embeddings.new_zeros(visible.shape)
        mask.masked_fill_(~visible.tril().to(mask.device), torch.finfo(mask.dtype).min)

        inputs |= {"attention_mask": mask[None, None], "position_ids": positions[None].to(mask.device)}
        ends = torch.cat([path[-count:] for path, count in zip(paths, counts, strict=True)])
        return list(self.logits_at(inputs, ends)[0].split(list(counts)))
