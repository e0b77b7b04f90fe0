"""Predicts the time of code from its arithmetic and its memory traffic.

The unit is the *FLOP equivalent*: the time of one floating-point operation of a large matmul. An equation's cost does
not depend on its neighbours, so that the costs of layers add up to that of a stage.
"""

from collections.abc import Callable, Iterable
from math import log2, prod
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives

from ipujax._compiler.program import PhaseCode
from ipujax._compiler.tracing.equations import VIEWS, Atom, is_product, shape_of
from ipujax._planning.gpus import known_gpu
from ipujax._util.arrays import is_key

# Passes through memory, for each byte of the result. The compiler fuses elementwise work, so most takes less than one.
_CHEAP, _DEAR, _RANDOM = 0.5, 2, 8
_DEAR_FUNCTIONS = {"exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "erf_inv", "sin", "cos"}
_FREE = {"name", "stop_gradient", "optimization_barrier", "slice", "split", "iota", "copy", "random_wrap"}
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 4 / 3, "geqrf": 4 / 3, "eigh": 9, "svd": 20, "eig": 25}
# A task must take as long as Python needs to dispatch so many. benchmarks/executors.py checks the figure on a CPU.
_LEAST_DISPATCHES = 15
_PASSES_OVER_LINK = 4  # in lock-step, a weight and its gradient each leave one device and reach another


class Machine(NamedTuple):
    """Round figures for one device. They compare layouts, and do not foretell a time."""

    flops_per_second: float
    flops_per_byte: float  # of traffic in its own memory
    sent_bytes_per_second: float
    seconds_per_collective: float
    seconds_per_dispatch: float
    host_bytes_per_second: float

    @staticmethod
    def of(device: jax.Device) -> "Machine":
        if (gpu := known_gpu(device)) is None:
            return _CPU if device.platform == "cpu" else _ACCELERATOR
        return _ACCELERATOR._replace(
            flops_per_second=gpu.flops_per_second,
            flops_per_byte=gpu.flops_per_second / gpu.memory_bytes_per_second,
            sent_bytes_per_second=gpu.sent_bytes_per_second,
        )

    def hides_dispatch(self, tasks: int, flops: float, weight_bytes: int) -> bool:
        """Whether an update's tasks are worth a program each, given that lock-step would move the weights instead."""
        seconds = flops / self.flops_per_second + _PASSES_OVER_LINK * weight_bytes / self.sent_bytes_per_second
        return seconds >= tasks * _LEAST_DISPATCHES * self.seconds_per_dispatch

    def effort(self, equations: list[JaxprEqn]) -> float:
        return flops(equations) + self.flops_per_byte * traffic(equations)

    def effort_within(self, code: PhaseCode) -> float:
        """With the reading and writing of the gradients' totals."""
        return self.effort(code.equations) + 2 * self.flops_per_byte * _bytes(code.gradients.values())

    def effort_to_send(self, size: float) -> float:
        return 2 * self.flops_per_byte * size

    def effort_of(self, code: PhaseCode) -> float:
        sent = sum(_bytes(atoms) for link, atoms in code.stores.items() if not link.is_stash)
        return self.effort_within(code) + self.effort_to_send(sent)


_CPU, _ACCELERATOR = Machine(5e10, 4, 2e9, 5e-5, 2e-4, 2e9), Machine(1e14, 100, 1e11, 1e-5, 2e-4, 2e10)


def flops(equations: Iterable[JaxprEqn]) -> int:
    """Those of matmuls, convolutions, factorisations and Fourier transforms."""
    return round(_total(equations, _flops))


def traffic(equations: Iterable[JaxprEqn]) -> float:
    """The bytes that are read from memory and written to it."""
    return _total(equations, _traffic)


