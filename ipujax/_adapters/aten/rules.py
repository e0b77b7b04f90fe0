"""Every rule, by the name of its operation, and the one way to apply it.

An operation that has a rule is kept whole by the export, and any other is decomposed into some that have. So besides
the core set, an operation has a rule if nothing decomposes it, or if its decomposition would be slow or would have
another gradient than PyTorch's own.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax import Array, lax

from ipujax._adapters.aten import (
    activations,
    attention,
    convolutions,
    creation,
    elementwise,
    fourier,
    indexing,
    linalg,
    losses,
    norms,
    pooling,
    products,
    randomness,
    recurrent,
    reductions,
    resampling,
    scatters,
    shapes,
    sorting,
)
from ipujax._adapters.aten.calls import Call, Like, Rule, UnsupportedArguments
from ipujax._adapters.aten.operands import cast

__all__ = ["INEXPRESSIBLE", "RULES", "UnsupportedArguments", "apply_rule"]

RULES: Mapping[str, Rule] = {
    **activations.RULES,
    **attention.RULES,
    **convolutions.RULES,
    **creation.RULES,
    **elementwise.RULES,
    **fourier.RULES,
    **indexing.RULES,
    **linalg.RULES,
    **losses.RULES,
    **norms.RULES,
    **pooling.RULES,
    **products.RULES,
    **randomness.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **resampling.RULES,
    **scatters.RULES,
    **shapes.RULES,
    **sorting.RULES,
}

_SHAPE_FROM_DATA = (
    "The shape of its result depends on a tensor's values, and JAX fixes every shape when it compiles. "
    "Keep all the elements, and mask the unwanted ones with `torch.where`."
)
_SIZE_FROM_DATA = (
    "It asks for the size or layout of a tensor whose shape depends on values, and JAX fixes every shape when it "
    "compiles. Keep all the elements, and mask the unwanted ones with `torch.where`."
)
_PYTHON_NUMBER = (
    "It turns tensors into a Python value, as `.item()` does, but they have no values yet when JAX compiles. "
    "Keep the value in a tensor, and choose with `torch.where`."
)
INEXPRESSIBLE: Mapping[str, str] = {
    "aten._local_scalar_dense.default": _PYTHON_NUMBER,
    "aten._native_batch_norm_legit.default": "It works in place. Use `torch.nn.functional.batch_norm`.",
    "aten._pack_padded_sequence.default": (
        "The shape of a packed sequence depends on the lengths, and JAX fixes every shape when it compiles. "
        "Give the layer the padded batch, and pick each sequence's last output by its length."
    ),
    "aten._unique2.default": _SHAPE_FROM_DATA,
    "aten.allclose.default": _PYTHON_NUMBER,
    "aten.atan2.out": "It writes into its `out` argument. Use the result of `torch.atan2` instead.",
    "aten.bincount.default": (
        "The length of its result depends on a tensor's values, and JAX fixes every shape when it compiles. "
        "Use `torch.histc`, or `scatter_add` into zeros."
    ),
    "aten.equal.default": _PYTHON_NUMBER,
    "aten.masked_select.default": _SHAPE_FROM_DATA,
    "aten.nonzero.default": _SHAPE_FROM_DATA,
    "aten.resize_.default": "It changes a tensor's storage in place. Make a new tensor, with `reshape` or `pad`.",
    "aten.sym_is_contiguous.default": _SIZE_FROM_DATA,
    "aten.sym_numel.default": _SIZE_FROM_DATA,
    "aten.sym_size.int": _SIZE_FROM_DATA,
    "aten.sym_storage_offset.default": _SIZE_FROM_DATA,
    "aten.sym_stride.int": _SIZE_FROM_DATA,
    "aten.unique_consecutive.default": _SHAPE_FROM_DATA,
    "aten.unique_dim.default": _SHAPE_FROM_DATA,
}

# The result's type is in `like`, and where a tensor lies in memory does not change its values.
_SETTLED = frozenset({"dtype", "device", "layout", "memory_format", "non_blocking", "pin_memory", "generator"})


def apply_rule(
    name: str, args: Sequence[object], kwargs: Mapping[str, object], like: Like, next_key: Callable[[], Array]
) -> Array | tuple[Array | None, ...]:
    """The operation's result or results, with exactly the shapes and types in `like`.

    Args:
        name: A key of `RULES`.
        args, kwargs: The operation's arguments, with JAX arrays for tensors and NumPy's types for PyTorch's.
        like: The result's shape and type. For several results a tuple, with None for any that PyTorch leaves out.
        next_key: Gives a fresh random key. It is called only to draw.
    """
    if kwargs.get("generator") is not None:
        raise UnsupportedArguments("A `torch.Generator` cannot be followed. Leave it out, and seed the trainer.")
    call = Call([like] if isinstance(like, jax.ShapeDtypeStruct) else like, next_key)
    keywords = {key: value for key, value in kwargs.items() if key not in _SETTLED}
    # The rules broadcast as PyTorch does, and choose their own types, whatever the caller forbids in its own code.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        made = RULES[name](call, *args, **keywords)
        results: Sequence[Array | None] = made if isinstance(made, Sequence) else [made]
        fitted = tuple(_fit(name, *pair) for pair in zip(results, call.results, strict=True))
    return fitted[0] if isinstance(like, jax.ShapeDtypeStruct) else fitted  # type: ignore[return-value]


def _fit(name: str, result: Array | None, like: jax.ShapeDtypeStruct | None) -> Array | None:
    if like is None:
        return None
    if result is None or result.shape != like.shape:
        found = None if result is None else result.shape
        raise UnsupportedArguments(f"The rule for {name} gives shape {found}, where PyTorch gives {like.shape}.")
    result = cast(result, like.dtype)
    return (
        result if isinstance(result, Array) and not result.weak_type else lax.convert_element_type(result, like.dtype)
    )
