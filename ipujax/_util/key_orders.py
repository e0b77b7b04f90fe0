"""JAX sorts a dict's keys whenever it takes one apart. PyTorch code may rely on their order, so this puts it back."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import jax

KeyOrders = tuple[tuple[Hashable, ...], ...]


def key_orders_in(tree: object) -> KeyOrders:
    """The keys of each dict in it, outer ones first."""
    dicts = filter(_loses_order, jax.tree.leaves(tree, is_leaf=_loses_order))
    return tuple(order for own in dicts for order in (tuple(own), *key_orders_in(list(own.values()))))


def in_key_orders(tree: object, orders: KeyOrders) -> object:
    remaining = iter(orders)

    def reordered(node: object) -> object:
        if not (isinstance(node, Mapping) and _loses_order(node)):
            return node
        return {key: jax.tree.map(reordered, node[key], is_leaf=_loses_order) for key in next(remaining)}

    return jax.tree.map(reordered, tree, is_leaf=_loses_order) if orders else tree


def _loses_order(node: object) -> bool:
    """A batch's mappings that are no pytrees become dicts."""
    return type(node) in (dict, defaultdict) or (isinstance(node, Mapping) and jax.tree_util.all_leaves([node]))