def _total(equations: Iterable[JaxprEqn], amount: Callable[[JaxprEqn], float]) -> float:
    """A scan counts every step, a kernel its whole grid, a `cond` its dearest branch, and a `while` one round."""
    total = 0.0
    for equation in equations:
        name, parameters = equation.primitive.name, equation.params
        # The inner program of a scatter or a reduction only combines two elements.
        bodies = () if name.startswith(("scatter", "reduce", "select_and")) else jaxprs_in_params(parameters)
        if not (inner := [_total(body.eqns, amount) for body in bodies]):
            total += amount(equation)
        elif name == "pallas_call":
            total += sum(inner) * prod(n for n in parameters["grid_mapping"].grid if isinstance(n, int))
        else:
            total += max(inner) if name == "cond" else sum(inner) * (parameters["length"] if name == "scan" else 1)
    return total


def _flops(equation: JaxprEqn) -> float:
    primitive, parameters = equation.primitive, equation.params
    if primitive is primitives.dot_general_p:
        lhs, contracted = shape_of(equation.invars[0]), parameters["dimension_numbers"][0][0]
        return 2 * shape_of(equation.outvars[0]).size * prod(lhs.shape[axis] for axis in contracted)
    if primitive.name == "ragged_dot_general":  # each element of the left operand meets one group of the right
        numbers, rhs = parameters["ragged_dot_dimension_numbers"], shape_of(equation.invars[1]).shape
        (_, contracted), (_, batched) = numbers.dot_dimension_numbers
        shared = (*contracted, *batched, *numbers.rhs_group_dimensions)
        return 2 * shape_of(equation.invars[0]).size * prod(n for axis, n in enumerate(rhs) if axis not in shared)
    if primitive is primitives.conv_general_dilated_p:
        kernel, outputs = shape_of(equation.invars[1]), parameters["dimension_numbers"].rhs_spec[0]
        taps = prod(n for axis, n in enumerate(kernel.shape) if axis != outputs)
        return 2 * shape_of(equation.outvars[0]).size * taps // prod(parameters["lhs_dilation"])
    if primitive.name.startswith("scaled_matmul"):  # both operands end with the contracted axis
        return 2 * shape_of(equation.outvars[0]).size * shape_of(equation.invars[0]).shape[-1]
    if primitive.name == "triangular_solve":
        return shape_of(equation.invars[1]).size * shape_of(equation.invars[0]).shape[-1]
    if primitive.name in _FACTORISATIONS:
        matrices = shape_of(equation.invars[0])
        return _FACTORISATIONS[primitive.name] * matrices.size * min(matrices.shape[-2:])
    if primitive.name == "fft":
        return 5 * shape_of(equation.invars[0]).size * log2(max(prod(parameters["fft_lengths"]), 1))
    return 0


def _traffic(equation: JaxprEqn) -> float:
    name, made = equation.primitive.name, _bytes(equation.outvars)
    if equation.primitive in VIEWS or name in _FREE:
        return 0
    if name in ("gather", "dynamic_slice", "concatenate", "pad", "rev"):
        return 2 * made
    if name.startswith("scatter"):
        return 3 * _bytes(equation.invars[2:])
    if name == "dynamic_update_slice":
        return 2 * _bytes(equation.invars[1:])
    if name in ("sort", "top_k"):
        operand = shape_of(equation.invars[0])
        return _bytes(equation.invars) * 2 * log2(max(operand.shape[equation.params.get("dimension", -1)], 2))
    if "window_dimensions" in equation.params:  # pooling, and its gradient
        smaller = min(made, _bytes(equation.invars[:1]))
        return _bytes(equation.invars) + made + smaller * prod(equation.params["window_dimensions"])
    if is_product(equation) or "callback" in name or name.startswith(("reduce_", "cum", "arg")):
        return _bytes(equation.invars) + made
    return made * (_RANDOM if name in ("random_bits", "threefry2x32") else _DEAR if name in _DEAR_FUNCTIONS else _CHEAP)


def _bytes(atoms: Iterable[Atom]) -> int:
    shapes = [shape_of(atom) for atom in atoms if hasattr(atom.aval, "shape")]
    return sum(shape.size * shape.dtype.itemsize for shape in shapes if not is_key(shape))
