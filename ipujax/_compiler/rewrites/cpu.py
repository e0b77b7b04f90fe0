"""Puts operations in the forms that run quickly on a CPU. Results stay the same, to rounding."""

from math import prod

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.kernels.convolution import fits_convolution_kernel, run_convolution_kernel
from ipujax._compiler.kernels.library import Kernels, load_kernels
from ipujax._compiler.kernels.lstm import fits_lstm_kernel, run_lstm_kernel
from ipujax._compiler.rewrites.convolution import convolve
from ipujax._compiler.rewrites.partials import PARTIAL_SUM_SCOPE
from ipujax._compiler.tracing.equations import FlatJaxpr, Parameters, Rule, shape_of
from ipujax._compiler.tracing.walk import replace_operations, replacing

_LEAST_SIDE = 128  # below it, the transpose is too large a share of the work


def speed_up_matmuls(flat: FlatJaxpr) -> FlatJaxpr:
    """Puts weight gradients in the form that jaxlib 0.10 runs quickly. Later versions need no help.

    It sends a matmul that contracts its left operand's first axis to a slower library, which costs more than
    transposing that operand.
    """
    return replace_operations(flat, contracts_rows, lambda: _quick_matmul)


def running_on(platform: str, otherwise: Rule, *, is_split: bool = False) -> Rule:
    """The rule by which an executor runs a phase. It comes last, so plans and traps never see a kernel.

    Args:
        is_split: Whether a stage mesh splits the phase. The compiler cannot split a kernel.
    """

    def kernels_for(equation: JaxprEqn) -> Kernels | None:
        fits = fits_lstm_kernel(equation) or fits_convolution_kernel(equation)
        return load_kernels() if fits and not is_split and not _is_partial_sum(equation) else None

    def is_slow(equation: JaxprEqn) -> bool:
        return _is_convolution(equation) or kernels_for(equation) is not None

    def quick_form(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array | list[jax.Array]:
        if kernels := kernels_for(equation):
            run_kernel = run_convolution_kernel if _is_convolution(equation) else run_lstm_kernel
            return run_kernel(kernels, equation, operands)
        lhs, rhs = operands
        return convolve(lhs, rhs, equation.params, matmul_allowed=not _is_partial_sum(equation))

    return replacing(is_slow, lambda: quick_form, otherwise) if platform == "cpu" else otherwise


def _quick_matmul(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    lhs, rhs = operands
    return multiply_rows(lhs, rhs, equation.params)


def _is_convolution(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.conv_general_dilated_p


def _is_partial_sum(equation: JaxprEqn) -> bool:
    return PARTIAL_SUM_SCOPE in str(equation.source_info.name_stack)


def contracts_rows(equation: JaxprEqn) -> bool:
    """Whether it is a wide `x.T @ y`, over any leading axes, with no more to transpose than its result holds."""
    if jax.__version_info__ >= (0, 11) or equation.primitive is not primitives.dot_general_p:
        return False
    contracted, batched = equation.params["dimension_numbers"]
    rows = tuple(range(len(contracted[0])))
    sides = [prod(shape_of(atom).shape[len(rows) :]) for atom in equation.invars]
    cheap = min(sides) >= _LEAST_SIDE and shape_of(equation.invars[1]).size <= prod(sides)
    return bool(rows) and contracted == (rows, rows) and not batched[0] and cheap


def multiply_rows(lhs: jax.Array, rhs: jax.Array, parameters: Parameters) -> jax.Array:
    """Autodiff goes on to transpose a weight's gradient, so this makes the transpose of the result first."""
    axes = len(parameters["dimension_numbers"][0][0])
    left, right = (x.reshape(prod(x.shape[:axes]), prod(x.shape[axes:])) for x in (lhs, rhs))
    # Else XLA transposes every layer's input long before its gradient arrives, and holds them all.
    left, right = jax.lax.optimization_barrier((left, right))
    options = {name: parameters[name] for name in ("precision", "preferred_element_type")}
    transposed = jax.lax.dot(jax.lax.optimization_barrier(right.T), left, **options)
    return transposed.T.reshape(*lhs.shape[axes:], *rhs.shape[axes:])
