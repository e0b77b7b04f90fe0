"""Searches layouts in the order of their predicted time, and takes the first that fits."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from ipujax._compiler.tracing.refusals import UnsuitableLayout
from ipujax._planning.balance import Layers
from ipujax._planning.budget import budget_bytes
from ipujax._planning.candidates import (
    Candidate,
    Fitting,
    Refusal,
    describe,
    devices_used,
    predict,
    table_of,
)
from ipujax._planning.layout import Layout
from ipujax._planning.memory import FOR_CONSTANTS, IN_UPDATE, Verdict, fullest_count, measure_memory, verdict_on
from ipujax._planning.planner import Planner
from ipujax._planning.reports.display import Table, in_bytes
from ipujax._planning.resorts import Resort, even_share, low_estimate, resorts
from ipujax._runtime.executors import is_one_program
from ipujax._runtime.protocol import Executor

_MOST_TIMED_ALIKE = 2  # with the same replicas and devices, since those differ too little to be worth more
_PATIENCE = 3  # after so many thrifty layouts have failed, the rest are tried only if the thriftiest of them fits


class Search:
    """The search behind `autoplan`.

    Candidates wait in a queue, ordered by predicted time. Only the one at its head gets dearer work: a bound on its
    memory, then tuned cuts, and then compiling. If it does not fit, it goes back with its next smaller cuts.

    Args:
        devices: The most that a layout may use.
        pool: The JAX devices that they are taken from.
        tell: Takes a line of progress.
    """

    def __init__(self, planner: Planner, devices: int, pool: np.ndarray, tell: Callable[[str], None]) -> None:
        self._planner, self._devices, self._pool, self._tell = planner, devices, pool, tell
        self._refused: list[Refusal] = []
        self._queue: list[Candidate] = []
        self._by_thrift: list[Candidate] = []  # the latest resort's thrifty ones, by their estimates
        self._unsuitable: UnsuitableLayout | None = None

    def run(self, base: Layout, timed: int, measure: Callable[[Executor], float]) -> tuple[Layout, Table]:
        """The layout, and a table of it and its rivals. `base` gives the options that are not searched.

        So many of the best are `timed` with `measure`, which then decides.
        """
        budget = budget_bytes(base.budget, self._pool)
        for resort in resorts(self._planner, base, self._devices):
            found = []
            for fitting in islice(self._those_that_fit(resort, budget), max(timed, 1)):
                if timed:
                    self._tell(f"Timing {describe(fitting.candidate.layout)}")
                found.append(fitting._replace(measured_seconds=measure(fitting.executor)) if timed else fitting)
            if found:
                found.sort(key=lambda fitting: fitting.measured_seconds or 0)
                return self._named(found[0].candidate), table_of(found, self._refused, sorted(self._queue))
        # The estimates may have been too high, and a refusal should have true figures.
        bounded = [refusal.candidate for refusal in sorted(self._refused, key=lambda refusal: refusal.need)]
        for smallest in [*self._by_thrift, *bounded]:
            refusals = len(self._refused)
            if after_all := self._try(smallest, None):
                return self._named(smallest), table_of([after_all], self._refused, [])
            if len(self._refused) > refusals:  # otherwise it cannot run this model
                raise ValueError(self._why_nothing_fits(base, budget or 0))
        raise self._unsuitable or ValueError(
            f"No layout of at most {self._devices} device(s) fills its stage mesh and gives every process one. "
            "Allow more."
        )

    def _why_nothing_fits(self, base: Layout, budget: int) -> str:
        nearest, need, exact, culprit = min(self._refused, key=lambda refusal: (not refusal.exact, refusal.need))
        remedies = ["raise the budget to that"] * exact
        if culprit == "constants":
            remedies.append(FOR_CONSTANTS)
        elif culprit in ("weights", "gradients", "optimizer", "ema", IN_UPDATE):
            remedies += ["use more devices", *["use an optimizer with less state"] * (culprit == IN_UPDATE)]
        elif self._planner.traced.shapes.batch[0].shape[0] > 1:
            remedies.append("use smaller micro-batches")
        if is_one_program(base.executor) and not self._planner.outline.searches_line:
            remedies.append("use executor='auto', under which weights can be sharded and offloaded too")
        return (
            f"No layout on {self._devices} device(s) fits the budget of {in_bytes(budget)}. The nearest "
            f"({describe(nearest.layout)}) needs {'' if exact else 'at least '}{in_bytes(need)} ({need:,} bytes), "
            f"mostly for {culprit}. To go on, {', or '.join(remedies) or 'use a smaller model'}."
        )

    def _those_that_fit(self, resort: Resort, budget: int | None) -> Iterator[Fitting]:
        planner, alike, failures = self._planner, Counter[tuple[int, int]](), 0
        tried = [replace(own.candidate.layout, executor=own.candidate.executor) for own in self._refused]
        layouts = [each for each in dict.fromkeys((*resort.usual, *resort.thrifty)) if each not in tried]
        self._tell(f"Predicting the time of {len(layouts)} layouts")
        for order, layout in enumerate(layouts):
            self._enqueue(layout, planner.balanced(layout, len(layout.device_mapping or ())), None, order)
        thrifty = [own for own in self._queue if own.layout not in resort.usual]
        estimates = {own.order: low_estimate(planner, own.layout, own.layers) for own in thrifty}
        self._by_thrift = sorted(thrifty, key=lambda own: (estimates[own.order], own)) or self._by_thrift
        while self._queue:
            candidate = heapq.heappop(self._queue)
            layout, is_thrifty = candidate.layout, candidate.order in estimates
            # Recomputation is only worth timing where nothing fits without it.
            shape, most = (layout.replicas, devices_used(layout)), 1 if layout.recompute else _MOST_TIMED_ALIKE
            if alike[shape] >= most:
                continue
            need = estimates[candidate.order] if is_thrifty else even_share(planner, layout)
            if budget is not None and need > budget:
                self._refused.append(Refusal(candidate, need))
            elif candidate.smaller is None and not is_thrifty:
                choices = planner.choices(layout, len(candidate.layers) + 1)
                self._enqueue(layout, choices, choices, candidate.order)
            elif fitting := self._try(candidate, budget):
                alike[shape] += 1
                yield fitting
            elif candidate.smaller is not None:
                self._enqueue(layout, candidate.smaller, candidate.smaller, candidate.order)
            else:
                failures += 1
                if failures == _PATIENCE and self._is_too_large(self._by_thrift[0], budget):
                    self._queue = sorted(own for own in self._queue if own.order not in estimates)

    def _is_too_large(self, candidate: Candidate, budget: int | None) -> bool:
        refusals = len(self._refused)
        self._try(candidate, budget)
        return len(self._refused) > refusals

    def _enqueue(self, layout: Layout, choices: Iterator[Layers], smaller: Iterator[Layers] | None, order: int) -> None:
        if (layers := next(choices, None)) is not None:
            heapq.heappush(self._queue, predict(self._planner, layout, layers, smaller, order, self._pool.flat[0]))

    def _try(self, candidate: Candidate, budget: int | None) -> Fitting | None:
        """It compiles the candidate unless its buffers alone are over the `budget`. One that is too large is noted."""
        layout, cuts = candidate.layout, tuple(self._planner.starts[layer] for layer in candidate.layers)
        try:
            executor = self._planner.build_at(layout, cuts, len(cuts) + 1)
        except UnsuitableLayout as error:
            self._unsuitable = error
            return None
        verdict, exact = Verdict(fullest_count(executor), budget or 0), False
        if budget is None or verdict.fits:
            self._tell(f"Compiling {describe(layout)} ({len(self._refused)} over budget so far)")
            if (memory := measure_memory(executor, layout)).fits:
                return Fitting(candidate, memory.device_bytes, executor)
            verdict, exact = verdict_on(memory, verdict.budget), memory.refusal is None
        self._refused.append(Refusal(candidate, sum(verdict.uses.values()), exact, verdict.culprit(layout)))
        return None

    def _named(self, candidate: Candidate) -> Layout:
        """Where the cuts have no paths, `split=n` finds them again."""
        paths = self._planner.splitter.paths_of([self._planner.starts[layer] for layer in candidate.layers])
        return replace(candidate.layout, split=paths) if paths else candidate.layout
