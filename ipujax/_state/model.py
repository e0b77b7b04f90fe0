"""Takes a model apart into flat lists of arrays, and puts it together again."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from flax.nnx.filterlib import Filter
from flax.typing import PathParts

from ipujax._graph.equations import is_key
from ipujax._graph.flattening import flatten
from ipujax._graph.meshes import trace_on_its_mesh, without_meshes
from ipujax._state.annotations import annotations_of
from ipujax._state.foreign import is_torch_module, to_numpy
from ipujax._state.names import find_aliases, join, keys_of, leaf_names
from ipujax._state.settings import settings_of
from ipujax._state.store import ModelMaker
from ipujax._state.train_state import ModelArrays

Result = TypeVar("Result")
ModelLeaf = jax.Array | np.ndarray | jax.ShapeDtypeStruct


class Entry(NamedTuple):
    """An array as an NNX filter sees it."""

    keys: PathParts
    variable: nnx.Variable


class _Groups(NamedTuple):
    """A model as three pytrees, and what it takes to join them."""

    skeleton: Any
    weights: Any
    frozen: Any
    state: Any

    @property
    def trees(self) -> list[Any]:
        return [self.weights, self.frozen, self.state]

    @property
    def names(self) -> ModelArrays[str]:
        return ModelArrays(*map(leaf_names, self.trees))


class ModelStructure:
    """Everything about a model but the values of its arrays.

    Args:
        freeze_all: Counts every weight as frozen, for a trainer that will never change one.

    Attributes:
        names: The path of each array, such as "blocks/2/kernel".
        shapes: Each array's, in the model's own types.
        annotations: How each asks to be split over a mesh.
        aliases: For each path, all the paths that reach the same array.
        other_leaves: The paths of a pytree's leaves that are no arrays.
        settings: As `settings_of` gives them.
        weight_tree: The structure that the optimizer sees.
    """

    def __init__(self, model: object, trainable: Filter, freeze_all: bool = False) -> None:
        self._trainable, self._trained = trainable, nnx.Nothing() if freeze_all else trainable
        self._is_nnx = bool(modules_in(model))
        groups = self._split(model)
        self._skeleton = groups.skeleton
        self._trees: list[jax.tree_util.PyTreeDef] = [jax.tree.structure(tree) for tree in groups.trees]
        self.weight_tree = self._trees[0]
        self._state_paths = [path for path, _ in nnx.to_flat_state(groups.state)] if self._is_nnx else []
        self._key_types = [leaf.dtype if is_key(leaf) else None for leaf in jax.tree.leaves(groups.state)]
        self.names = groups.names
        self.shapes = ModelArrays(*([shape_of_leaf(x) for x in jax.tree.leaves(tree)] for tree in groups.trees))
        self.annotations = ModelArrays(*map(annotations_of, groups.trees))
        self.aliases = find_aliases(model, self.names.flat) if self._is_nnx else {}
        self.other_leaves = set() if self._is_nnx else _other_leaves(model, self.names.flat)
        self.settings = settings_of(model)

    def _split(self, model: object) -> _Groups:
        if not self._is_nnx:
            return _split_pytree(model, self._trained)
        groups = _Groups(*cast(tuple, nnx.split(model, self._trained, nnx.Param, ...)))
        for path, variable in (pair for tree in groups.trees for pair in nnx.to_flat_state(tree)):
            if any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(variable)):
                raise ValueError(
                    f"The variable {join(path)} holds a jax.Ref, as with ref=True, but a trainer keeps its own copy "
                    "of every array. Pass nnx.with_vars(model, ref=False), or make the model without references."
                )
        for path, variable in nnx.to_flat_state(groups.weights):
            if isinstance(variable, nnx.BatchStat) or not all(map(_is_float, jax.tree.leaves(variable))):
                raise ValueError(
                    f"trainable= selects {join(path)}, which cannot be trained. Keep to floating-point "
                    "parameters, as in trainable=nnx.All(nnx.Param, nnx.PathContains('head'))."
                )
        return groups

    def arrays(self, model: object) -> ModelArrays[ModelLeaf]:
        """The arrays of a model with this structure, where they lie."""
        if bool(modules_in(model)) != self._is_nnx:
            raise ValueError(f"Expected a model like the trainer's own, but got a {type(model).__name__}.")
        groups = self._split(model)
        for kind, ours, theirs in zip(ModelArrays._fields, self.names, groups.names, strict=True):
            if ours != theirs:
                different = sorted(set(ours) ^ set(theirs))[:5]
                raise ValueError(f"This model's {kind} differ from the trainer's: only one of them has {different}.")

        def plain(leaf: object) -> ModelLeaf:
            return shape_of_leaf(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else plain_array(leaf)

        return ModelArrays(*(list(map(plain, jax.tree.leaves(tree))) for tree in groups.trees))

    @cached_property
    def entries(self) -> list[Entry]:
        """One for each array, in the order of `names.flat`."""
        trees = [tree.unflatten(shapes) for tree, shapes in zip(self._trees, self.shapes, strict=True)]
        return [entry for tree in trees for entry in entries_of(tree)]

    def untrainable(self) -> list[str]:
        """The paths of the weights that `trainable` leaves out."""
        chosen = dict(zip(self.names.flat, self.selects(self._trainable), strict=True))
        return [name for name in self.names.frozen if not chosen[name]]

    def selects(self, chosen: Filter) -> list[bool]:
        """Whether an NNX filter takes each array, in the order of `names.flat`."""
        predicate = nnx.filterlib.to_predicate(chosen)
        return [bool(predicate(*entry)) for entry in self.entries]

    def build(self, arrays: ModelArrays[jax.Array]) -> Any:
        pairs = zip(arrays.state, self._key_types, strict=True)
        state = [x if dtype is None else jax.random.wrap_key_data(x, dtype=dtype) for x, dtype in pairs]
        trees = [tree.unflatten(leaves) for tree, leaves in zip(self._trees, arrays._replace(state=state), strict=True)]
        if self._is_nnx:
            return nnx.merge(self._skeleton, *trees, copy=True)
        structure, static = self._skeleton
        columns = zip(static, *(structure.flatten_up_to(tree) for tree in trees), strict=True)
        return structure.unflatten([next((x for x in column if x is not None), None) for column in columns])

    def call(
        self, function: Callable[[object], Result], arrays: ModelArrays[jax.Array]
    ) -> tuple[Result, list[jax.Array]]:
        """`function(model)`, and the state it leaves. Variables that it adds are dropped."""
        weights = [weight.astype(own.dtype) for weight, own in zip(arrays.weights, self.shapes.weights, strict=True)]
        model, before = self.build(arrays._replace(weights=weights)), arrays.state
        if not self._is_nnx:
            return function(model), list(before)

        def state() -> list[jax.Array]:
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


def makes_model(model: object) -> TypeGuard[Callable[[], object]]:
    """Whether it is a function of no arguments. Models can be called too, but are NNX modules or pytrees."""
    if not callable(model) or isinstance(model, nnx.Module) or not jax.tree_util.all_leaves([model]):
        return False
    if is_torch_module(model):
        raise TypeError(
            f"model is a PyTorch module, but ipujax runs JAX code. Write {type(model).__name__} in Flax NNX, and bring "
            "its weights over with trainer.load, as docs/poptorch.md shows."
        )
    try:
        inspect.signature(model).bind()
    except TypeError as error:
        raise TypeError(
            f"model is neither an NNX module nor a pytree of arrays, and cannot be called without arguments to make "
            f"one ({error}). Pass a function such as `lambda: Net(nnx.Rngs(0))`; for Linen, the result of init."
        ) from None
    return True


def trace_maker(
    function: Callable[[], object], describe: Callable[[object], ModelStructure]
) -> tuple[ModelStructure, ModelMaker]:
    """Traces `function`, allocating nothing. The maker can then compute its arrays on any devices."""
    structures = []

    def arrays() -> list[ModelLeaf]:
        model = function()
        structures.append(describe(model))
        return structures[-1].arrays(model).flat

    try:
        with nnx.use_eager_sharding(False):  # the layout places the arrays
            jaxpr = trace_on_its_mesh(jax.make_jaxpr(arrays))
    except (jax.errors.JAXTypeError, errors.TraceContextError) as error:
        raise ValueError(
            "The function that makes the model is traced, as by jax.jit, and that failed with the error above. Make "
            "the nnx.Rngs inside it and keep to JAX operations, or call it yourself and pass the model."
        ) from error
    return structures[-1], without_meshes(flatten(jaxpr, final=True))


def modules_in(model: object) -> list[nnx.Module]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def entries_of(tree: object) -> list[Entry]:
    """One for each leaf. A leaf that is in no NNX variable counts as a parameter if it is floating-point."""
    entries = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        variable = node if isinstance(node, nnx.Variable) else (nnx.Param if _is_float(node) else nnx.Variable)(node)
        entries += [Entry(keys_of(path), variable)] * len(jax.tree.leaves(node))
    return entries


def plain_array(leaf: object) -> jax.Array | np.ndarray:
    """A typed random key as its raw data, and a number as an array."""
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf
    return to_numpy(leaf)


def shape_of_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
    shape = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
    shape = shape if hasattr(shape, "dtype") else np.asarray(shape)
    return jax.ShapeDtypeStruct(shape.shape, jax.dtypes.canonicalize_dtype(shape.dtype))


def _other_leaves(model: object, arrays: list[str]) -> set[str]:
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: node is None)
    return {join(keys_of(path)) for path, _ in leaves}.difference(arrays)


def _split_pytree(model: object, trainable: Filter) -> _Groups:
    if isinstance(model, Mapping) and "batch_stats" in model:
        raise ValueError(
            "These Linen variables have batch_stats, which training must change, and mutable state needs NNX. "
            "Wrap the module: model = nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(example_input)."
        )
    selected = nnx.filterlib.to_predicate(trainable)

    def group(path: jax.tree_util.KeyPath, leaf: object) -> str:
        if not isinstance(leaf, ModelLeaf | np.floating):
            return "skeleton"
        return ("weights" if selected(keys_of(path), nnx.Param(leaf)) else "frozen") if _is_float(leaf) else "state"

    leaves, structure = jax.tree.flatten_with_path(model)
    groups = [group(path, leaf) for path, leaf in leaves]
    static, *columns = (
        [leaf if own == name else None for (_, leaf), own in zip(leaves, groups, strict=True)]
        for name in _Groups._fields
    )
    return _Groups((structure, static), *(jax.tree.unflatten(structure, column) for column in columns))


def _is_float(leaf: object) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)
