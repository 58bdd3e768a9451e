"""Running a transformers causal language model on prompts that hold visual tokens."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from moonvit3d.vlm.prompts import PLACEHOLDER, common_prefix
from moonvit3d.vlm.splicing import splice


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

    def next_token_logits(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> Tensor:
        """Run several prompts, in one forward pass if the model takes a block-causal mask.

        Args:
            prompts: Token ids, whose shared prefix holds all the placeholders.
            tokens: The visual tokens that fill them.

        Returns:
            (prompts, vocabulary).
        """
        window = getattr(self._config, "sliding_window", None) or getattr(self._config, "attention_chunk_size", None)
        within_window = window is None or max(map(len, prompts)) <= window  # our mask would replace the model's own
        if len(prompts) > 1 and within_window and self.takes_block_mask:
            return self._shared_prefix_logits(prompts, tokens)
        return self._separate_logits(prompts, tokens)

    @cached_property
    def takes_block_mask(self) -> bool:
        """Tried once on a few tokens: recurrent layers, ALiBi and flash attention refuse the mask, or ignore it."""
        if "position_ids" not in self._arguments or self._config._attn_implementation not in ("sdpa", "eager"):
            return False
        prompts = [[11, 12, 13, 14, 15, 16], [11, 12, 21, 22], [11, 12, 31]]
        other_suffixes = [[11, 12, 41, 42, 43, 44], [11, 12, 51, 52], [11, 12, 31]]
        try:
            together, again = (self._shared_prefix_logits(each, []) for each in (prompts, other_suffixes))
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False

        alone, precision = self._separate_logits(prompts, []), torch.finfo(self.model.dtype).eps
        no_leak = (together[-1] - again[-1]).norm() <= max(1e-5, precision) * again[-1].norm()
        return bool(no_leak and (together - alone).norm() <= max(1e-4, 8 * precision) * alone.norm())

    def _separate_logits(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> Tensor:
        last = torch.tensor([-1])
        return torch.cat([self.logits_at(self.inputs([prompt], tokens), last)[0] for prompt in prompts])

    def _shared_prefix_logits(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> Tensor:
        """One sequence: the shared prefix, then each suffix, which attends only to the prefix and to itself."""
        shared = min(common_prefix(prompts), min(map(len, prompts)) - 1)
        blocks = [prompts[0][:shared], *(prompt[shared:] for prompt in prompts)]
        inputs = self.inputs([[token for block in blocks for token in block]], tokens)
        embeddings = inputs["inputs_embeds"]

        block_of = torch.tensor([i for i, block in enumerate(blocks) for _ in block], device=embeddings.device)
        visible = ((block_of == block_of[:, None]) | (block_of == 0)).tril()  # (queries, keys)
        mask = embeddings.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(embeddings.dtype).min)

        positions = [*range(shared), *(position for prompt in prompts for position in range(shared, len(prompt)))]
        inputs |= {"attention_mask": mask[None, None], "position_ids": torch.tensor([positions], device=mask.device)}
        return self.logits_at(inputs, torch.tensor(list(accumulate(map(len, blocks)))[1:]) - 1)[0]
