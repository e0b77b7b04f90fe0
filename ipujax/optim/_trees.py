"""Small operations on pytrees of arrays."""

from typing import TypeVar

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Tree = TypeVar("Tree")


def wide_type(dtype: DTypeLike) -> DTypeLike:
    """Sums, moments and averages are kept in at least float32."""
    return jnp.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32 else dtype


def widen(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_type(jnp.result_type(leaf))), tree)


def cast_like(tree: Tree, like: chex.ArrayTree) -> Tree:
    return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, jnp.result_type(old)), tree, like)


def all_finite(tree: chex.ArrayTree) -> jax.Array:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in floats], bool).all()
