"""How one array is spread over the axes of a mesh."""

from collections.abc import Sequence
from math import prod

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ipujax._graph.meshes import Split
from ipujax._state.arrays import Home, Shape
from ipujax._state.banded import members_of
from ipujax._state.store import Storage

REPLICA, STAGE = "replica", "stage"


def axis_to_split(shape: Shape, parts: int, spared: int | None = None) -> int | None:
    """The first axis that divides, or else the longest, which is padded. None if no axis is long enough.

    The `spared` axis is never taken, so that all bands along it are split alike.
    """
    lengths = {axis: length for axis, length in enumerate(shape) if axis != spared}
    if parts == 1 or max(lengths.values(), default=0) < parts or 0 in shape:
        return None
    dividing = [axis for axis, length in lengths.items() if length % parts == 0]
    return dividing[0] if dividing else max(lengths, key=lengths.__getitem__)


def home_on(
    mesh: Mesh,
    leaf: jax.ShapeDtypeStruct,
    axes: Sequence[str] = (),
    offloaded: bool = False,
    split: Split = (),
    spared: int | None = None,
) -> Home:
    """Splits it as `split` says, and then over each of `axes` within the parts so far. The other axes repeat it."""
    splits = list(split) or [() for _ in leaf.shape]
    part = [-(-n // prod(mesh.shape[name] for name in names)) for n, names in zip(leaf.shape, splits, strict=True)]
    for name in axes:
        if (axis := axis_to_split(tuple(part), mesh.shape[name], spared)) is not None:
            part[axis] = -(-part[axis] // mesh.shape[name])
            splits[axis] += (name,)
    stored = tuple(n * prod(mesh.shape[name] for name in names) for n, names in zip(part, splits, strict=True))
    spec = jax.P(*(names or None for names in splits))
    sharding = NamedSharding(mesh, spec, memory_kind="pinned_host" if offloaded else None)
    return Home(tuple(leaf.shape), jax.ShapeDtypeStruct(stored, leaf.dtype, sharding=sharding), offloaded)


def bytes_in(homes: object, offloaded: bool = False) -> int:
    """On one device, for a pytree of homes: what is in its own memory, or what it has in the host's."""
    return sum(home.bytes_per_device for home in members_of(homes) if home.offloaded == offloaded)


def false_and_true(storage: Storage) -> list[jax.Array]:
    """Both on every device, so that a flag is not sent anew with each update."""
    home = storage.everywhere(jax.ShapeDtypeStruct((), bool))
    return [home.fill(np.array(flag)).stored for flag in (False, True)]
