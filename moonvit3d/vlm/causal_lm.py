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
        self._on_text, self._begun = on_text, False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text := text if self._begun else text.lstrip():
            self._begun = True
            self._on_text(text)


class Language:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._config = model.config.get_text_config()
        self._arguments = inspect.signature(model.forward).parameters

    @property
    def context(self) -> int | None:
        return getattr(self._config, "max_position_embeddings", None)

    @property
    def stop_ids(self) -> list[int]:
        configured = self.model.generation_config.eos_token_id
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def inputs(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's keyword arguments, padded on the left. `tokens` fill the placeholders in reading order."""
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
        """float32 (batch, positions, vocabulary). Where the model allows it, no other logits are computed."""
        keeps = {"logits_to_keep": positions} if "logits_to_keep" in self._arguments else {}
        logits: Tensor = self.model(**inputs, use_cache=False, **keeps).logits
        return (logits if keeps else logits[:, positions]).float()

    def generate(
        self, prompt: list[int], tokens: Sequence[Tensor], max_new_tokens: int, on_text: Callable[[str], None] | None
    ) -> str:
        """Greedy, so the same question gets the same answer."""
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
        """(prompts, vocabulary), for prompts that begin alike and hold the same visual tokens in that beginning."""
        window = getattr(self._config, "sliding_window", None) or getattr(self._config, "attention_chunk_size", None)
        within_window = window is None or max(map(len, prompts)) <= window  # our mask would replace the model's own
        if len(prompts) > 1 and within_window and self.takes_block_mask:
            return self._in_one_sequence(prompts, tokens)
        return self._one_by_one(prompts, tokens)

    @cached_property
    def takes_block_mask(self) -> bool:
        """Tried once on a few tokens: recurrent layers, ALiBi and flash attention refuse the mask, or ignore it."""
        if "position_ids" not in self._arguments or self._config._attn_implementation not in ("sdpa", "eager"):
            return False
        prompts = [[11, 12, 13, 14, 15, 16], [11, 12, 21, 22], [11, 12, 31]]
        other_neighbours = [[11, 12, 41, 42, 43, 44], [11, 12, 51, 52], [11, 12, 31]]
        try:
            together, again = (self._in_one_sequence(each, []) for each in (prompts, other_neighbours))
        except (RuntimeError, ValueError, TypeError, IndexError):
            return False
        alone, precision = self._one_by_one(prompts, []), torch.finfo(self.model.dtype).eps
        no_leak = (together[-1] - again[-1]).norm() <= max(1e-5, precision) * again[-1].norm()
        return bool(no_leak and (together - alone).norm() <= max(1e-4, 8 * precision) * alone.norm())

    def _one_by_one(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> Tensor:
        last = torch.tensor([-1])
        return torch.cat([self.logits_at(self.inputs([prompt], tokens), last)[0] for prompt in prompts])

    def _in_one_sequence(self, prompts: Sequence[list[int]], tokens: Sequence[Tensor]) -> Tensor:
        """The shared beginning once, then each ending, which sees the beginning and itself and nothing else."""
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
