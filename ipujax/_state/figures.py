"""The numbers that report on an update."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ipujax._state.arrays import Array
from ipujax._weighted import Weighted

RESERVED_NAMES = ("loss", "micro_losses", "grad_norm", "loss_scale", "skipped", "skipped_updates")

Results = Mapping[str, jax.Array | Weighted]  # the loss and the metrics, stacked by micro-batch


class Report(NamedTuple):
    figures: dict[str, jax.Array]
    counts: dict[str, jax.Array | None]  # for the loss and each metric: its `Weighted` count, if it has one
    trapped: jax.Array


def nonzero(count: Array) -> Array:
    """A divisor that makes the mean of nothing 0."""
    return count + (count == 0)


def summarise(results: Results) -> Report:
    """Means over the micro-batches."""
    figures: dict[str, jax.Array] = {}
    counts: dict[str, jax.Array | None] = dict.fromkeys(results)
    for name, each in results.items():
        if isinstance(each, Weighted):
            counts[name] = count = jnp.sum(each.count, 0)
            figures[name] = jnp.sum(each.total, 0) / nonzero(count)
        else:
            figures[name] = each.mean(0)
    losses = results["loss"]
    if isinstance(losses, Weighted):
        losses = jnp.asarray(losses.total) / nonzero(jnp.asarray(losses.count))
    return Report(figures | {"micro_losses": losses}, counts, jnp.asarray(False))


def hyperparameters(optimizer_state: optax.OptState, taken: Collection[str]) -> dict[str, jax.Array]:
    """What `optax.inject_hyperparams` holds. A name that occurs twice gets its path in front."""
    holders = find_nodes(optimizer_state, lambda node: hasattr(node, "hyperparams") and isinstance(node, tuple))
    found = [
        (jax.tree_util.keystr(path, simple=True, separator="/"), name, value)
        for path, node in holders
        for name, value in node.hyperparams.items()
    ]
    names = [*taken, *(name for _, name, _ in found)]
    return {name if names.count(name) == 1 else f"{path or 'optimizer'}/{name}": value for path, name, value in found}


def find_nodes(
    tree: optax.OptState, matches: Callable[[object], bool], path: jax.tree_util.KeyPath = ()
) -> list[tuple[jax.tree_util.KeyPath, optax.OptState]]:
    """The matching nodes at any depth, also those inside each other."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    inner = [found for key, child in children if key for found in find_nodes(child, matches, path + key)]
    return [(path, tree), *inner] if matches(tree) else inner
