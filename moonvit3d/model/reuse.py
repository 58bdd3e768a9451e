"""Patch reuse: inside a group, a patch that repeats one of an earlier frame is computed once.

Before a block, a patch whose normed state is close to that of a surviving patch in an earlier frame is dropped, and
that survivor stands for it from then on. As a key, a survivor counts as often as it stands for patches. For
identical frames in a tower with no time term, this is exact.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moonvit3d.model.backends import Keys
from moonvit3d.model.layout import Sequences, frame_sizes, offsets_of, upload

_CHUNK_PATCHES = 1024  # bounds the table of cosines


def min_cosine(layer: int) -> float | None:
    """How close a patch must be to be dropped before this block. None: nothing is compared.

    Before the first block only near-equal pixels match. Few patches begin to match later on, so the checks thin out.
    """
    if layer == 0:
        return 0.99
    return 0.9 if layer.bit_count() == 1 else None


class Survivors:
    """The patches of one batch that are still computed. `grid_thw` is on the host."""

    def __init__(self, grid_thw: Tensor, sequences: Sequences, frames_apart: bool, device: torch.device) -> None:
        self.sequences = self._all_sequences = sequences
        self._frames_apart = frames_apart
        # Under RoPE or joint attention, a key is tied to its place, and cannot stand for a patch elsewhere.
        self._match_anywhere = frames_apart and sequences.rotary is None
        self._first_frames = [0, *accumulate(grid_thw[:, 0].tolist())]  # of each group
        self._frame_patches = offsets_of(frame_sizes(grid_thw))  # where each frame begins among all patches
        self._frame_rows = self._frame_patches  # and among the survivors
        patches = torch.arange(int(self._frame_patches[-1]), device=device)
        self._patch_of_row, self._row_of_patch = patches, patches

    def drop_repeats(self, x: Tensor, normed: Tensor, min_cosine: float) -> Tensor:
        """(survivors, D) -> (fewer, D), and `sequences` then describes those. This waits for the device."""
        rows = torch.arange(len(x), device=x.device)
        stand_in = self._find_stand_ins(F.normalize(normed.detach().float(), dim=1), rows, min_cosine)
        kept = stand_in == rows
        if kept.all():
            return x

        kept_before = offsets_of(kept)
        self._row_of_patch = kept_before[stand_in[self._row_of_patch]]
        self._patch_of_row = self._patch_of_row[kept]
        self._frame_rows = kept_before[upload(self._frame_rows, x.device)].cpu()
        self.sequences = self._surviving_sequences()
        return x[kept]

    def expand(self, x: Tensor) -> Tensor:
        """(survivors, D) -> (patches, D): every patch takes its survivor's state."""
        return x[self._row_of_patch]

    def _find_stand_ins(self, states: Tensor, rows: Tensor, min_cosine: float) -> Tensor:
        """For each row, the row that stands for it, or itself. Frames go in order, so a stand-in is never dropped."""
        stand_in = rows.clone()
        for own, earlier, frame, frame_size in self._later_frames():
            if self._match_anywhere:
                candidates = rows[earlier].expand(own.stop - own.start, -1)
                cosines = F.linear(states[own], states[earlier])
                cosines.masked_fill_(stand_in[earlier] != rows[earlier], -1)
            else:
                same_place = self._patch_of_row[own, None] - frame_size * (rows.new_ones(frame).cumsum(0))
                candidates = stand_in[self._row_of_patch[same_place]]  # (rows, earlier frames)
                cosines = (states[own, None] * states[candidates]).sum(2)
            best, choice = cosines.max(1, keepdim=True)
            stand_in[own] = torch.where(best >= min_cosine, candidates.gather(1, choice), rows[own, None])[:, 0]
        return stand_in

    def _later_frames(self) -> Iterator[tuple[slice, slice, int, int]]:
        """For every frame but a group's first: its rows in chunks, the group's earlier rows, its index and size."""
        frame_rows, sizes = self._frame_rows.tolist(), self._frame_patches.diff().tolist()
        for first, end in pairwise(self._first_frames):
            for frame in range(first + 1, end):
                start, stop = frame_rows[frame : frame + 2]
                for chunk in range(start, stop, _CHUNK_PATCHES):
                    own = slice(chunk, min(chunk + _CHUNK_PATCHES, stop))
                    yield own, slice(frame_rows[first], start), frame - first, sizes[frame]

    def _surviving_sequences(self) -> Sequences:
        whole = self._all_sequences
        rotary = None if whole.rotary is None else whole.rotary[self._patch_of_row]
        if self._frames_apart:  # a frame's keys are the survivors of all its patches
            keys = Keys(self._row_of_patch, whole.cu_seqlens, self._patch_of_row)
            return Sequences(self._frame_rows.int(), whole.max_seqlen, rotary, keys=keys)
        counts = self._row_of_patch.bincount().float()
        return Sequences(self._frame_rows[self._first_frames].int(), whole.max_seqlen, rotary, key_weights=counts)
