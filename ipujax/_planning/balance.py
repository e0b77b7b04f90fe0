"""Cuts a chain of layers into stages: evenly, by dynamic programming, and then to suit the schedule.

For the even cuts, a cost is a matrix whose entry [i, j] is what links i to j - 1 cost as one part.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ipujax._runtime.protocol import Pacing
from ipujax.schedules._simulation import Costs, duration, phase_costs

Layers = tuple[int, ...]  # those that begin the later stages

_MOST_SIMULATED_TASKS = 100_000  # about half a second
# A cut before an attached layer, such as a convolution's norm, must save this share of the time.
_GAIN_THAT_PARTS = 0.03
# Cuts that make the largest stage larger by this share must save as much of the time, since it needs more memory.
_GAIN_THAT_UNBALANCES = 0.05


@dataclass(frozen=True)
class Chain:
    """A model as a row of layers with costs, which is all that it takes to time any cuts under any schedule.

    Attributes:
        work: For each layer, the cost of its forward pass, its input's gradient and its weights' gradients.
        sending: For each, the cost of handing its result to another stage, or of handing back that one's gradient.
        attached: The layers that belong with the one before, such as a convolution's norm.
    """

    work: np.ndarray
    sending: np.ndarray
    attached: Collection[int] = ()

    def costs(self, layers: Layers, pacing: Pacing) -> Costs:
        stages = np.add.reduceat(self.work, [0, *layers])
        messages = self.sending[[layer - 1 for layer in layers]]
        costs = phase_costs(stages.tolist(), pacing.schedule.phases, pacing.recomputed)
        for phase in costs:
            crossed = {"F": phase.stage, "B": phase.stage - 1}.get(phase.kind, -1)
            costs[phase] += messages[crossed] if 0 <= crossed < len(layers) else 0
        return costs

    def time(self, layers: Layers, pacing: Pacing) -> float:
        return duration(pacing.as_run(self.costs(layers, pacing)))

    def quickest(self, start: Layers, pacing: Pacing) -> Layers:
        """A local search from `start`, and from the most even cuts. It keeps `start` if no tasks ever overlap."""
        schedule, times = pacing.schedule, dict[Layers, float]()
        allowed = max(_MOST_SIMULATED_TASKS // sum(map(len, schedule.orders)), 2)
        alike = dict.fromkeys(schedule.phases, 1.0)
        if not start or duration(pacing.as_run(alike)) >= schedule.micro_batches * len(alike):
            return self._unparted(start)

        def largest(layers: Layers) -> float:
            return np.add.reduceat(self.work.sum(1), [0, *layers]).max()

        def score(layers: Layers) -> float:
            if layers not in times and len(times) < allowed:
                parted = sum(layer in self.attached for layer in layers)
                unbalanced = largest(layers) > (1 + _GAIN_THAT_UNBALANCES) * largest(start)
                handicap = 1 + _GAIN_THAT_PARTS * parted + _GAIN_THAT_UNBALANCES * unbalanced
                times[layers] = self.time(layers, pacing) * handicap
            return times.get(layers, np.inf)

        best = min((start, cheapest(summed(self.work.sum(1).tolist()) ** 2, schedule.stages)), key=score)
        while better := next((near for near in self._near(best) if score(near) < score(best) * (1 - 1e-9)), None):
            best = better
        return best

    def _near(self, layers: Layers) -> Iterator[Layers]:
        """Each run of cuts moved together, the short moves first."""
        runs = sorted(((i, j) for j in range(len(layers) + 1) for i in range(j)), key=lambda run: run[1] - run[0])
        for distance in range(1, min(len(self.work), 13)):
            for first, end in runs:
                for step in (-distance, distance):
                    moved = tuple(layer + step * (first <= i < end) for i, layer in enumerate(layers))
                    if all(a < b for a, b in pairwise([0, *moved, len(self.work)])):
                        yield moved

    def _unparted(self, layers: Layers) -> Layers:
        moved = tuple(layer + (layer in self.attached) for layer in layers)
        return moved if all(a < b for a, b in pairwise([0, *moved, len(self.work)])) else layers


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
