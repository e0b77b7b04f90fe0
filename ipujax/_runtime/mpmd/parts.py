"""Divides a device's share of a computation over the state into *parts*, which run one after another.

Only one or two parts' arrays then have to be fetched from the host, or be whole, at a time. Arrays that meet in some
operation, such as a weight, its gradient and its moments, stay in one part. Only scalars pass between parts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, shape_of, variables
from ipujax._runtime.mpmd.pieces import SMALL

_LEAST_BYTES = 2**17  # a smaller part saves nothing worth a program


class Located(NamedTuple):
    """An input or output on one device."""

    value: Atom
    device: int
    size: int  # in bytes


def parts_of(flat: FlatJaxpr, arrays: Sequence[Located], wanted: int) -> list[int]:
    """The part of each array, among its device's. No part has more than its even share, unless it is indivisible."""
    if wanted == 1:
        return [0] * len(arrays)
    groups = _groups(flat.equations, flat.inputs)
    keys = [groups.get(own.value, own.value) if isinstance(own.value, Var) else i for i, own in enumerate(arrays)]
    sizes: dict[int, Counter[Var | int]] = defaultdict(Counter)
    for own, key in zip(arrays, keys, strict=True):
        sizes[own.device][key] += own.size
    parts: dict[tuple[int, Var | int], int] = {}
    for device, by_group in sizes.items():
        limit, part, filled = max(by_group.total() / wanted, _LEAST_BYTES), 0, 0
        for key, size in by_group.most_common():  # so that biases share a part
            if filled and filled + size > limit:
                part, filled = part + 1, 0
            parts[device, key], filled = part, filled + size
    return [parts[own.device, key] for own, key in zip(arrays, keys, strict=True)]


def _groups(equations: Sequence[JaxprEqn], inputs: Iterable[Var]) -> dict[Var, Var]:
    """For each array that comes from the inputs, one that stands for all those that it is connected to."""
    members = {var: [var] for var in inputs if _connects(var)}
    for equation in equations:
        # What is broadcast, such as each replica's factor, is used with every weight.
        size = min((shape_of(var).size for var in equation.outvars), default=0)
        if met := [members[var] for var in variables(equation.invars) if var in members and shape_of(var).size >= size]:
            largest, results = max(met, key=len), [var for var in equation.outvars if _connects(var)]
            for group in [results, *{id(own): own for own in met if own is not largest}.values()]:
                largest += group
                members |= dict.fromkeys(group, largest)
    return {var: group[0] for var, group in members.items()}


def _connects(var: Var) -> bool:
    """Neither a scalar nor a random key."""
    return (shape := shape_of(var)).size > (1 if jnp.issubdtype(shape.dtype, jnp.inexact) else SMALL)
