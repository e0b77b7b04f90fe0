"""The common solvers and factorisations. Where PyTorch raises for a singular matrix, these give NaN or infinity."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import expm

from ipujax._adapters.aten.calls import Call, Rule, UnsupportedArguments
from ipujax._adapters.aten.operands import Operand, with_gradient_of


def _adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def _hermitian(x: Array, upper: bool) -> Array:
    """The matrix that one triangle stands for. Its gradient is shared by both triangles, as in PyTorch."""
    lower = _adjoint(x) if upper else x
    return with_gradient_of(jnp.tril(lower) + _adjoint(jnp.tril(lower, -1)), (x + _adjoint(x)) / 2)


def solve_triangular(
    call: Call, self: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = (jnp.broadcast_to(each, call.shape[:-2] + each.shape[-2:]) for each in (self, B))
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


def solve(call: Call, A: Array, B: Array, *, left: bool = True) -> Array:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return jnp.linalg.solve(A, B[..., None])[..., 0]
    return jnp.linalg.solve(A, B) if left else jnp.linalg.solve(A.mT, B.mT).mT


def cholesky(call: Call, self: Array, *, upper: bool = False) -> Array:
    lower = jnp.linalg.cholesky(_hermitian(self, upper))
    return _adjoint(lower) if upper else lower


def cholesky_solve(call: Call, self: Array, input2: Array, upper: bool = False) -> Array:
    lower = _adjoint(input2) if upper else input2
    value = solve_triangular(call, _adjoint(lower), solve_triangular(call, lower, self, upper=False), upper=True)
    return with_gradient_of(value, jnp.linalg.solve(lower @ _adjoint(lower), self))  # both triangles get a gradient


def eigh(call: Call, self: Array, UPLO: str = "L") -> tuple[Array, Array]:
    """An eigenvector's sign is arbitrary, and may not be PyTorch's."""
    values, vectors = jnp.linalg.eigh(_hermitian(self, UPLO.upper() == "U"))
    return values, vectors


def svd(call: Call, A: Array, full_matrices: bool = True, *, driver: str | None = None) -> tuple[Array, ...]:
    """The vectors' signs are arbitrary, and may not be PyTorch's. A driver only chooses among CUDA's algorithms."""
    if full_matrices and A.shape[-1] != A.shape[-2]:
        raise UnsupportedArguments("JAX cannot differentiate a full SVD of an oblong matrix. Set full_matrices=False.")
    return tuple(jnp.linalg.svd(A, full_matrices=False))


def qr(call: Call, A: Array, mode: str = "reduced") -> tuple[Array, Array]:
    q, r = jnp.linalg.qr(A, "complete" if mode == "complete" else "reduced")
    return jnp.zeros(call.shape) if mode == "r" else q, r


def pseudo_inverse(
    call: Call, self: Array, *, atol: Operand | None = None, rtol: Operand | None = None, hermitian: bool = False
) -> Array:
    if atol is not None:
        raise UnsupportedArguments("A pseudo-inverse cannot have `atol`. Give `rtol` instead.")
    rtol = max(self.shape[-2:]) * float(jnp.finfo(self.dtype).eps) if rtol is None else rtol
    # JAX's own `hermitian` would read both triangles.
    return jnp.linalg.pinv(with_gradient_of(_hermitian(self, False), self) if hermitian else self, rtol)


def cholesky_with_info(
    call: Call, self: Array, *, upper: bool = False, check_errors: bool = False
) -> tuple[Array, Array]:
    """The second result is one for a failure, where PyTorch's says at which row it failed."""
    factor = cholesky(call, self, upper=upper)
    return factor, jnp.any(jnp.isnan(factor), (-2, -1))


RULES: dict[str, Rule] = {
    "aten.cholesky_solve.default": cholesky_solve,
    "aten.linalg_cholesky.default": cholesky,
    "aten.linalg_cholesky_ex.default": cholesky_with_info,
    "aten.linalg_det.default": lambda call, A: jnp.linalg.det(A),
    "aten.linalg_eigh.default": eigh,
    "aten.linalg_eigvalsh.default": lambda call, self, UPLO="L": eigh(call, self, UPLO)[0],
    "aten.linalg_inv.default": lambda call, A: jnp.linalg.inv(A),
    "aten.linalg_matrix_exp.default": lambda call, self: expm(self),
    "aten.linalg_pinv.atol_rtol_tensor": pseudo_inverse,
    "aten.linalg_qr.default": qr,
    "aten.linalg_slogdet.default": lambda call, A: tuple(jnp.linalg.slogdet(A)),
    "aten.linalg_solve.default": solve,
    "aten.linalg_solve_triangular.default": solve_triangular,
    "aten.linalg_svd.default": svd,
    "aten.linalg_svdvals.default": lambda call, A, driver=None: jnp.linalg.svdvals(A),
}
