"""Spreads groups over ranks."""

import heapq
from collections.abc import Sequence


def assign_ranks(costs: Sequence[int], ranks: int) -> list[int]:
    """The rank for each cost: dearest first, each to the rank with the least so far.

    The busiest rank was the least busy when it got its last group, so it ends at most one group above the mean.
    """
    loads = [(0, rank) for rank in range(ranks)]
    assigned = [0] * len(costs)
    for group in sorted(range(len(costs)), key=lambda group: -costs[group]):
        load, assigned[group] = loads[0]
        heapq.heapreplace(loads, (load + costs[group], assigned[group]))
    return assigned
