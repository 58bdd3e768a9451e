"""Gathers the groups of one input into an `Embedding`."""

from dataclasses import replace

import torch
from torch import Tensor

from moonvit3d.config import ModelIdentity, MoonViT3DConfig
from moonvit3d.inference.embedding import Embedding
from moonvit3d.inference.jobs import Encoded
from moonvit3d.preprocess import Group
from moonvit3d.sampling import Sampling


class Collector:
    def __init__(self, config: MoonViT3DConfig, identity: ModelIdentity, sampling: Sampling, room: int = 1) -> None:
        """`room` is the number of groups expected. With the right one, the output is allocated once."""
        self._config, self._identity, self._sampling, self._room = config, identity, sampling, max(1, room)
        self._groups: list[Group] = []
        self._tokens: Tensor | None = None  # (room, tokens per group, width)
        self._vectors: Tensor | None = None

    def add(self, event: Encoded | Group) -> None:
        if isinstance(event, Group):
            self._groups[-1] = replace(self._groups[-1], end_seconds=event.end_seconds)
            return
        self._vectors = self._append(self._vectors, event.vector)
        if event.tokens is not None:
            self._tokens = self._append(self._tokens, event.tokens)
        self._groups.append(event.group)

    def finish(self) -> Embedding:
        assert self._vectors is not None
        groups = self._groups
        return Embedding(
            tokens=None if self._tokens is None else self._trim(self._tokens).flatten(0, 1),
            vectors=self._trim(self._vectors),
            start_seconds=torch.tensor([group.start_seconds for group in groups], dtype=torch.float64),
            end_seconds=torch.tensor([group.end_seconds for group in groups], dtype=torch.float64),
            grid_thw=torch.tensor([group.grid for group in groups]),
            tokens_per_group=torch.tensor([self._config.count_tokens(*group.grid[1:]) for group in groups]),
            model=self._identity,
            sampling=self._sampling,
            method=self._sampling.method,
        )

    def _append(self, buffer: Tensor | None, row: Tensor) -> Tensor:
        filled = len(self._groups)
        if buffer is None:
            buffer = row.new_empty(self._room, *row.shape)
        elif filled == len(buffer):
            buffer = torch.cat([buffer, torch.empty_like(buffer)])
        buffer[filled] = row
        return buffer

    def _trim(self, buffer: Tensor) -> Tensor:
        return buffer if len(buffer) == len(self._groups) else buffer[: len(self._groups)].clone()
