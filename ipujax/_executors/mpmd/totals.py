"""Runs a phase, and adds each weight's gradient to its total as soon as it is known.

Left to itself, XLA goes back through the whole stage first and computes the weights' gradients afterwards, so it
keeps every layer's incoming gradient meanwhile. A barrier at each matmul, convolution or remat holds it to the
order here.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._executors.accumulation import Accumulation
from ipujax._executors.mpmd.held import Held, Tally
from ipujax._graph.equations import Rule, Values, bind, is_product, read, run, variables
from ipujax._graph.phases import PhaseCode


class Totals:
    """For one pass through `code`. It replaces the totals in `held`, and their counts."""

    def __init__(self, device: int, code: PhaseCode, accumulation: Accumulation, held: dict[Held, jax.Array]) -> None:
        self._device, self._code, self._accumulation, self._held = device, code, accumulation, held
        self._sparse = code.sparse_gradients

    def run(self, apply: Rule, equations: list[JaxprEqn], values: Values) -> None:
        """As `equations.run`."""
        code, held = self._code, self._held
        positions: dict[Var, list[int]] = defaultdict(list)
        for position, gradient in code.gradients.items():
            if isinstance(gradient, Var):
                positions[gradient].append(position)
        weight = [code.gradient_weight] if isinstance(code.gradient_weight, Var) else []
        unadded, fresh, made = dict.fromkeys(code.gradients), list[Held](), set[Var]()
        for equation in equations:
            if fresh and equation.primitive is primitives.remat_p:  # before it rebuilds its activations
                self._tie([var for var in variables(equation.invars) if var in made], fresh, values)
            run([equation], values, apply)
            made.update(equation.outvars)
            if fresh and is_product(equation):
                self._tie(equation.outvars, fresh, values)
            if all(var in values for var in weight):
                for position in (position for var in equation.outvars for position in positions[var]):
                    fresh.append(self._add(position, values))
                    del unadded[position]
        for position in unadded:
            self._add(position, values)
        for seen in dict.fromkeys(map(self._seen, code.gradients)):
            held[seen] += self._weight(values)

    def _tie(self, later: Sequence[Var], fresh: list[Held], values: Values) -> None:
        """Whatever reads `later` waits for the `fresh` totals. It empties that list."""
        arrays, totals = jax.lax.optimization_barrier((read(values, later), [self._held[key] for key in fresh]))
        values.update(zip(later, arrays, strict=True))
        self._held.update(zip(fresh, totals, strict=True))
        fresh.clear()

    def _seen(self, position: int) -> Held:
        return Held(self._device, Tally.SEEN, self._accumulation.group_of[self._device, position])

    def _weight(self, values: Values) -> jax.Array | float:
        weight = self._code.gradient_weight
        return 1.0 if weight is None else jnp.asarray(read(values, [weight])[0], float)

    def _add(self, position: int, values: Values) -> Held:
        held, total, seen = self._held, Held(self._device, Tally.TOTAL, position), self._seen(position)
        add = partial(self._accumulation.add, seen.position, seen=held[seen], weight=self._weight(values))
        gradient = jnp.asarray(read(values, [self._code.gradients[position]])[0])
        if (scatter := self._sparse.get(position)) and gradient.dtype == held[total].dtype:
            # The rows go straight into the total, which saves an array of the whole table's size.
            zeros, indices, rows = map(jnp.asarray, read(values, scatter.invars))
            [held[total]] = bind(scatter, [add(held[total], zeros), indices, add(jnp.zeros_like(rows), rows)])
        else:
            held[total] = add(held[total], gradient)
        return total
