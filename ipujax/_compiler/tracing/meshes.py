"""Lets a model speak of a mesh, whatever the layout.

A function that names mesh axes is traced under a mesh in which each has size 1. Its sharding constraints later
become marks that name the axes alone, so that an executor can apply them on its own mesh, or leave them out.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, primitives
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from ipujax._compiler.tracing.equations import FlatJaxpr, at_any_depth, bind
from ipujax._compiler.tracing.refusals import OWN_DEVICES
from ipujax._compiler.tracing.walk import replace_everywhere
from ipujax._util.arrays import is_key, split_of
from ipujax._util.callers_mesh import callers_mesh

Result = TypeVar("Result")

_CONSTRAINT = "ipujax_constraint:"
_UNKNOWN_AXIS = re.compile(r"Resource axis: (.+?) of P")
_OTHER_MESH = re.compile("cannot change the size|marked as manual|mesh passed to shard_map")
_ANY_AXIS = "ipujax_any"


def trace_on_its_mesh(trace: Callable[[], Result], axes: Iterable[str] = ()) -> Result:
    """Calls `trace` under a mesh of `axes` and the caller's, and again with more for as long as JAX misses one."""
    names = list(dict.fromkeys([*axes, *(ambient.axis_names if (ambient := callers_mesh()) else ())]))
    while True:
        mesh = AbstractMesh((1,) * len(names), tuple(names), (AxisType.Auto,) * len(names))
        try:
            with jax.sharding.use_abstract_mesh(mesh):
                return trace()
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise ValueError(
                f"The model or loss uses a collective, such as psum or all_gather, over a named axis ({error}). It "
                "sees one micro-batch and no replicas, whatever the layout. Leave the collective out, since ipujax "
                "itself combines gradients, metrics and running statistics. If rows must meet, use micro_batches=1."
            ) from error
        except (RuntimeError, ValueError) as error:
            if _OTHER_MESH.search(str(error)):
                raise ValueError(f"The model's shard_map {OWN_DEVICES}.") from error
            if "can only refer to Auto axes" in str(error):
                raise ValueError(
                    "A sharding constraint names a mesh of explicit axes, as jax.make_mesh makes by default. Give it "
                    "the PartitionSpec alone, or make the mesh with axis_types=(jax.sharding.AxisType.Auto, ...)."
                ) from error
            if "of type Auto" in str(error):
                raise ValueError(
                    "The model asks for explicit sharding, with out_sharding= or reshard, but ipujax leaves a stage's "
                    "sharding to the compiler. Use jax.lax.with_sharding_constraint, or leave the request out."
                ) from error
            unknown = _UNKNOWN_AXIS.search(str(error))
            missing = unknown[1] if unknown else _ANY_AXIS if not names and "mesh" in str(error) else None
            if missing is None or missing in names:
                raise
            names.append(missing)


def without_meshes(flat: FlatJaxpr) -> FlatJaxpr:
    """The same code for any devices, with a mark in place of each constraint. It must not be differentiated."""

    def rebind(equation: JaxprEqn, operands: list[jax.Array], changed: dict[str, object]) -> list[jax.Array]:
        if equation.primitive is primitives.sharding_constraint_p:
            return [checkpoint_name(operands[0], _mark_of(equation))]
        if equation.primitive is primitives.device_put_p:
            pairs = zip(operands, equation.params["devices"], strict=True)
            return [jax.device_put(x, where) if isinstance(where, jax.memory.Space) else x for x, where in pairs]
        shardings = [name for name, value in equation.params.items() if isinstance(value, NamedSharding)]
        anywhere = equation.replace(ctx=here)
        return bind(anywhere, operands, **changed, **dict.fromkeys(shardings))

    if not any(map(_knows_mesh, at_any_depth(flat.equations))):
        return flat
    here = jax.make_jaxpr(lambda: checkpoint_name(0, ""))().eqns[0].ctx
    return replace_everywhere(flat, rebind, _off_mesh)


def _off_mesh(value: jax.Array) -> jax.Array:
    """A constant remembers the mesh that it was made under, and would pass that on to its readers."""
    if isinstance(value, jax.core.Tracer) or jax.typeof(value).sharding.mesh.empty:
        return value
    if is_key(value):
        return jax.random.wrap_key_data(_off_mesh(jax.random.key_data(value)), impl=jax.random.key_impl(value))
    return cast(jax.Array, np.asarray(value))


def _knows_mesh(equation: JaxprEqn) -> bool:
    shardings = (getattr(var.aval, "sharding", None) for var in (*equation.invars, *equation.outvars))
    placed = equation.primitive in (primitives.sharding_constraint_p, primitives.device_put_p)
    return placed or any(sharding is not None and not sharding.mesh.empty for sharding in shardings)


def _mark_of(constraint: JaxprEqn) -> str:
    spec = getattr(constraint.params["sharding"], "spec", ())
    free = [entry is jax.P.UNCONSTRAINED for entry in spec]
    return _CONSTRAINT + json.dumps([None if f else names for f, names in zip(free, split_of(spec), strict=True)])


def is_constraint(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.name_p and equation.params["name"].startswith(_CONSTRAINT)


def constrain(mark: JaxprEqn, array: jax.Array, axes: Collection[str]) -> jax.Array:
    """Applies a marked constraint on the current mesh. An axis that is not among `axes` counts as size 1."""
    wanted = json.loads(mark.params["name"].removeprefix(_CONSTRAINT))
    spec = [jax.P.UNCONSTRAINED if own is None else tuple(n for n in own if n in axes) or None for own in wanted]
    return jax.lax.with_sharding_constraint(array, jax.P(*spec))
