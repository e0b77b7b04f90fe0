"""Matrix products, and distances between rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule, UnsupportedArguments
from ipujax._adapters.aten.operands import Scalar, cast, wide, widen
from ipujax._adapters.aten.reductions import norm


def linear(call: Call, input: Array, weight: Array, bias: Array | None = None) -> Array:
    contracted = ((input.ndim - 1,), (weight.ndim - 1,))
    product = lax.dot_general(cast(input, call.dtype), cast(weight, call.dtype), (contracted, ((), ())))
    return product if bias is None else product + cast(bias, call.dtype)


def bilinear(call: Call, input1: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jnp.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


def matmul(call: Call, self: Array, other: Array) -> Array:
    return jnp.matmul(cast(self, call.dtype), cast(other, call.dtype))


def addmm(call: Call, self: Array, mat1: Array, mat2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    product = matmul(call, mat1, mat2)
    product = product if alpha == 1 else widen(product) * cast(alpha, wide(call.dtype))
    if beta == 0:  # not even a NaN is read
        return product
    return product + (cast(self, product.dtype) if beta == 1 else self * cast(beta, wide(call.dtype)))


def baddbmm(call: Call, self: Array, batch1: Array, batch2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    return addmm(call, self, batch1, batch2, beta=beta, alpha=alpha)


def addmv(call: Call, self: Array, mat: Array, vec: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    return addmm(call, self, mat, vec, beta=beta, alpha=alpha)


def addbmm(call: Call, self: Array, batch1: Array, batch2: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    return addmm(call, self, lax.collapse(batch1.swapaxes(0, 1), 1), lax.collapse(batch2, 0, 2), beta=beta, alpha=alpha)


def grouped_mm(
    call: Call,
    self: Array,
    mat2: Array,
    offs: Array | None = None,
    bias: Array | None = None,
    out_dtype: np.dtype | None = None,
) -> Array:
    """Rows up to `offs[0]` meet the first matrix, those up to `offs[1]` the second, and so on. Any left give zeros."""
    if bias is not None or mat2.ndim != 3 or (self.ndim == 2) == (offs is None):
        raise UnsupportedArguments("A grouped matmul must have one matrix for each group of rows, and no bias.")
    if offs is None:
        return matmul(call, self, mat2)
    # Every row meets every matrix, as in `lax.ragged_dot` on a CPU, but as a plain matmul that `Precision` knows.
    group = jnp.sum(jnp.arange(len(self))[:, None] >= offs, axis=1)
    rows = jnp.where((jnp.arange(len(mat2))[:, None] == group)[..., None], cast(self, call.dtype), 0)
    return jnp.sum(jnp.matmul(rows, cast(mat2, call.dtype)), axis=0)


def cdist(call: Call, x1: Array, x2: Array, p: float = 2.0, compute_mode: int | None = None) -> Array:
    """`compute_mode` may allow a less exact way to the same distances."""
    return norm(widen(x1)[..., :, None, :] - widen(x2)[..., None, :, :], p, (-1,))


def pdist(call: Call, self: Array, p: float = 2.0) -> Array:
    first, second = np.triu_indices(len(self), 1)
    return norm(widen(self)[first] - widen(self)[second], p, (-1,))


def dist(call: Call, self: Array, other: Array, p: Scalar = 2) -> Array:
    return norm((widen(self) - widen(other)).ravel(), p, (0,))


RULES: dict[str, Rule] = {
    "aten._cdist_forward.default": cdist,
    "aten._grouped_mm.default": grouped_mm,
    "aten._pdist_forward.default": pdist,
    "aten.addbmm.default": addbmm,
    "aten.addmm.default": addmm,
    "aten.addmv.default": addmv,
    "aten.baddbmm.default": baddbmm,
    "aten.bilinear.default": bilinear,
    "aten.bmm.default": lambda call, self, mat2: matmul(call, self, mat2),
    "aten.cdist.default": cdist,
    "aten.dist.default": dist,
    "aten.linear.default": linear,
    "aten.matmul.default": matmul,
    "aten.mm.default": lambda call, self, mat2: matmul(call, self, mat2),
    "transformers.grouped_mm_fallback.default": lambda call, input, weight, offs: grouped_mm(call, input, weight, offs),
}
