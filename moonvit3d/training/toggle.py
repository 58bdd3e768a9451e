"""Toggle, from Kimi K2.5: training alternates between a free phase and one that holds solved samples to a budget."""

from collections.abc import Iterator, Sequence

import torch


class Toggle:
    """Decides which samples get the token budget. Every rank holds the same record.

    A budgeted phase settles its samples as it begins, so that its batches can be decoded ahead of the steps.

    Args:
        samples: The size of the data set.
        every: The steps of one phase, or None for a single free phase.

    Attributes:
        tensors: What a checkpoint must keep, by name.
    """

    def __init__(self, samples: int, every: int | None) -> None:
        self._every = every
        self._solved = torch.zeros(samples, dtype=torch.bool)  # right when it was last seen
        self._budgeted = torch.zeros(samples, dtype=torch.bool)  # in the current phase
        self.tensors = {"toggle/solved": self._solved, "toggle/budgeted": self._budgeted} if every else {}

    def phases(self, first: int, end: int) -> Iterator[range]:
        """Cut a run into phases. The first is free, since nothing is solved yet.

        Args:
            first: The first step to do, counted from 0. In a resumed run it may lie inside a phase.
            end: The number of steps of the whole run.

        Yields:
            The steps of each phase. Take the next one only when these are done.
        """
        every = self._every or end
        while first < end:
            phase, within = divmod(first, every)
            if not within:
                self._budgeted.copy_(self._solved & (phase % 2 == 1))
            yield range(first, first := min(end, (phase + 1) * every))

    def is_budgeted(self, sample: int) -> bool:
        """Whether the current phase holds the sample with this index to the budget."""
        return bool(self._budgeted[sample])

    def record(self, results: Sequence[tuple[int, bool]]) -> None:
        """Note which samples the model got right.

        Args:
            results: Each sample's index and result, in the order of the global batch.
        """
        for sample, is_right in results:
            self._solved[sample] = is_right
