"""Models that are pytrees of arrays: dicts, Linen's and Haiku's parameters, and Equinox's modules."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.core.meta import Partitioned
from flax.nnx.filterlib import Filter
from jax.sharding import NamedSharding

from ipujax._adapters.protocol import Entry, ModelAdapter, ModelArrays, ModelLeaf, NextKey, Result
from ipujax._util.arrays import MeshAxes, is_array, is_key, plain_array, shape_of_leaf, split_of
from ipujax._util.names import first_few, join, keys_of, leaf_names

_PLAIN = (bool, int, float, str, np.dtype, type(None))


class PytreeAdapter(ModelAdapter):
    """Splits a model into three pytrees: its trainable weights, its frozen weights, and its other arrays."""

    def __init__(self, model: object, trainable: Filter) -> None:
        self._trainable = trainable
        self._skeleton, trees = self._split(model)
        self._trees: list[jax.tree_util.PyTreeDef] = [jax.tree.structure(tree) for tree in trees]
        self._key_types = [leaf.dtype if is_key(leaf) else None for leaf in jax.tree.leaves(trees[-1])]
        self.names, self.weight_tree = ModelArrays(*map(leaf_names, trees)), self._trees[0]
        self.shapes = ModelArrays(*([shape_of_leaf(x) for x in jax.tree.leaves(tree)] for tree in trees))
        self.annotations = ModelArrays(*map(_annotations_of, trees))
        self.entries = [entry for own in map(jax.tree.unflatten, self._trees, self.shapes) for entry in entries_of(own)]
        self.aliases, self.other_leaves, self.settings = {}, self._other_leaves(model), self.settings_in(model)

    def arrays(self, model: object) -> ModelArrays[ModelLeaf]:
        is_opaque = jax.tree_util.all_leaves([model]) and not is_array(model) and not isinstance(model, nnx.Module)
        if is_opaque or bool(modules_in(model)) != isinstance(self._skeleton, nnx.GraphDef):
            raise ValueError(f"Expected a model like the trainer's own, but got a {type(model).__name__}.")
        _, trees = self._split(model)
        for kind, ours, theirs in zip(ModelArrays._fields, self.names, map(leaf_names, trees), strict=True):
            if ours != theirs:
                different = sorted(set(ours) ^ set(theirs))[:5]
                raise ValueError(f"This model's {kind} differ from the trainer's: only one of them has {different}.")

        def plain(leaf: object) -> ModelLeaf:
            return shape_of_leaf(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else plain_array(leaf)

        return ModelArrays(*(list(map(plain, jax.tree.leaves(tree))) for tree in trees))

    def settings_in(self, model: object) -> dict[str, str]:
        return {name: text for name, value in self._values_in(model) if (text := _as_text(value)) is not None}

    def build(self, arrays: ModelArrays[jax.Array]) -> object:
        pairs = zip(arrays.state, self._key_types, strict=True)
        state = [x if dtype is None else jax.random.wrap_key_data(x, dtype=dtype) for x, dtype in pairs]
        return self._join(list(map(jax.tree.unflatten, self._trees, arrays._replace(state=state))))

    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array], training: bool, next_key: NextKey
    ) -> tuple[Result, list[jax.Array]]:
        given = dict(self._values_in(model := self.build(arrays)))
        result = function(model)
        if training and (assigned := [name for name, new in self._values_in(model) if new is not given.get(name)]):
            warnings.warn(
                f"loss_fn assigns to the model's {first_few(assigned)}, but a pytree keeps no state, so that lasts "
                "only for the call. To keep a value, put it in an nnx.Variable of an nnx.Module, as docs/recipes.md "
                "shows for Haiku. Otherwise assign to a copy of the model.",
                stacklevel=2,
            )
        return result, list(arrays.state)

    def _split(self, model: object) -> tuple[object, list[chex.ArrayTree]]:
        """What it takes to join the three pytrees, and those."""
        if isinstance(model, Mapping) and "batch_stats" in model:
            raise ValueError(
                "These Linen variables have batch_stats, which training must change, and mutable state needs NNX. "
                "Wrap the module: model = nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(example_input)."
            )
        selected = nnx.filterlib.to_predicate(self._trainable)

        def group(path: jax.tree_util.KeyPath, leaf: object) -> str:
            if not isinstance(leaf, ModelLeaf | np.floating):
                return "static"
            return ("weights" if selected(keys_of(path), nnx.Param(leaf)) else "frozen") if is_float(leaf) else "state"

        leaves, structure = jax.tree.flatten_with_path(model)
        groups = [group(path, leaf) for path, leaf in leaves]
        static, *arrays = (
            [leaf if own == name else None for (_, leaf), own in zip(leaves, groups, strict=True)]
            for name in ("static", *ModelArrays._fields)
        )
        return (structure, static), [jax.tree.unflatten(structure, own) for own in arrays]

    def _join(self, trees: list[chex.ArrayTree]) -> object:
        structure, static = cast(tuple[jax.tree_util.PyTreeDef, list[object]], self._skeleton)
        choices = zip(static, *(structure.flatten_up_to(tree) for tree in trees), strict=True)
        return structure.unflatten([next((x for x in own if x is not None), None) for own in choices])

    def _values_in(self, model: object) -> Iterator[tuple[str, object]]:
        return ((join(keys_of(path)), leaf) for path, leaf in jax.tree.leaves_with_path(model))

    def _other_leaves(self, model: object) -> set[str]:
        leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: node is None)
        return {join(keys_of(path)) for path, _ in leaves}.difference(self.names.flat)


def modules_in(model: object) -> list[nnx.Module]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def entries_of(tree: object) -> list[Entry]:
    """One for each leaf. A leaf that is in no NNX variable counts as a parameter if it is floating-point."""
    entries = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        variable = node if isinstance(node, nnx.Variable) else (nnx.Param if is_float(node) else nnx.Variable)(node)
        entries += [Entry(keys_of(path), variable)] * len(jax.tree.leaves(node))
    return entries


def is_float(leaf: object) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def _as_text(value: object) -> str | None:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple | list):
        return repr(value) if all(isinstance(each, _PLAIN) for each in value) else None
    is_function = callable(value) and not isinstance(value, nnx.Module | nnx.Variable | nnx.Rngs)
    return getattr(value, "__name__", None) if is_function else None


def _annotations_of(tree: object) -> list[MeshAxes]:
    """How each leaf asks to be split over a mesh, with an entry for each of its axes."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | Partitioned))
    return [_annotation(node, leaf) for node in nodes for leaf in jax.tree.leaves(node)]


def _annotation(node: object, leaf: object) -> MeshAxes:
    axes = len(getattr(leaf, "shape", ()))
    if is_key(leaf):  # it is kept as raw data, with another axis
        return ((),) * (axes + 1)
    split = split_of(_declared(node))
    if any(split):
        # A stack that was made without `transform_metadata` has the annotation of one layer.
        return (((),) * axes + split)[len(split) :]
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return (split_of(sharding.spec if isinstance(sharding, NamedSharding) else ()) + ((),) * axes)[:axes]


def _declared(node: object) -> jax.P:
    if isinstance(node, nnx.Variable):
        return nnx.get_partition_spec(node).get_value() or jax.P()
    if isinstance(node, linen.LogicallyPartitioned) and (rules := node.rules or linen.get_logical_axis_rules()):
        return linen.logical_to_mesh_axes(node.names, rules) or jax.P()
    return node.get_partition_spec() if isinstance(node, Partitioned) else jax.P()
