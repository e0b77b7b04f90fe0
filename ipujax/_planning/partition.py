"""Best cuts of a chain into contiguous parts, by dynamic programming.

A cost is a matrix whose entry [i, j] is what links i to j - 1 cost as one part.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np


def summed(amounts: Sequence[float]) -> np.ndarray:
    totals = np.concatenate([[0.0], np.cumsum(amounts, dtype=float)])
    return totals[None, :] - totals[:, None]


def summed_once(uses: Sequence[Mapping[str, float]]) -> np.ndarray:
    """Like `summed`, but a thing that several links of a part use counts once."""
    changes = np.zeros((len(uses) + 1,) * 2)
    previous: dict[str, int] = {}
    for link, things in enumerate(uses):
        for thing, amount in things.items():
            changes[previous.get(thing, -1) + 1, link + 1] += amount
            changes[link + 1, link + 1] -= amount
            previous[thing] = link
    return changes.cumsum(0).cumsum(1)


def trade_offs(
    peaks: Sequence[np.ndarray], cut_costs: Sequence[float], memory: Sequence[np.ndarray]
) -> Iterator[tuple[int, ...]]:
    """Cuts into `len(memory)` parts: first the best, then the best that needs less memory, and so on.

    Best means the lowest largest part in the first of `peaks`, then in the next, and last the lowest
    total of `cut_costs`, whose entry i prices a cut before link i.
    """
    size = len(peaks[0])
    allowed = [np.triu(np.ones((size, size), bool), 1) for _ in memory]
    prices = np.broadcast_to(np.array([*cut_costs, 0.0])[:, None], (size, size))
    while True:
        narrowed = allowed
        for cost in peaks:
            lowest = _solve(cost, narrowed, np.maximum).cost
            if lowest == np.inf:
                return
            narrowed = [mask & (cost <= lowest) for mask in narrowed]
        edges = _solve(prices, narrowed, np.add).edges
        yield edges[1:-1]
        fullest = max(need[i, j] for need, i, j in zip(memory, edges, edges[1:], strict=False))
        allowed = [mask & (need < fullest) for mask, need in zip(allowed, memory, strict=True)]


def cheapest(cost: np.ndarray, parts: int) -> tuple[int, ...]:
    """The cuts with the lowest total."""
    return _solve(cost, [np.triu(np.ones(cost.shape, bool), 1)] * parts, np.add).edges[1:-1]


class _Solution(NamedTuple):
    cost: float
    edges: tuple[int, ...]  # the start of the chain, the cuts, and its end


def _solve(cost: np.ndarray, allowed: Sequence[np.ndarray], combine: np.ufunc) -> _Solution:
    best = np.where(np.arange(len(cost)) == 0, 0.0, np.inf)
    choices = []
    for mask in allowed:
        options = np.where(mask, combine(best[:, None], cost), np.inf)
        choices.append(options.argmin(0))
        best = options.min(0)
    edges = [len(cost) - 1]
    for choice in reversed(choices):
        edges.append(int(choice[edges[-1]]))
    return _Solution(float(best[-1]), tuple(reversed(edges)))
