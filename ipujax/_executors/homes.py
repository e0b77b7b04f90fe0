"""How one array is spread over the axes of a mesh."""

from collections.abc import Sequence
from math import prod

import jax
from jax.sharding import Mesh, NamedSharding

from ipujax._state.arrays import Home, Shape

REPLICA, STAGE = "replica", "stage"


def axis_to_split(shape: Shape, parts: int) -> int | None:
    """The first axis that divides, or else the longest, which is padded. None if no axis is long enough."""
    if parts == 1 or max(shape, default=0) < parts or 0 in shape:
        return None
    dividing = [axis for axis, length in enumerate(shape) if length % parts == 0]
    return dividing[0] if dividing else shape.index(max(shape))


def home_on(mesh: Mesh, leaf: jax.ShapeDtypeStruct, axes: Sequence[str] = (), offloaded: bool = False) -> Home:
    """Splits it over each of `axes` within the parts that the earlier ones left, and repeats it on the others."""
    part = list(leaf.shape)
    splits: list[tuple[str, ...]] = [() for _ in part]
    for name in axes:
        if (axis := axis_to_split(tuple(part), mesh.shape[name])) is not None:
            part[axis] = -(-part[axis] // mesh.shape[name])
            splits[axis] += (name,)
    stored = tuple(n * prod(mesh.shape[name] for name in names) for n, names in zip(part, splits, strict=True))
    spec = jax.P(*(names or None for names in splits))
    sharding = NamedSharding(mesh, spec, memory_kind="pinned_host" if offloaded else None)
    return Home(tuple(leaf.shape), jax.ShapeDtypeStruct(stored, leaf.dtype, sharding=sharding), offloaded)


def bytes_in(homes: object, offloaded: bool = False) -> int:
    """On one device, for a pytree of homes: what is in its own memory, or what it has in the host's."""
    return sum(home.bytes_per_device for home in jax.tree.leaves(homes) if home.offloaded == offloaded)
