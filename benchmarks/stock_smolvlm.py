"""SmolVLM2 as transformers runs it, on frames that we choose."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers.video_utils import VideoMetadata

from measuring import SMOLVLM2
from moonvit3d import Clip, Sampling, read_frames


def sampled_clip(path: Path, sampling: Sampling) -> Clip:
    """The frames that `ask` would use."""
    frames = list(read_frames(path, sampling))
    span = frames[-1].seconds - frames[0].seconds
    return Clip(np.stack([frame.pixels for frame in frames]), fps=(len(frames) - 1) / span)


class Stock:
    def __init__(self, dtype: str) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM2, dtype=getattr(torch, dtype))

    def inputs(self, media: Any, question: str) -> Any:
        kind = "video" if isinstance(media, Clip) else "image"
        messages = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": question}]}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        if kind == "image":
            one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
            return self.processor(text=text, images=[[media]], return_tensors="pt", **one_tile)
        count = len(media.frames)
        metadata = VideoMetadata(count, fps=media.fps, duration=count / media.fps, frames_indices=list(range(count)))
        as_given = {"do_sample_frames": False, "video_metadata": [metadata]}
        return self.processor(text=text, videos=[[media.frames]], return_tensors="pt", **as_given)

    def ask(self, media: Any, question: str, max_new_tokens: int) -> str:
        return self._generate(self.inputs(media, question), max_new_tokens)

    @torch.no_grad()
    def ask_each(self, media: Any, questions: Sequence[str], max_new_tokens: int) -> list[str]:
        """The tower runs once."""
        seen = self._features(self.inputs(media, questions[0]))
        return [self._generate(self._with(seen, self.inputs(media, each)), max_new_tokens) for each in questions]

    @torch.no_grad()
    def answer_loss(self, media: Any, question: str, answers: Sequence[str]) -> float:
        """The mean cross-entropy of the answers' tokens, each with the token that closes the turn."""
        inputs = self.inputs(media, question)
        prompt, losses = self._with(self._features(inputs), inputs)["inputs_embeds"], []
        for answer in answers:
            ids = self.processor.tokenizer(f" {answer}<end_of_utterance>", return_tensors="pt")["input_ids"]
            embeddings = torch.cat([prompt, self.model.get_input_embeddings()(ids[:, :-1])], dim=1)
            logits = self.model(inputs_embeds=embeddings, logits_to_keep=ids.shape[1]).logits
            losses.append(F.cross_entropy(logits[0].float(), ids[0], reduction="none"))
        return torch.cat(losses).mean().item()

    def _features(self, inputs: Any) -> torch.Tensor:
        output = self.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
        return torch.cat(list(output.pooler_output)).flatten(0, -2)  # (tokens, width)

    def _with(self, features: torch.Tensor, inputs: Any) -> dict[str, torch.Tensor]:
        ids = inputs["input_ids"]
        embeddings = self.model.get_input_embeddings()(ids)
        embeddings[ids == self.model.config.image_token_id] = features
        return {"input_ids": ids, "inputs_embeds": embeddings, "attention_mask": inputs["attention_mask"]}

    def _generate(self, inputs: Any, max_new_tokens: int) -> str:
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)
        return self.processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
