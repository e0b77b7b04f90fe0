"""Puts operations in the forms that run quickly on a CPU. Results stay the same, to rounding."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.kernels.convolution import fits_convolution_kernel, run_convolution_kernel
from ipujax._compiler.kernels.dense import is_thin_product, multiply_by_kernel
from ipujax._compiler.kernels.library import Kernels, load_kernels
from ipujax._compiler.kernels.lstm import fits_lstm_kernel, run_lstm_kernel
from ipujax._compiler.rewrites.blocks import multiply_in_blocks, transposes_much
from ipujax._compiler.rewrites.convolution import convolve
from ipujax._compiler.rewrites.dense_gradients import is_quicker_transposed, multiply_transposed
from ipujax._compiler.rewrites.partials import PARTIAL_SUM_SCOPE
from ipujax._compiler.tracing.equations import Rule
from ipujax._compiler.tracing.layer import Layer
from ipujax._compiler.tracing.walk import replacing


def running_on(platform: str | None, otherwise: Rule, *, is_split: bool = False) -> Rule:
    """The rule by which an executor runs a phase. It comes last, so plans and traps never see a kernel.

    Args:
        is_split: Whether a stage mesh splits the phase. The compiler cannot split a kernel.
    """

    def kernels_for(equation: JaxprEqn) -> Kernels | None:
        fits = fits_lstm_kernel(equation) or fits_convolution_kernel(equation) or is_thin_product(equation)
        return load_kernels() if fits and not is_split and not _is_partial_sum(equation) else None

    def is_slow(equation: JaxprEqn) -> bool:
        is_slow_matmul = is_quicker_transposed(equation) or (transposes_much(equation) and not is_split)
        return is_slow_matmul or _is_convolution(equation) or kernels_for(equation) is not None

    def quick_form(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array | list[jax.Array]:
        if is_thin_product(equation) and (kernels := kernels_for(equation)):
            return multiply_by_kernel(kernels, equation, operands[0], Layer(jnp.asarray(operands[1])))
        if is_quicker_transposed(equation):
            return multiply_transposed(equation, operands)
        if transposes_much(equation):
            return multiply_in_blocks(equation, operands)
        if kernels := kernels_for(equation):
            run_kernel = run_convolution_kernel if _is_convolution(equation) else run_lstm_kernel
            return run_kernel(kernels, equation, operands)
        lhs, rhs = operands
        return convolve(lhs, rhs, equation.params, matmul_allowed=not _is_partial_sum(equation))

    return replacing(is_slow, lambda: quick_form, otherwise) if platform == "cpu" else otherwise


def _is_convolution(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.conv_general_dilated_p


def _is_partial_sum(equation: JaxprEqn) -> bool:
    return PARTIAL_SUM_SCOPE in str(equation.source_info.name_stack)
