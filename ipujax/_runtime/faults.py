"""Runs a program one operation at a time, to find where a non-finite result came from.

A fault follows the non-finite values it causes, and is forgotten when they turn finite again. That is
what excuses a deliberate infinity, such as a softmax mask, that shares a step with a real fault.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.fusible import fusible_p
from ipujax._compiler.tracing.equations import FlatJaxpr, Values, bind, read, run, scan_operands, shape_of
from ipujax._compiler.tracing.flattening import flatten
from ipujax._compiler.tracing.refusals import source_line

_ELEMENTWISE = ("add", "add_any", "sub", "mul", "div", "exp", "log", "convert_element_type")
# The operand, and its values, at which an infinity is exact rather than an overflow.
_POLES = {
    "div": (1, [0]),
    "log": (0, [0]),
    "log1p": (0, [-1]),
    "rsqrt": (0, [0]),
    "pow": (0, [0]),
    "integer_pow": (0, [0]),
    "atanh": (0, [-1, 1]),
}


class Fault(NamedTuple):
    order: int
    kind: str
    operation: str
    line: str
    place: str


class Faulty(NamedTuple):
    """A non-finite value, and the first fault of a trapped kind behind it."""

    value: jax.Array
    fault: Fault


Watched = jax.Array | Faulty


def first_fault(values: Sequence[Watched]) -> Fault | None:
    return min((value.fault for value in values if isinstance(value, Faulty)), default=None)


def _plain(value: Watched) -> jax.Array:
    return value.value if isinstance(value, Faulty) else value


def _numbers(value: jax.Array) -> np.ndarray:
    """The value, if it can be non-finite, in a type that NumPy knows."""
    if not jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        return np.zeros(())
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _is_finite(value: jax.Array) -> bool:
    return bool(np.isfinite(_numbers(value)).all())


class Watcher:
    """Runs equations one at a time, and marks each non-finite result with its fault. A fault records the `place`."""

    def __init__(self, traps: Collection[str]) -> None:
        self.traps, self.place, self._order = traps, "", count()
        self._enclosing: list[JaxprEqn] = []

    def run(self, equations: list[JaxprEqn], values: Values) -> None:
        run(equations, values, self._apply)

    def call(self, function: Callable[..., object], *arguments: object) -> list[Watched]:
        """The leaves of `function(*arguments)`."""
        is_leaf = lambda value: isinstance(value, Faulty)  # noqa: E731
        jaxpr = jax.make_jaxpr(function)(*jax.tree.map(_plain, arguments, is_leaf=is_leaf))
        return self._evaluate(flatten(jaxpr, final=True), jax.tree.leaves(arguments, is_leaf=is_leaf))

    def _evaluate(self, flat: FlatJaxpr, arguments: Sequence[Any]) -> list[Any]:
        values = flat.constants | dict(zip(flat.inputs, arguments, strict=True))
        self.run(flat.equations, values)
        return read(values, flat.outputs)

    def _apply(self, equation: JaxprEqn, arguments: list[Any]) -> list[Any]:
        operands = list(map(_plain, arguments))
        outputs = bind(equation, operands)
        if all(map(_is_finite, outputs)):
            return outputs
        fault = first_fault(arguments)
        if fault is None:
            self._enclosing.insert(0, equation)
            inside = self._enter(equation, operands)
            del self._enclosing[0]
            if inside is not None:
                return inside
            fault = self._classify(equation, operands, outputs)
        return [value if fault is None or _is_finite(value) else Faulty(value, fault) for value in outputs]

    def _classify(self, equation: JaxprEqn, operands: list[jax.Array], outputs: list[jax.Array]) -> Fault | None:
        name = equation.primitive.name
        inputs, results = list(map(_numbers, operands)), list(map(_numbers, outputs))

        def creates(found: Callable[[np.ndarray], np.ndarray], excuse: Callable[[np.ndarray], np.ndarray]) -> bool:
            if name in _ELEMENTWISE:
                return bool((found(results[0]) & ~np.any(np.broadcast_arrays(*map(excuse, inputs)), 0)).any())
            return any(found(x).any() for x in results) and not any(excuse(x).any() for x in inputs)

        kinds = {}
        if any(np.isnan(result).any() for result in results):
            kinds["invalid"] = "" if creates(np.isnan, np.isnan) else ", given a value that was already NaN"
        if creates(np.isinf, lambda x: ~np.isfinite(x)):
            operand, poles = _POLES.get(name, (0, []))
            kinds = {"divide" if np.isin(inputs[operand], poles).any() else "overflow": ""} | kinds
        for kind, remark in kinds.items():
            if kind in self.traps:
                operation = f"{name} ({shape_of(equation.outvars[0]).dtype}){remark}"
                return Fault(next(self._order), kind, operation, source_line(equation, *self._enclosing), self.place)
        return None

    def _enter(self, equation: JaxprEqn, operands: list[jax.Array]) -> list[Watched] | None:
        """Runs the inside of a loop, branch, remat or fusible. None for any other operation."""
        primitive, parameters = equation.primitive, equation.params
        inside = partial(flatten, final=True)
        if primitive in (primitives.remat_p, fusible_p):
            return self._evaluate(inside(parameters["jaxpr"]), operands)
        if primitive is primitives.cond_p:
            return self._evaluate(inside(parameters["branches"][int(operands[0])]), operands[1:])
        if primitive is primitives.scan_p:
            return self._scan(equation, inside(parameters["jaxpr"]), operands)
        if primitive is primitives.while_p:
            test, body = inside(parameters["cond_jaxpr"]), inside(parameters["body_jaxpr"])
            first = parameters["cond_nconsts"]
            second = first + parameters["body_nconsts"]
            carry: list[Watched] = list(operands[second:])
            while test(*operands[:first], *map(_plain, carry))[0]:
                carry = self._evaluate(body, [*operands[first:second], *carry])
            return carry
        return None

    def _scan(self, equation: JaxprEqn, body: FlatJaxpr, operands: list[jax.Array]) -> list[Watched]:
        constants, carry, xs = scan_operands(equation, operands)
        carried = len(carry)
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        quick, steps = jax.jit(body.__call__), []
        for step in range(equation.params["length"])[order]:
            arguments = [*constants, *carry, *(x[step] for x in xs)]
            outputs = quick(*map(_plain, arguments))
            if (fault := first_fault(carry)) is not None:
                outputs = [value if _is_finite(value) else Faulty(value, fault) for value in outputs]
            elif not all(map(_is_finite, outputs)):
                outputs = self._evaluate(body, arguments)
            carry = outputs[:carried]
            steps.append(outputs[carried:])
        stacked = []
        for column in zip(*steps[order], strict=True):
            value, fault = jnp.stack(list(map(_plain, column))), first_fault(column)
            stacked.append(value if fault is None else Faulty(value, fault))
        return [*carry, *stacked]
