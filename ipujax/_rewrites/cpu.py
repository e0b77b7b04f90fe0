"""Puts operations in the forms that run quickly on a CPU. Results stay the same, to rounding."""

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._graph.equations import FlatJaxpr, Rule
from ipujax._graph.walk import replace_operations, replacing
from ipujax._rewrites.convolution import convolve
from ipujax._rewrites.kernels.convolution import fits_convolution_kernel, run_convolution_kernel
from ipujax._rewrites.kernels.library import Kernels, load_kernels
from ipujax._rewrites.kernels.lstm import fits_lstm_kernel, run_lstm_kernel
from ipujax._rewrites.matmul import contracts_rows, multiply_rows
from ipujax._rewrites.partials import PARTIAL_SUM_SCOPE


def speed_up_matmuls(flat: FlatJaxpr) -> FlatJaxpr:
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
