"""Takes a model apart into flat lists of arrays, and puts it together again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ipujax._engine.records import is_key
from ipujax._graph.traced import Arguments, is_under

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Parts:
    """A model's structure. Its arrays are three lists: trainable weights, frozen weights and state.

    Typed random keys appear in the lists as their raw data.

    Attributes:
        names: The path of each array, such as "blocks/2/kernel".
        aliases: For each path, all the paths that reach the same array.
        weight_tree: The structure that the optimizer sees.
    """

    def __init__(self, model: Any, trainable: Any) -> None:
        self._trainable = trainable
        self._is_nnx = bool(_modules(model))
        trees = self._split(model)
        self._graph = trees[0]
        self._trees: list[Any] = [jax.tree.structure(tree) for tree in trees[1:]]
        self.weight_tree = self._trees[0]
        self._state_paths = [path for path, _ in nnx.to_flat_state(trees[3])] if self._is_nnx else []
        self._key_types = [leaf.dtype if is_key(leaf) else None for leaf in jax.tree.leaves(trees[3])]
        self.names = _names(trees)
        self.aliases = _aliases(model, [*self.names.weights, *self.names.frozen]) if self._is_nnx else {}
        if not self.names.weights:
            raise ValueError(
                f"There is nothing to train: trainable={trainable!r} selects no floating-point array of this "
                f"{type(model).__name__}. Pass an NNX module or a pytree of arrays; for Linen, the result of init."
            )
        self.dtypes = [shape.dtype for shape in self.arrays(model, shapes_only=True).weights]

    def _split(self, model: Any) -> tuple[Any, Any, Any, Any]:
        if not self._is_nnx:
            return _split_pytree(model, self._trainable)
        graph, weights, frozen, state = cast(Any, nnx.split(model, self._trainable, nnx.Param, ...))
        for path, variable in nnx.to_flat_state(weights):
            if isinstance(variable, nnx.BatchStat) or not all(map(_is_float, jax.tree.leaves(variable))):
                raise ValueError(
                    f"trainable= selects {_join(path)}, which cannot be trained. Keep to floating-point "
                    "parameters, as in trainable=nnx.All(nnx.Param, nnx.PathContains('head'))."
                )
        return graph, weights, frozen, state

    def arrays(self, model: Any, shapes_only: bool = False) -> Arguments:
        """Host copies of the arrays of a model with this structure."""
        if bool(_modules(model)) != self._is_nnx:
            raise ValueError(f"Expected a model like the trainer's own, but got a {type(model).__name__}.")
        trees = self._split(model)
        for kind, ours, theirs in zip(Arguments._fields, self.names, _names(trees), strict=True):
            if list(ours) != list(theirs):
                different = sorted(set(ours) ^ set(theirs))[:5]
                raise ValueError(f"This model's {kind} differ from the trainer's: only one of them has {different}.")
        convert = _shape if shapes_only else _to_host
        weights, frozen, state = ([convert(leaf) for leaf in jax.tree.leaves(tree)] for tree in trees[1:])
        return Arguments(weights, frozen, state, ())

    def build(self, weights: Sequence[Any], frozen: Sequence[Any], state: Sequence[Any]) -> Any:
        pairs = zip(state, self._key_types, strict=False)
        state = [x if dtype is None else jax.random.wrap_key_data(x, dtype=dtype) for x, dtype in pairs]
        trees = [tree.unflatten(leaves) for tree, leaves in zip(self._trees, (weights, frozen, state), strict=True)]
        if self._is_nnx:
            return nnx.merge(self._graph, *trees, copy=True)
        structure, static = self._graph
        columns = zip(static, *(structure.flatten_up_to(tree) for tree in trees), strict=True)
        return structure.unflatten([next((x for x in column if x is not None), None) for column in columns])

    def call(self, function: Callable[[Any], Any], arrays: Arguments) -> tuple[Any, list[Any]]:
        """`function(model)`, and the state it leaves. Variables that it adds are dropped."""
        weights = [weight.astype(dtype) for weight, dtype in zip(arrays.weights, self.dtypes, strict=True)]
        model, before = self.build(weights, arrays.frozen, arrays.state), arrays.state
        if not self._is_nnx:
            return function(model), list(before)

        def state() -> list[Any]:
            current = dict(nnx.to_flat_state(nnx.state(model)))
            return jax.tree.leaves(nnx.from_flat_state({path: current.get(path) for path in self._state_paths}))

        given, result, leaves = state(), function(model), state()
        if len(leaves) != len(before):
            raise ValueError(
                "Calling the model changed the number of arrays in its variables. If it sows values, remove "
                "the old ones first with nnx.pop(model, nnx.Intermediate)."
            )
        after = []
        for name, new, old, start in zip(self.names.state, leaves, before, given, strict=True):
            new = old if new is start else jax.random.key_data(new) if is_key(new) else jnp.asarray(new, old.dtype)
            if new.shape != old.shape:
                raise ValueError(f"The state {name} changed shape from {old.shape} to {new.shape}; it must keep one.")
            after.append(new)
        return result, after


def set_eval_mode(model: Any) -> None:
    for module in _modules(model):
        module.eval()


def path_name(path: Any) -> str:
    """As in "blocks/2/kernel", without the `value` that every NNX variable ends in."""
    boxed = bool(path) and path[-1] == jax.tree_util.GetAttrKey("value")
    return _join(_keys(path[:-1] if boxed else path))


def _names(trees: Sequence[Any]) -> Arguments:
    weights, frozen, state = ([path_name(path) for path, _ in jax.tree.leaves_with_path(t)] for t in trees[1:])
    return Arguments(weights, frozen, state, ())


def _modules(model: Any) -> list[nnx.Module]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def _split_pytree(model: Any, trainable: Any) -> tuple[Any, Any, Any, Any]:
    if isinstance(model, Mapping) and "batch_stats" in model:
        raise ValueError(
            "These Linen variables have batch_stats, which training must change, and mutable state needs NNX. "
            "Wrap the module: model = nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(example_input)."
        )
    selected = nnx.filterlib.to_predicate(trainable)

    def group(path: Any, leaf: Any) -> int:
        if not isinstance(leaf, (*_ARRAYS, np.floating)):
            return 0
        return (1 if selected(_keys(path), nnx.Param(leaf)) else 2) if _is_float(leaf) else 3

    structure: Any
    leaves, structure = jax.tree.flatten_with_path(model)
    groups = [group(path, leaf) for path, leaf in leaves]
    columns = [[leaf if own == g else None for (_, leaf), own in zip(leaves, groups, strict=True)] for g in range(4)]
    weights, frozen, state = map(structure.unflatten, columns[1:])
    return (structure, columns[0]), weights, frozen, state


def _aliases(model: Any, names: list[str]) -> dict[str, set[str]]:
    aliases = {name: {name} for name in names}
    shared = [list(map(_join, paths)) for paths in nnx.find_duplicates(model)]
    for paths in sorted(shared, key=lambda paths: -len(paths[0])):
        for known in aliases.values():
            rests = {name[len(path) :] for name in known for path in paths if is_under(name, path)}
            known.update(path + rest for path in paths for rest in rests)
    return aliases


def _keys(path: Any) -> tuple[Any, ...]:
    return tuple(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path)


def _join(keys: Sequence[Any]) -> str:
    return "/".join(map(str, keys))


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype if hasattr(leaf, "dtype") else type(leaf), jnp.inexact)


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    shape = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
    shape = shape if hasattr(shape, "dtype") else np.asarray(shape)
    return jax.ShapeDtypeStruct(shape.shape, jax.dtypes.canonicalize_dtype(shape.dtype))


def _to_host(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _shape(leaf)
    return np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf, _shape(leaf).dtype)
