"""New tensors: filled ones and ranges. One that PyTorch leaves uninitialised holds zeros."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import Operand, Scalar, cast, cast_exactly, is_inexact


def filled(call: Call, value: Operand) -> Array:
    return lax.full(call.shape, cast(value, call.dtype), call.dtype)


def arange(call: Call, start: Scalar, end: Scalar, step: Scalar = 1) -> Array:
    [count] = call.shape
    if is_inexact(call.dtype):
        # PyTorch rounds each element once, from float64.
        return lax.convert_element_type((start + step * np.arange(count)).astype(call.dtype), call.dtype)
    cast_exactly(start + step * max(count - 1, 0), call.dtype)  # refuses a last element that does not fit
    steps = lax.iota(call.dtype, count)
    return steps if (start, step) == (0, 1) else steps * cast(step, call.dtype) + cast_exactly(start, call.dtype)


def _triangle(keep: Callable[[np.ndarray, int], np.ndarray]) -> Rule:
    return lambda call, row, col, offset=0: jnp.asarray(np.argwhere(keep(np.ones((row, col), bool), offset)).T)


RULES: dict[str, Rule] = {
    "aten.arange.start_step": arange,
    "aten.empty.memory_format": lambda call, size: filled(call, 0),
    "aten.empty_like.default": lambda call, self: filled(call, 0),
    "aten.empty_permuted.default": lambda call, size, physical_layout: filled(call, 0),
    "aten.empty_strided.default": lambda call, size, stride: filled(call, 0),
    "aten.fill.Scalar": lambda call, self, value: filled(call, value),
    "aten.fill.Tensor": lambda call, self, value: filled(call, value),
    "aten.full.default": lambda call, size, fill_value: filled(call, fill_value),
    "aten.full_like.default": lambda call, self, fill_value: filled(call, fill_value),
    "aten.new_empty_strided.default": lambda call, self, size, stride: filled(call, 0),
    "aten.scalar_tensor.default": lambda call, s: filled(call, s),
    "aten.tril_indices.default": _triangle(np.tril),
    "aten.triu_indices.default": _triangle(np.triu),
}
