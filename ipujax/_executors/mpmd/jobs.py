"""The program of one kind of job: some phases of one micro-batch, on one column."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp

from ipujax._executors.accumulation import Accumulation
from ipujax._executors.homes import REPLICA
from ipujax._executors.mpmd.columns import Arrays, Columns
from ipujax._executors.mpmd.held import Held, Tally, held_by
from ipujax._executors.mpmd.programs import Program
from ipujax._executors.mpmd.totals import Totals
from ipujax._executors.options import Options
from ipujax._executors.records import as_plain, as_typed, plain_shape
from ipujax._graph.constants import constant_bytes
from ipujax._graph.equations import Atom, Rule, shape_of
from ipujax._graph.meshes import constrain, is_constraint
from ipujax._graph.phases import PhaseCode
from ipujax._graph.streaming import streaming
from ipujax._graph.traced import Input, Role
from ipujax._graph.walk import replacing
from ipujax._rewrites.cpu import running_on
from ipujax._state.arrays import Home
from ipujax.schedules._tasks import Link, Phase, label_of


class JobProgram:
    """Its arguments are `changes`, `reads`, the values of `loads`, `rows` and, if it is `numbered`, the micro-batch.

    Its results are `changes` and the values of `stores`.

    Attributes:
        rows: The homes of the leaves of the batch that it reads, by their position.
        loads, stores: The homes of each link's values.
    """

    def __init__(
        self,
        columns: Columns,
        device: int,
        codes: dict[Phase, PhaseCode],
        accumulation: Accumulation,
        home_of: Callable[[Held], Home],
        options: Options,
    ) -> None:
        self.device, self._columns, self._codes, self._accumulation = device, columns, codes, accumulation
        self.stage, self.constant_bytes = next(iter(codes)).stage, constant_bytes(codes.values())
        found = [held_by(device, code, accumulation) for code in codes.values()]
        self.changes = list(dict.fromkeys(held for changes, _ in found for held in changes))
        self.reads = list(dict.fromkeys(held for _, reads in found for held in reads))
        self.numbered = any(held.use in (Role.CLOCK, Tally.RESULT) for held in (*self.changes, *self.reads))
        self.rows: dict[int, Home] = {}
        self.loads: dict[Link, list[Home]] = {}
        self.stores: dict[Link, list[Home]] = {}
        for code in codes.values():
            rows = {own.position: shape_of(var) for var, own in code.inputs.items() if own.role is Role.BATCH}
            self.rows |= {position: columns.home_for_each(device, plain_shape(leaf)) for position, leaf in rows.items()}
            self.loads |= {
                link: list(map(self._home, own)) for link, own in code.loads.items() if link.source not in codes
            }
            self.stores |= {
                link: list(map(self._home, own)) for link, own in code.stores.items() if link.target not in codes
            }
        self.number = columns.home(device, jax.ShapeDtypeStruct((), jnp.int32))

        changed = list(map(home_of, self.changes))
        arguments = [*changed, *map(home_of, self.reads), *(home for own in self.loads.values() for home in own)]
        arguments += [*self.rows.values(), *[self.number] * self.numbered]
        results = [*changed, *(home for own in self.stores.values() for home in own)]
        function = _on_column(self._run, columns, device, arguments, results)
        self.program = Program(
            columns, device, function, arguments, results, len(changed), options, label_of(list(codes))
        )

    def _home(self, atom: Atom) -> Home:
        leaf = plain_shape(shape_of(atom))
        return self._columns.home_for_each(self.device, leaf, self._columns.split_by_rule(leaf))

    def _run(self, arguments: Arrays) -> Arrays:
        given = iter(arguments)
        held = {key: next(given) for key in (*self.changes, *self.reads)}
        links: dict[Link, Sequence[jax.Array]] = {}
        for link in self.loads:
            links[link] = [as_typed(next(given), shape_of(var)) for var in self._codes[link.target].loads[link]]
        rows = {position: next(given) for position in self.rows}
        micro_batch = next(given, 0)

        def fetch(source: Input) -> jax.Array:
            if source.role is Role.BATCH:
                return rows[source.position]
            array = held[Held(self.device, *source)]
            return jax.lax.dynamic_index_in_dim(array, micro_batch, 0, False) if source.role is Role.CLOCK else array

        for phase, code in self._codes.items():
            totals = Totals(self.device, code, self._accumulation, held)
            with jax.named_scope(label_of([phase])):
                made = code.execute(fetch, links.__getitem__, partial(totals.run, self._rule_for(code, rows)))
            links |= made.stores
            held |= {Held(self.device, Role.RUNNING, i): jnp.asarray(value) for i, value in made.writes.items()}
            for index, result in enumerate(jax.tree.leaves((made.results, made.weighting))):
                key = Held(self.device, Tally.RESULT, index)
                held[key] = jax.lax.dynamic_update_index_in_dim(held[key], jnp.asarray(result), micro_batch, 0)
        stored = [
            as_plain(value, home.stored.dtype)
            for link, homes in self.stores.items()
            for value, home in zip(links[link], homes, strict=True)
        ]
        return [*(held[key] for key in self.changes), *stored]

    def _rule_for(self, code: PhaseCode, rows: dict[int, jax.Array]) -> Rule:
        axes, platform = self._columns.stage_mesh, self._columns.devices.flat[0].platform
        rule = running_on(platform, _streaming_from(rows, code), is_split=bool(axes))
        if not axes:
            return rule
        return replacing(is_constraint, lambda: lambda mark, operands: constrain(mark, operands[0], axes), rule)


def _streaming_from(rows: dict[int, jax.Array], code: PhaseCode) -> Rule:
    """A checkpointed scan reads each of its segments from the rows where they lie."""
    batch = {var: itemgetter(own.position) for var, own in code.inputs.items() if own.role is Role.BATCH}
    return streaming(batch, rows, code.equations)


def _on_column(
    function: Callable[[Arrays], Arrays], columns: Columns, device: int, arguments: list[Home], results: list[Home]
) -> Callable[[Arrays], Arrays]:
    """Each replica runs `function` on its own arrays, and on those that all share. No replica waits for another.

    The axes of a stage mesh are left to the compiler.
    """
    own, mesh = list(map(columns.differs_by_replica, arguments)), columns.mesh(device)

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
    in_all = function if columns.replicas == 1 else in_each

    def on_stage_mesh(stored: Arrays) -> Arrays:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return list(map(Home.write, results, in_all(list(map(Home.read, arguments, stored)))))

    return on_stage_mesh if columns.stage_mesh else in_all
