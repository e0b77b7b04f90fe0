"""A problem, a layout and a state: what the trainer's methods and loops work on."""

import signal
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._engine.executables import Executables
from ipujax._engine.mesh import to_host
from ipujax._engine.replay import describe, find_fault
from ipujax._engine.storage import TrainState
from ipujax._engine.update import SEED, Report, Rule
from ipujax._graph.traced import Arguments
from ipujax._layout import Layout, per_replica
from ipujax._plan.memory import require_fit
from ipujax._train.batch import Batch, to_devices
from ipujax._train.feed import Feed
from ipujax._train.model import Parts
from ipujax._train.position import Position
from ipujax._train.programs import Problem, Programs
from ipujax._train.resident import Resident
from ipujax._train.signals import held_back
from ipujax.optim._ema import start_average
from ipujax.optim._rounding import HALF_TYPES
from ipujax.optim._trees import all_finite


class Core:
    def __init__(self, problem: Problem, layout: Layout, resident: Resident) -> None:
        if not isinstance(layout, Layout):
            raise TypeError(f"layout must be an ipujax.Layout, such as Layout(replicas=2); got {layout!r}.")
        per_replica(layout, problem.rule.micro_batches)
        if "ema" in layout.offload and problem.rule.ema is None:
            raise ValueError("The layout offloads 'ema', but there is none. Pass Trainer(ema=0.999), or drop it.")
        self.problem, self.rule, self.layout, self.resident = problem, problem.rule, layout, resident
        self.programs = Programs(problem, layout)
        self.position = Position()
        self.feed: Feed | None = None  # the last fit's source, so that the next can carry on with it
        self._prepared: set[Any] = set()

    @property
    def updates(self) -> int:
        updates = self.resident.state.updates
        return 0 if isinstance(updates, jax.ShapeDtypeStruct) else int(updates)

    def prepare(self, batch: Batch, updates: int = 1) -> Executables:
        """Compiles the program for so many batches like this one, or refuses it if it is over budget."""
        program = self.programs.training(batch)
        if (program, updates) not in self._prepared:
            require_fit(program, self.layout, updates)
            self.resident.require_values()
            program.update(updates)
            self._prepared.add((program, updates))
        return program

    def execute(self, batches: Sequence[Batch], armed: bool = True) -> Report:
        """One device call: an update for each batch, all of one shape. It does not wait for the result."""
        program = self.prepare(batches[0], len(batches))
        update = program.update(len(batches))
        rows = to_devices(batches, program.batch_shapes(len(batches)))
        arguments = self.resident.arguments(program)
        with held_back(signal.SIGINT):  # the old state is donated, so the new one must be kept
            state, report = update(*arguments, rows, program.flags[armed])
            if not program.donates:
                jax.block_until_ready((state, report))
            self.resident.advance(state, report.trapped)
        return report

    def train(self, batches: Sequence[Batch]) -> Iterator[Report]:
        """Runs the updates, yielding each one's report as NumPy values. A trap raises at its update."""
        while batches:
            stacked = jax.device_get(self.execute(batches))
            reports = [stacked]
            if len(batches) > 1:
                reports = [jax.tree.map(lambda each: each[i], stacked) for i in range(len(batches))]  # noqa: B023
            done = next((i for i, report in enumerate(reports) if report.trapped), len(reports))
            yield from reports[:done]
            if done < len(batches):
                yield jax.device_get(self.resolve_trap(batches[done]))
            batches = batches[done + 1 :]

    def resolve_trap(self, batch: Batch) -> Report:
        """Raises for the update that was just held back, or applies it if its fault is not trapped."""
        program, resident = self.programs.training(batch), self.resident
        # By way of the devices, since each process may have only its own rows.
        placed = to_devices([batch], program.batch_shapes())
        rows = [to_host(each).reshape(leaf.shape) for each, leaf in zip(placed, batch.leaves, strict=True)]
        if fault := find_fault(program.pipeline, self.rule, resident.fetch_all(), resident.frozen, rows):
            raise FloatingPointError(describe(fault, self.updates + 1))
        return self.execute([batch], armed=False)

    def gradients(self, batch: Batch) -> list[np.ndarray]:
        self.resident.require_values()
        program = self.programs.training(batch)
        require_fit(program, self.layout)
        stored = program.gradients(*self.resident.arguments(program), to_devices([batch], program.batch_shapes()))
        return [slot.fetch(gradient) for slot, gradient in zip(program.slots.weights, stored, strict=True)]

    def is_finite(self) -> bool:
        """Whether the weights are, and the model's state, which may hold infinities on purpose, has no NaN."""
        return bool(_is_finite(self.resident.state.weights, self.resident.state.model_state))

    def averages(self) -> list[np.ndarray]:
        if self.rule.ema is None:
            raise ValueError("This trainer keeps no average. Build it with a decay, as in Trainer(..., ema=0.999).")
        return self.resident.fetch("ema").average

    def load(self, arrays: Arguments) -> None:
        """Takes a model's arrays, and restarts the average."""
        resident = self.resident
        state = first_state(self.rule, arrays)[0] if resident.is_abstract else resident.fetch_all()
        ema = None if state.ema is None else jax.device_get(start_average(arrays.weights))
        model_state = [*arrays.state, *state.model_state[SEED:]]
        self.resident = Resident(
            state._replace(weights=arrays.weights, ema=ema, model_state=model_state), list(arrays.frozen)
        )


@jax.jit
def _is_finite(weights: Any, state: Any) -> jax.Array:
    return all_finite(weights) & ~jnp.array([jnp.isnan(leaf).any() for leaf in state]).any()


def stored_arrays(parts: Parts, model: Any, rule: Rule) -> Arguments:
    """The model's arrays on the host, with the weights in the format they are trained in."""
    arrays, dtype = parts.arrays(model), rule.precision.weights
    if dtype is None:
        return arrays
    weights = [
        w.astype(dtype) if isinstance(w, np.ndarray) else jax.ShapeDtypeStruct(w.shape, dtype) for w in arrays.weights
    ]
    return arrays._replace(weights=weights)


def first_state(rule: Rule, arrays: Arguments) -> tuple[TrainState, TrainState]:
    """The state before any update, on the host, and its shapes. An abstract model gives shapes twice."""
    if rule.precision.stochastic_rounding and not any(w.dtype in HALF_TYPES for w in arrays.weights):
        raise ValueError(
            "stochastic_rounding has nothing to round, as no trainable weight has 16 bits. Add "
            "Precision(weights='float16') or 'bfloat16', or turn it off."
        )
    state = [*arrays.state, np.array(jax.random.key_data(jax.random.key(rule.seed))), np.zeros((), np.uint32)]
    start = jax.jit(rule.start)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), start.eval_shape(arrays.weights, state))
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arrays)):
        return shapes, shapes
    return jax.tree.map(np.array, start(arrays.weights, state)), shapes
