"""Works on weights and gradient totals where they lie, rather than on copies.

Left to autodiff, a scan over stacked layers copies each layer's weights out of the stack, zeroes a second stack, and
copies each layer's gradient into that. Only then could it be added to the total. Here the scan carries the total, and
each step adds to its own layer. That much is plain JAX. On a CPU, kernels also take the place of the matmuls, so that
they read the stack and add to the total without any array between.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.kernels.dense import add_by_kernel, fits_gradient_kernel, fits_product_kernel, multiply_by_kernel
from ipujax._compiler.kernels.library import Kernels, load_kernels
from ipujax._compiler.marks import runs_in_segments
from ipujax._compiler.phases.terms import find_terms
from ipujax._compiler.program import PhaseCode, constant_zeros, is_zero
from ipujax._compiler.tracing.equations import (
    FlatJaxpr,
    Rule,
    bind,
    nested,
    read,
    run,
    scan_operands,
    shape_of,
    stacked_results,
)
from ipujax._compiler.tracing.flattening import flatten
from ipujax._compiler.tracing.layer import Layer

Arrays = list[jax.Array]
_Carry = tuple[Arrays, Arrays]  # the scan's own, and the totals


@dataclass(eq=False)
class Total:
    """Where a gradient goes. It becomes `kept` times what it was, plus `added` times each of the gradient's terms."""

    layer: Layer
    kept: jax.Array
    added: jax.Array

    @staticmethod
    def of(array: jax.Array, add: Callable[[jax.Array, jax.Array], jax.Array]) -> "Total":
        """`add(total, gradient)` is linear in both."""
        one, zero = jnp.ones((), array.dtype), jnp.zeros((), array.dtype)
        return Total(Layer(array), add(one, zero), add(zero, one))

    def add(self, term: jax.Array) -> None:
        self.become(self.layer.written(self.layer.read() * self.kept + self.scaled(term)))

    def scaled(self, term: jax.Array) -> jax.Array:
        return jnp.asarray(term, self.added.dtype) * self.added

    def become(self, layer: Layer) -> None:
        """With one more term in it."""
        self.layer, self.kept = layer, jnp.ones_like(self.kept)


