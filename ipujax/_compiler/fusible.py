"""An operation that keeps some JAX code whole, so that a kernel can later stand in for it.

JAX splits and prunes a `jit` as it differentiates, so the code would no longer have the kernel's operands. This
operation has no such rules: running, mapping or differentiating it falls back on the code inside. It appears only in
a trainer's traces, so that other tools never meet an operation that they do not know.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

Operands = TypeVar("Operands")
Results = TypeVar("Results")

fusible_p = Primitive("ipujax_fusible")
fusible_p.multiple_results = True
keeping_fusibles = jax.make_user_context(False)  # JAX's caches of traces tell its values apart


def fusible(kernel: str, function: Callable[[Operands], Results], operands: Operands) -> Results:
    """`function(operands)`, for pytrees of floating-point arrays. It must close over no traced value."""
    if not keeping_fusibles.value:
        return function(operands)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(operands)
    (leaves, operand_tree), result_tree = jax.tree.flatten(operands), jax.tree.structure(shapes)
    results = fusible_p.bind(*leaves, kernel=kernel, jaxpr=jaxpr, operand_tree=operand_tree, result_tree=result_tree)
    return jax.tree.unflatten(result_tree, results)


def _run(*operands: jax.Array, jaxpr: ClosedJaxpr, **_: object) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _differentiate(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], *, jaxpr: ClosedJaxpr, **_: object
) -> tuple[list[jax.Array], list[jax.Array]]:
    return jax.jvp(partial(_run, jaxpr=jaxpr), tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(
    cotangents: Sequence[jax.Array], *operands: jax.Array, jaxpr: ClosedJaxpr, **_: object
) -> list[jax.Array | None]:
    linear = {i: operand.aval for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)}

    def of_linear(values: dict[int, jax.Array]) -> list[jax.Array]:
        return _run(*(values.get(i, operand) for i, operand in enumerate(operands)), jaxpr=jaxpr)

    [transposed] = jax.linear_transpose(of_linear, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return [transposed.get(i) for i in range(len(operands))]


def _map(
    axis: object, operands: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, **_: object
) -> tuple[list[jax.Array], list[int | None]]:
    if all(each is None for each in axes):
        return _run(*operands, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)
    return jax.vmap(partial(_run, jaxpr=jaxpr), tuple(axes))(*operands), [0] * len(jaxpr.out_avals)


fusible_p.def_impl(_run)
fusible_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(fusible_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[fusible_p] = _differentiate
ad.primitive_transposes[fusible_p] = _transpose
batching.fancy_primitive_batchers[fusible_p] = _map
