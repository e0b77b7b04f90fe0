"""Moves the cuts of a chain of layers until the schedule's simulated time is as short as it gets."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ipujax._executors.protocol import Pacing
from ipujax._planning.partition import cheapest, summed
from ipujax.schedules._simulation import Costs, duration, phase_costs

Layers = tuple[int, ...]  # those that begin the later stages

_MOST_SIMULATED_TASKS = 100_000  # about half a second
# A cut before an attached layer, such as a convolution's norm, must save this share of the time.
_GAIN_THAT_PARTS = 0.03
# Cuts that make the largest stage larger by this share must save as much of the time, since it needs more memory.
_GAIN_THAT_UNBALANCES = 0.05


@dataclass(frozen=True)
class Chain:
    """Attributes:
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
