"""Flax NNX modules, alone or in a pytree."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import cast

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.filterlib import Filter

from ipujax._adapters.protocol import Mark, ModelAdapter, ModelArrays, NextKey, Result
from ipujax._adapters.pytrees import PytreeAdapter, is_float, modules_in
from ipujax._util.arrays import is_key
from ipujax._util.names import is_under, join, keys_of, leaf_names


class NnxAdapter(PytreeAdapter):
    """NNX splits a model into the three pytrees itself. Beyond a pytree, it has modes, ties and state that changes."""

    def __init__(self, model: object, trainable: Filter) -> None:
        super().__init__(model, trainable)
        self.aliases = _find_aliases(model, self.names.flat)
        self._mark: Mark | None = None

    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array], training: bool, next_key: NextKey
    ) -> tuple[Result, list[jax.Array]]:
        """Variables that the call adds are dropped."""
        model, paths = self.build(arrays), nnx.to_flat_state(self._trees[-1].unflatten(arrays.state)).paths
        for module in () if training else modules_in(model):
            module.eval()

        def state() -> list[jax.Array]:
            current = dict(nnx.to_flat_state(nnx.state(model)))
            return jax.tree.leaves(nnx.from_flat_state({path: current.get(path) for path in paths}))

        given, result, leaves = state(), function(model), state()
        if len(leaves) != len(arrays.state):
            raise ValueError(
                "Calling the model changed the number of arrays in its variables. If it sows values, remove "
                "the old ones first with nnx.pop(model, nnx.Intermediate)."
            )
        after = []
        for name, new, old, start in zip(self.names.state, leaves, arrays.state, given, strict=True):
            new = old if new is start else jax.random.key_data(new) if is_key(new) else jnp.asarray(new, old.dtype)
            if new.shape != old.shape:
                raise ValueError(f"The state {name} changed shape from {old.shape} to {new.shape}; it must keep one.")
            after.append(new)
        return result, after

    def untied(self, mark: Mark) -> ModelAdapter:
        other = copy(self)
        other._mark = mark
        return other

    def _split(self, model: object) -> tuple[object, list[chex.ArrayTree]]:
        graph, *trees = cast(tuple, nnx.split(model, self._trainable, nnx.Param, ...))
        for path, variable in (pair for tree in trees for pair in nnx.to_flat_state(tree)):
            if any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(variable)):
                raise ValueError(
                    f"The variable {join(path)} holds a jax.Ref, as with ref=True, but a trainer keeps its own copy "
                    "of every array. Pass nnx.with_vars(model, ref=False), or make the model without references."
                )
        for path, variable in nnx.to_flat_state(trees[0]):
            if isinstance(variable, nnx.BatchStat) or not all(map(is_float, jax.tree.leaves(variable))):
                raise ValueError(
                    f"trainable= selects {join(path)}, which cannot be trained. Keep to floating-point "
                    "parameters, as in trainable=nnx.All(nnx.Param, nnx.PathContains('head'))."
                )
        return graph, trees

    def _join(self, trees: list[chex.ArrayTree]) -> object:
        model = nnx.merge(cast(nnx.GraphDef, self._skeleton), *trees, copy=True)
        if self._mark is None:
            return model
        leaves, tree = jax.tree.flatten(model)  # as a pytree, it has a shared variable once for each path
        return jax.tree.unflatten(tree, map(self._mark, leaves, leaf_names(model)))

    def _values_in(self, model: object) -> Iterator[tuple[str, object]]:
        for path, node in jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Module)):
            if not isinstance(node, nnx.Module):
                yield join(keys_of(path)), node
                continue
            for inner, module in nnx.iter_modules(node):
                own = {name: value for name, value in vars(module).items() if not name.startswith("_pytree")}
                yield from ((join((*keys_of(path), *inner, name)), value) for name, value in own.items())

    def _other_leaves(self, model: object) -> set[str]:
        return set()


def _find_aliases(model: object, names: list[str]) -> dict[str, set[str]]:
    """For each name, all the paths that reach the same array."""
    aliases = {name: {name} for name in names}
    shared = [list(map(join, paths)) for paths in nnx.find_duplicates(model)]
    for paths in sorted(shared, key=lambda paths: -len(paths[0])):
        for known in aliases.values():
            rests = {name[len(path) :] for name in known for path in paths if is_under(name, path)}
            known.update(path + rest for path in paths for rest in rests)
    return aliases
