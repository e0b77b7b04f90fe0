"""Operations that cannot be pipelined. Each is refused with its source line, before anything is compiled."""

from collections.abc import Collection, Iterable

import jax
from jax.extend.core import JaxprEqn

from ipujax._graph.equations import at_any_depth, is_ref
from ipujax._graph.source import source_line

OWN_DEVICES = (
    "runs on devices of its own choice, but a stage runs on the layout's. Write it as ordinary JAX, and split it "
    "with Layout(stage_mesh=...) and jax.lax.with_sharding_constraint"
)


def refuse_unsupported(equations: Iterable[JaxprEqn]) -> None:
    for equation in at_any_depth(equations):
        name = equation.primitive.name
        if name in ("shard_map", "xla_pmap"):
            raise ValueError(f"The shard_map or pmap at {source_line(equation)} {OWN_DEVICES}.")
        if name == "check" and not equation.params["debug"]:
            raise ValueError(
                f"checkify.check at {source_line(equation)} needs checkify around the whole program, which a pipeline "
                "cannot have. Return the condition as a metric, or use Precision(traps=...)."
            )


def refuse_ordered_effects(equations: Iterable[JaxprEqn]) -> None:
    """For a program that runs on several devices."""
    for equation in reversed(list(at_any_depth(equations))):
        if any(type(effect).__name__.startswith("Ordered") for effect in equation.effects):
            raise ValueError(
                f"The callback at {source_line(equation)} is ordered, which JAX allows only in a program for one "
                "device. Pass ordered=False, or use Layout(executor='mpmd') with one replica and no stage mesh."
            )


def refuse_callbacks(equations: Iterable[JaxprEqn]) -> None:
    """For a program that has both replicas and a stage mesh."""
    for equation in at_any_depth(equations):
        if "callback" in equation.primitive.name or equation.primitive.name == "debug_print":
            raise ValueError(
                f"The callback at {source_line(equation)} cannot run under both replicas and a stage mesh, which JAX "
                "does not support. Use one of the two, or return the value as a metric."
            )


def refuse_unfit_to_keep(equations: Iterable[JaxprEqn], kept: Collection[object]) -> None:
    """`kept` are the variables that wait for another task."""
    for equation in equations:
        for var in filter(kept.__contains__, equation.outvars):
            if is_ref(var):
                raise ValueError(
                    f"A custom derivative keeps the jax.Ref made at {source_line(equation)} for its backward pass, "
                    "which is another task. Keep the reference's contents instead."
                )
            if getattr(var.aval, "memory_space", None) == jax.memory.Space.Host:
                raise ValueError(
                    f"The value made at {source_line(equation)} is offloaded to the host, as by a jax.checkpoint "
                    "policy, but what waits for another task is kept on the device. Use a policy that saves or "
                    "recomputes it, or Layout(recompute=True)."
                )
