"""How a model asks for its arrays to be split over the axes of a mesh."""

import jax
from flax import linen, nnx
from flax.core.meta import Partitioned
from jax.sharding import NamedSharding

from ipujax._graph.equations import is_key
from ipujax._graph.meshes import Split, split_of


def annotations_of(tree: object) -> list[Split]:
    """One for each leaf, with an entry for each of its axes."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | Partitioned))
    return [_annotation(node, leaf) for node in nodes for leaf in jax.tree.leaves(node)]


def _annotation(node: object, leaf: object) -> Split:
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
