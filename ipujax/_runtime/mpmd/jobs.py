"""The program of one kind of job: some phases of one micro-batch, on one submesh."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.program import constant_bytes
from ipujax._compiler.traced import Role
from ipujax._compiler.tracing.equations import Atom, Rule, Values, is_product, read, shape_of, variables
from ipujax._runtime.devices import REPLICA
from ipujax._runtime.executable import Options
from ipujax._runtime.micro_batches import MicroBatching, Resident
from ipujax._runtime.mpmd.programs import Program
from ipujax._runtime.mpmd.submeshes import Submeshes
from ipujax._runtime.records import as_plain, as_typed, plain_shape
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.update_rule import Arrays
from ipujax._runtime.workspace import Links, Workspace
from ipujax.schedules._tasks import Link, Phase, label_of


class JobProgram:
    """The compiled form of one kind of job, and the order of its arrays, so that the host can call it.

    Its arguments are `changes`, `reads`, the values of `loads`, `rows` and, if it is `numbered`, the micro-batch.
    Its results are `changes` and the values of `stores`.

    Attributes:
        rows: The placements of the leaves of the batch that it reads, by their position.
        loads, stores: The placements of each link's values.
    """

    def __init__(
        self,
        submeshes: Submeshes,
        batching: MicroBatching,
        phases: tuple[Phase, ...],
        placement_of: Callable[[Resident], Placement],
        options: Options,
    ) -> None:
        self._submeshes, self._batching, self._phases = submeshes, batching, phases
        self._platform = submeshes.devices.flat[0].platform
        self.stage, codes = phases[0].stage, [batching.program.phases[phase] for phase in phases]
        self.device = device = batching.mapping[self.stage]
        self.constant_bytes = constant_bytes(codes)
        self.changes, self.reads = batching.changed_by(phases), batching.only_read_by(phases)
        self.numbered = any(own.is_stacked for own in (*self.changes, *self.reads))
        rows = {i: shape_of(var) for code in codes for var, (role, i) in code.inputs.items() if role is Role.BATCH}
        self.rows = {i: submeshes.placement_for_each(device, plain_shape(leaf)) for i, leaf in rows.items()}
        self.loads, self.stores = self._leaving(c.loads for c in codes), self._leaving(c.stores for c in codes)
        self.number = submeshes.placement(device, jax.ShapeDtypeStruct((), jnp.int32))

        changed, loaded = list(map(placement_of, self.changes)), chain(*self.loads.values())
        arguments = [*changed, *map(placement_of, self.reads), *loaded, *self.rows.values()]
        arguments += [self.number] * self.numbered
        results = [*changed, *chain(*self.stores.values())]
        function = _on_submesh(self._run, submeshes, device, arguments, results)
        self.program = Program(submeshes, device, function, arguments, results, len(changed), options, label_of(phases))

    def _leaving(self, links: Iterable[Mapping[Link, Sequence[Atom]]]) -> dict[Link, list[Placement]]:
        """The placements for those links that have an end outside the job."""

        def placement(atom: Atom) -> Placement:
            leaf = plain_shape(shape_of(atom))
            return self._submeshes.placement_for_each(self.device, leaf, self._submeshes.split_by_rule(leaf))

        outer = (pair for own in links for pair in own.items() if not set(pair[0]) <= set(self._phases))
        return {link: list(map(placement, atoms)) for link, atoms in outer}

    def _run(self, arguments: Arrays) -> Arrays:
        given, links, codes = iter(arguments), Links(), self._batching.program.phases
        residents = {key: next(given) for key in (*self.changes, *self.reads)}
        for link in self.loads:
            links[link] = [as_typed(next(given), shape_of(var)) for var in codes[link.target].loads[link]]
        rows = {position: next(given) for position in self.rows}
        workspace = _InOrder(self._batching, residents, rows, next(given, 0), links)
        workspace.run(self._phases, self._platform, self._submeshes.stage_mesh)
        stored = (pair for link, own in self.stores.items() for pair in zip(links[link], own, strict=True))
        return [*(residents[key] for key in self.changes), *(as_plain(x, to.stored.dtype) for x, to in stored)]


def _on_submesh(
    function: Callable[[Arrays], Arrays],
    submeshes: Submeshes,
    device: int,
    arguments: list[Placement],
    results: list[Placement],
) -> Callable[[Arrays], Arrays]:
    """Each replica runs `function` on its own arrays, and on those that all share. No replica waits for another.

    The axes of a stage mesh are left to the compiler.
    """
    own, mesh = list(map(submeshes.differs_by_replica, arguments)), submeshes.mesh(device)

    def in_one(arrays: Arrays) -> Arrays:
        return [y[None] for y in function([x[0] if stacked else x for x, stacked in zip(arrays, own, strict=True)])]

    in_each = jax.shard_map(
        in_one,
        mesh=mesh,
        in_specs=([jax.P(REPLICA) if stacked else jax.P() for stacked in own],),
        out_specs=jax.P(REPLICA),
        axis_names={REPLICA},
        check_vma=False,  # stock Flax loops do not type-check with it
    )
    in_all = function if submeshes.replicas == 1 else in_each

    def on_stage_mesh(stored: Arrays) -> Arrays:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return list(map(Placement.write, results, in_all(list(map(Placement.read, arguments, stored)))))

    return on_stage_mesh if submeshes.stage_mesh else in_all


class _InOrder(Workspace):
    """Makes XLA add each weight's gradient to its total as soon as it is known.

    Left to itself, XLA goes back through the whole stage first and computes the weights' gradients afterwards, so it
    keeps every layer's incoming gradient meanwhile. A barrier at each matmul, convolution or remat holds it to the
    order here.
    """

    _fresh: list[Resident]  # the totals that have changed since the last barrier
    _made: set[Var]  # in this phase, so far

    def compute(self, phase: Phase, values: Values, apply: Rule) -> Collection[int]:
        self._fresh, self._made = [], set()
        return super().compute(phase, values, apply)

    def before(self, equation: JaxprEqn, values: Values) -> None:
        if equation.primitive is primitives.remat_p:  # it is about to rebuild its activations
            self._tie([var for var in variables(equation.invars) if var in self._made], values)

    def after(self, equation: JaxprEqn, values: Values, totals: Collection[Resident]) -> None:
        self._made.update(equation.outvars)
        if is_product(equation) and not totals:
            self._tie(equation.outvars, values)
        self._fresh += totals

    def _tie(self, later: Sequence[Var], values: Values) -> None:
        """Whatever reads `later` waits for the fresh totals."""
        if fresh := list(dict.fromkeys(self._fresh)):
            arrays, totals = jax.lax.optimization_barrier((read(values, later), list(map(self.resident, fresh))))
            values.update(zip(later, arrays, strict=True))
            self.residents.update(zip(fresh, totals, strict=True))
            self._fresh.clear()
