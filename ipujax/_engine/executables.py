"""The compiled programs around a pipeline: updates, gradients and forward passes."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from ipujax._engine.mesh import STAGE, put
from ipujax._engine.options import compiler_options
from ipujax._engine.pipeline import BATCH_SPEC, Output, Pipeline
from ipujax._engine.storage import Slot, TrainState, make_slots
from ipujax._engine.update import RESERVED_NAMES, Report, Rule, hyperparameters, summarise
from ipujax._graph.program import calls_host
from ipujax._graph.traced import Role
from ipujax.optim._trees import all_finite, cast_like


class Executables:
    """Each is compiled when first used, from shapes alone."""

    def __init__(self, pipeline: Pipeline, rule: Rule, mesh: Mesh, slots: TrainState) -> None:
        self.pipeline, self.rule, self.mesh, self.slots = pipeline, rule, mesh, slots
        self.donates = True
        self._whole = NamedSharding(mesh, jax.P())
        self._updates: dict[int, Any] = {}
        self.batch_shapes = cache(self._batch_shapes)

    def _batch_shapes(self, updates: int = 1) -> list[jax.ShapeDtypeStruct]:
        """Several updates' batches are stacked along a new first axis."""
        lead = (self.pipeline.schedule.micro_batches, self.pipeline.replicas)
        spec = BATCH_SPEC
        if updates > 1:
            lead, spec = (updates, *lead), jax.P(None, *spec)  # type: ignore[assignment]
        sharding = NamedSharding(self.mesh, spec)
        rows = self.pipeline.traced.shapes.batch
        return [jax.ShapeDtypeStruct((*lead, *leaf.shape), leaf.dtype, sharding=sharding) for leaf in rows]

    def _arguments(self, updates: int = 1) -> tuple[Any, ...]:
        sharding = NamedSharding(self.mesh, jax.P(STAGE))
        packing = self.pipeline.frozen
        frozen = [
            jax.ShapeDtypeStruct((packing.devices, *b.shape), b.dtype, sharding=sharding) for b in packing.buffers
        ]
        return jax.tree.map(lambda slot: slot.stored, self.slots), frozen, self.batch_shapes(updates)

    def _compile(self, traced: Any) -> Any:
        return traced.lower().compile(compiler_options(self.pipeline, self.mesh))

    def update(self, updates: int = 1) -> Any:
        """`(state, frozen, batch, armed) -> (state, report)`. Traps act only when `armed`."""
        if updates not in self._updates:
            arguments = (*self._arguments(updates), jax.ShapeDtypeStruct((), bool, sharding=self._whole))
            outputs = (jax.tree.map(lambda slot: slot.sharding, self.slots), self._whole)
            function = self._update if updates == 1 else self._several_updates
            jit = partial(jax.jit, function, out_shardings=outputs, keep_unused=True)
            traced = jit(donate_argnums=0).trace(*arguments)
            if calls_host(traced.jaxpr):  # if the callback raised, donated weights would be gone
                self.donates, traced = False, jit().trace(*arguments)
            self._updates[updates] = self._compile(traced)
        return self._updates[updates]

    @cached_property
    def flags(self) -> list[jax.Array]:
        """False and True on the mesh, so that `armed` is not sent anew with every update."""
        return [put(np.array(flag), self._whole) for flag in (False, True)]

    @cached_property
    def gradients(self) -> Any:
        def gradients(state: TrainState, frozen: Any, batch: Any) -> Any:
            return self.rule.true_gradients(state, self._run(state, frozen, batch).gradients)

        shardings = [slot.sharding for slot in self.slots.weights]
        return self._compile(jax.jit(gradients, out_shardings=shardings).trace(*self._arguments()))

    @cached_property
    def forward(self) -> Any:
        """`(weights, model_state, frozen, batch, used) -> (results, state)`, with clocks `used` micro-batches on."""

        def forward(weights: Any, model_state: Any, frozen: Any, batch: Any, used: Any) -> Any:
            results = self.pipeline(self.mesh, weights, frozen, model_state, batch).results
            return results, jax.lax.fori_loop(0, used, lambda _, state: self.pipeline.clocks(state, 1)[0], model_state)

        state, frozen, batch = self._arguments()
        used = jax.ShapeDtypeStruct((), jnp.int32, sharding=self._whole)
        return self._compile(
            jax.jit(forward, out_shardings=self._whole).trace(state.weights, state.model_state, frozen, batch, used)
        )

    def pack_frozen(self, frozen: Sequence[Any]) -> list[jax.Array]:
        """Frozen weights never meet the optimizer, so each device keeps just those that it uses."""
        if not self.pipeline.frozen.buffers:
            return []
        slots = make_slots(list(frozen), self.mesh, (STAGE,))
        gather = jax.shard_map(
            lambda parts: [buffer[None] for buffer in self.pipeline.frozen.gather(parts)],
            mesh=self.mesh,
            in_specs=([slot.sharding.spec for slot in slots],),
            out_specs=jax.P(STAGE),
            check_vma=False,
        )
        packed = jax.jit(gather, out_shardings=NamedSharding(self.mesh, jax.P(STAGE)))
        return packed(list(map(Slot.place, slots, frozen)))

    def _run(self, state: TrainState, frozen: Any, batch: Any) -> Output:
        scale = 1.0 if state.scale is None else state.scale.loss_scale
        return self.pipeline(self.mesh, state.weights, frozen, state.model_state, batch, scale)

    def _several_updates(self, stored: TrainState, frozen: Any, batches: Any, armed: Any) -> Any:
        def update(carry: tuple[TrainState, Any], batch: Any) -> Any:
            state, report = self._update(carry[0], frozen, batch, armed, halted=carry[1])
            return (state, jnp.asarray(report.trapped)), report

        (stored, _), reports = jax.lax.scan(update, (stored, jnp.asarray(False)), batches)
        return stored, reports

    def _update(self, stored: TrainState, frozen: Any, batch: Any, armed: Any, halted: Any = False) -> Any:
        rule = self.rule
        old = jax.tree.map(Slot.load, self.slots, stored)
        output = self._run(stored, frozen, batch)
        scaled = list(map(Slot.load, self.slots.weights, output.gradients))
        gradients = rule.true_gradients(old, scaled)
        figures, counts, trapped = summarise(output.results)
        new = rule.apply(old, gradients, figures["loss"], self._objective(stored, frozen, batch))
        new = new._replace(model_state=output.state, updates=old.updates + 1)
        figures["grad_norm"] = optax.tree.norm(gradients)
        figures |= hyperparameters(new.optimizer, {*figures, *RESERVED_NAMES})

        running = list(self.pipeline.traced.with_role(Role.RUNNING).values())
        finite = all_finite((figures["loss"], gradients)) & _stayed_finite(new.model_state, old.model_state)
        skipped: Any = False
        if rule.loss_scale is not None:
            halves = scaled if any(code.uses_float16 for code in self.pipeline.codes.values()) else []
            new = new._replace(scale=rule.loss_scale.adjust(old.scale, finite, halves))
            figures["loss_scale"] = new.scale.loss_scale
            if rule.loss_scale.skips:
                skipped = ~finite
                # The random streams still advance, so that the next update does not repeat this one.
                model_state = [old.model_state[i] if i in running else x for i, x in enumerate(new.model_state)]
                kept = old._replace(model_state=model_state, scale=new.scale, updates=new.updates)
                figures |= {"skipped": skipped, "skipped_updates": new.scale.skipped_updates}
                new = _choose(skipped, kept, new)
        if rule.precision.traps:
            healthy = (finite | skipped) & _stayed_finite((new.weights, new.optimizer), (old.weights, old.optimizer))
            trapped = (armed & ~healthy) | halted
            new = _choose(trapped, old, new)
        return jax.tree.map(Slot.save, self.slots, new), Report(figures, counts, trapped)

    def _objective(self, stored: TrainState, frozen: Any, batch: Any) -> Callable[[Any], Any]:
        """This batch's loss as a differentiable function of the weights, for line searches."""

        def value_and_gradients(weights: Any) -> Any:
            trial = stored._replace(weights=list(map(Slot.save, self.slots.weights, weights)))
            output = self._run(trial, frozen, batch)
            gradients = self.rule.true_gradients(stored, list(map(Slot.load, self.slots.weights, output.gradients)))
            size = self.rule.micro_batches if self.rule.reduction == "sum" else 1
            return summarise(output.results).figures["loss"], [g / size for g in cast_like(gradients, weights)]

        objective = jax.custom_vjp(lambda weights: value_and_gradients(weights)[0])
        objective.defvjp(value_and_gradients, lambda gradients, seed: ([seed * g for g in gradients],))
        return objective


def _stayed_finite(new: Any, old: Any) -> jax.Array:
    """Some state starts infinite on purpose, such as the best loss so far."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    floats = [(a, b) for a, b in pairs if a is not b and jnp.issubdtype(a.dtype, jnp.inexact)]

    def closely() -> jax.Array:
        return jnp.array([(jnp.isfinite(a) | ~jnp.isfinite(b)).all() for a, b in floats], bool).all()

    # A finite sum settles it, and is much quicker than a test of each element.
    return jax.lax.cond(all_finite([a.sum() for a, _ in floats]), lambda: jnp.asarray(True), closely)


def _choose(condition: Any, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), first, second)