@dataclass(frozen=True)
class InPlace:
    """Computes some equations, which are a phase's or those inside one of its scans or remats.

    Attributes:
        otherwise: The rule for an equation that has nothing to gain.
        layers: The variables that are a layer of a stack.
    """

    equations: list[JaxprEqn]
    otherwise: Rule
    may_use_kernels: bool
    layers: Mapping[Var, Layer]

    def saves_a_copy(self, equation: JaxprEqn, into_whole: bool = True) -> bool:
        """Whether it is of a kind that can add a gradient to its total without making all of it first.

        Args:
            into_whole: Whether the total is one array. If it must be copied into one, a matmul gains nothing.
        """
        if equation.primitive is primitives.remat_p:
            return any(self.saves_a_copy(inner, into_whole) for inner in nested(equation))
        adds_rows = equation.primitive is primitives.scatter_add_p and is_zero(equation.invars[0], self._zeros)
        has_kernel = self._kernels_if(into_whole and fits_gradient_kernel(equation)) is not None
        return adds_rows or _is_plain_scan(equation) or has_kernel

    def rule(self, totals: Mapping[Var, Total]) -> Rule:
        """For `run`. The variables in `totals` are added to them, and have no value that anything may read."""

        def apply(equation: JaxprEqn, operands: Arrays) -> Sequence[jax.Array]:
            own = {i: totals[var] for i, var in enumerate(equation.outvars) if var in totals}
            if _is_plain_scan(equation) and (own or self._has_product_for_kernel(equation)):
                return self._scan(equation, operands, own)
            if equation.primitive is primitives.remat_p and (own or self._layers_among(equation)):
                return self._remat(equation, operands, own)
            if 0 in own and self._try_adding(equation, operands, own[0]):
                return [jnp.zeros_like(shape_of(equation.outvars[0]))]  # nothing reads it
            weight = self._layers_among(equation).get(1)
            if weight is not None and (kernels := self._kernels_if(fits_product_kernel(equation))):
                results: Sequence[jax.Array] = [multiply_by_kernel(kernels, equation, operands[0], weight)]
            else:
                results = self.otherwise(equation, operands)
            for i, total in own.items():
                total.add(results[i])
            return results

        return apply

    @cached_property
    def _zeros(self) -> set[Var]:
        return constant_zeros(self.equations)

    def _kernels_if(self, fits: bool) -> Kernels | None:
        return load_kernels() if fits and self.may_use_kernels else None

    def _has_product_for_kernel(self, scan: JaxprEqn) -> bool:
        """A guess from the shapes, which only spares other scans from being traced again."""
        stacks = [shape_of(atom).shape for atom in scan_operands(scan, scan.invars).stacked]
        stacked = {shape[axes:] for shape in stacks for axes in range(1, len(shape))}
        weights = {shape_of(inner.invars[1]).shape for inner in filter(fits_product_kernel, nested(scan))}
        return self._kernels_if(not stacked.isdisjoint(weights)) is not None

    def _layers_among(self, equation: JaxprEqn) -> dict[int, Layer]:
        """By the operand's position."""
        return {i: self.layers[x] for i, x in enumerate(equation.invars) if isinstance(x, Var) and x in self.layers}

    def _try_adding(self, equation: JaxprEqn, operands: Arrays, total: Total) -> bool:
        if kernels := self._kernels_if(fits_gradient_kernel(equation)):
            total.become(add_by_kernel(kernels, equation, operands, total.layer, total.kept, total.added))
            return True
        if equation.primitive is primitives.scatter_add_p and self.saves_a_copy(equation):  # an embedding's rows
            _, indices, rows = operands
            if shape_of(equation.outvars[0]).dtype == total.added.dtype:
                [new] = bind(equation, [total.layer.read() * total.kept, indices, total.scaled(rows)])
                total.become(total.layer.written(new))
                return True
        return False

    def _scan(self, scan: JaxprEqn, operands: Arrays, totals: dict[int, Total]) -> Arrays:
        body, options = flatten(scan.params["jaxpr"], final=True), scan.params
        constants, start, stacked = scan_operands(scan, operands)
        outer, first_stacked = self._layers_among(scan), len(operands) - len(stacked)
        stacks = {i: outer.get(i) or Layer(jnp.asarray(x)) for i, x in enumerate(stacked, first_stacked)}
        steady = {i: layer for i, layer in outer.items() if i < len(constants)}  # a carry only starts as its layer
        by_layer = {i: total for i, total in totals.items() if i >= len(start)}
        carried = list(dict.fromkeys(by_layer.values()))

        def step(carry: _Carry, inputs: tuple[jax.Array, Arrays]) -> tuple[_Carry, Arrays]:
            (state, sums), (number, xs) = carry, inputs
            inner = {
                total: replace(total, layer=Layer(array, (*total.layer.numbers, number)))
                for total, array in zip(carried, sums, strict=True)
            }
            layers = steady | {i: stack.inner(number) for i, stack in stacks.items()}
            outputs = self._call(body, [*constants, *state, *xs], layers, {i: inner[t] for i, t in by_layer.items()})
            return (outputs[: len(state)], [total.layer.stack for total in inner.values()]), outputs[len(state) :]

        first = start, [total.layer.stack for total in carried]
        inputs = jnp.arange(options["length"], dtype=jnp.int32), stacked
        (last, sums), ys = jax.lax.scan(step, first, inputs, reverse=options["reverse"], unroll=options["unroll"])
        for total, array in zip(carried, sums, strict=True):
            total.become(total.layer._replace(stack=array))
        for i in sorted(totals.keys() - by_layer.keys()):  # of weights that all layers share
            totals[i].add(last[i])
        return [*last, *ys]

    def _remat(self, remat: JaxprEqn, operands: Arrays, totals: dict[int, Total]) -> Arrays:
        """All that is left of it by now is a barrier, which keeps XLA from merging its work with the first pass."""
        is_held = np.broadcast_to(remat.params["prevent_cse"], len(operands)) & remat.params["differentiated"]
        held = iter(jax.lax.optimization_barrier(list(compress(operands, is_held))))
        operands = [next(held) if own else operand for operand, own in zip(operands, is_held, strict=True)]
        return self._call(flatten(remat.params["jaxpr"], final=True), operands, self._layers_among(remat), totals)

    def _call(self, body: FlatJaxpr, operands: Arrays, layers: dict[int, Layer], totals: dict[int, Total]) -> Arrays:
        """`layers` and `totals` go by the positions of its inputs and outputs. For a total it returns a stand-in."""
        equations, terms = find_terms(body.equations, body.outputs, {i: body.outputs[i] for i in totals})
        inner = replace(self, equations=equations, layers={body.inputs[i]: layer for i, layer in layers.items()})
        values = body.constants | dict(zip(body.inputs, operands, strict=True))
        run(equations, values, inner.rule({var: totals[i] for var, i in terms.items()}))
        for i in sorted(totals.keys() - terms.values()):
            totals[i].add(*read(values, [body.outputs[i]]))
        return [jnp.zeros(()) if i in totals else read(values, [atom])[0] for i, atom in enumerate(body.outputs)]


def adds_layer_by_layer(code: PhaseCode) -> bool:
    """Whether one of its scans will carry a total."""
    equations, terms = find_terms(code.equations, code.outputs, code.gradients)
    return any(var in terms for scan in filter(_is_plain_scan, equations) for var in stacked_results(scan))


def _is_plain_scan(equation: JaxprEqn) -> bool:
    """One in segments is left to `streaming`."""
    return equation.primitive is primitives.scan_p and equation.params["length"] > 0 and not runs_in_segments(equation)
