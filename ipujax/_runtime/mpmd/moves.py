"""The steps that take streamed arrays from where they are stored to where jobs work on them, and back.

    host memory  --fetch-->  a replica's shard  --gather-->  the whole array, for jobs
                 <--evict--                     <--scatter--

An array that is not sharded is whole as soon as it is fetched. No program touches host memory, so that a transfer can
run beside one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ipujax._runtime.devices import REPLICA
from ipujax._runtime.executable import Options
from ipujax._runtime.micro_batches import Resident
from ipujax._runtime.mpmd.programs import Program
from ipujax._runtime.mpmd.residents import ResidentPlacements
from ipujax._runtime.mpmd.submeshes import Submeshes, without_replicas
from ipujax._runtime.state.arrays import Placement, pad_to
from ipujax._runtime.state.update_rule import Arrays
from ipujax._runtime.stopwatch import Chore
from ipujax._util.arrays import split_of
from ipujax.schedules._tasks import Link, Task

Key = Resident | tuple[Link, int]  # a resident, or what a link carries for one micro-batch


class Stored(NamedTuple):
    """Names some arrays in a form that no job can use: in host memory, or else as shards."""

    key: Key
    on_host: bool


Slot = Key | Stored
Held = dict[Slot, Arrays]  # all that a batch has at one moment


class Move(NamedTuple):
    """One transfer or program between two jobs. `frees` are forgotten before `makes` are kept."""

    action: Callable[[Arrays], Arrays]
    takes: Sequence[Slot]
    makes: Mapping[Slot, Sequence[Placement]]
    frees: Sequence[Slot]

    def run(self, held: Held) -> None:
        arrays = [array for slot in self.takes for array in held[slot]]
        made = iter(self.action(arrays, Chore.MOVE) if isinstance(self.action, Program) else self.action(arrays))
        for slot in self.frees:
            del held[slot]
        held.update((slot, [next(made) for _ in placements]) for slot, placements in self.makes.items())


class Moves:
    """Makes the moves of one device. Each is for several arrays at once, and alike ones share a program.

    Args:
        links: The placements of each link's values.
    """

    def __init__(
        self,
        submeshes: Submeshes,
        device: int,
        residents: ResidentPlacements,
        links: Mapping[Link, Sequence[Placement]],
        options: Options,
    ) -> None:
        self._submeshes, self._device, self._options = submeshes, device, options
        self._residents, self._links = residents, links
        self.programs: dict[tuple[object, ...], Program] = {}

    def fetch(self, keys: Sequence[Key], task: Task, kept: Collection[Key] = ()) -> Move:
        """The host's copies of the `kept` stay. `task` is the first that needs them."""
        makes = {self._on_device(key): self._placements(key, on_host=False) for key in keys}
        action = partial(self._submeshes.fetch, device=self._device, task=task)
        return Move(
            action, [Stored(key, True) for key in keys], makes, [Stored(k, True) for k in keys if k not in kept]
        )

    def evict(self, keys: Sequence[Key]) -> Move:
        """The device's copies stay until `release`."""
        makes: dict[Slot, list[Placement]] = {Stored(key, True): self._placements(key, on_host=True) for key in keys}
        return Move(self._submeshes.evict, list(map(self._on_device, keys)), makes, ())

    def release(self, keys: Sequence[Key]) -> Move:
        """Waits until they have been evicted."""
        return Move(self._submeshes.arrive, [Stored(key, True) for key in keys], {}, list(map(self._on_device, keys)))

    def drop(self, weights: Sequence[Resident]) -> Move:
        return Move(lambda _: [], (), {}, weights)

    def gather(self, weights: Sequence[Resident]) -> Move:
        shards, wholes = self._shards(weights), list(map(self._residents.working, weights))
        program = self._program("gather", partial(_gather, shards), shards, wholes)
        fetched = [Stored(own, False) for own in weights if self._residents.stored(own).offloaded]
        return Move(program, list(map(self._on_device, weights)), _one_each(weights, wholes), fetched)

    def begin(self, totals: Sequence[Resident]) -> Move:
        wholes = list(map(self._residents.working, totals))
        program = self._program("zeros", lambda _: [jnp.zeros_like(own.true_shape) for own in wholes], [], wholes)
        return Move(program, (), _one_each(totals, wholes), ())

    def scatter(self, totals: Sequence[Resident], begun: Collection[Resident]) -> Move:
        """Adds up the replicas' totals into shards, and to the shards so far of those that have `begun`."""
        earlier = [own for own in totals if own in begun]
        totals = [*earlier, *(own for own in totals if own not in begun)]
        shards, wholes = self._shards(totals), list(map(self._residents.working, totals))
        arguments, slots = [*shards[: len(earlier)], *wholes], list(map(self._on_device, totals))
        program = self._program("scatter", partial(_scatter, wholes, shards), arguments, shards, len(earlier))
        takes = [*slots[: len(earlier)], *totals]
        return Move(program, takes, _one_each(slots, shards), takes)

    def _on_device(self, key: Key) -> Slot:
        return Stored(key, False) if isinstance(key, Resident) and self._residents.is_sharded(key) else key

    def _placements(self, key: Key, on_host: bool) -> list[Placement]:
        stored = [self._residents.stored(key)] if isinstance(key, Resident) else self._links[key[0]]
        return [placement.moved(on_host) for placement in stored]

    def _shards(self, residents: Sequence[Resident]) -> list[Placement]:
        return [self._residents.stored(own).moved(to_host=False) for own in residents]

    def _program(
        self,
        name: str,
        function: Callable[[Arrays], Arrays],
        arguments: Sequence[Placement],
        results: Sequence[Placement],
        donated: int = 0,
    ) -> Program:
        def padded(arrays: Arrays) -> Arrays:
            return list(map(Placement.write, results, function(arrays)))

        new = Program(self._submeshes, self._device, padded, arguments, results, donated, self._options, name)
        return self.programs.setdefault((name, *arguments, *results), new)


def _one_each(slots: Sequence[Slot], placements: Sequence[Placement]) -> dict[Slot, list[Placement]]:
    return {slot: [placement] for slot, placement in zip(slots, placements, strict=True)}


def _gather(shards: Sequence[Placement], stored: Arrays) -> Arrays:
    """The compiler gathers them, since the results are placed whole."""
    return list(map(Placement.read, shards, stored))


def _scatter(wholes: Sequence[Placement], shards: Sequence[Placement], arrays: Arrays) -> Arrays:
    """`arrays` are the earlier shards of the first totals, and then all the totals."""
    earlier, totals = arrays[: -len(wholes)], arrays[-len(wholes) :]
    sums = [_sum_in_shards(whole.read(each), to) for whole, each, to in zip(wholes, totals, shards, strict=True)]
    return [new + earlier[i] if i < len(earlier) else new for i, new in enumerate(sums)]


def _sum_in_shards(totals: jax.Array, shard: Placement) -> jax.Array:
    """Left to itself, the compiler would give every replica the whole sum first."""
    split = split_of(shard.sharding.spec)
    axis = next(axis for axis, names in enumerate(split) if REPLICA in names)
    return jax.shard_map(
        lambda own: jax.lax.psum_scatter(own[0], REPLICA, scatter_dimension=axis, tiled=True),
        mesh=shard.sharding.mesh,
        in_specs=jax.P(REPLICA, *(names or None for names in without_replicas(split))),
        out_specs=shard.sharding.spec,
        check_vma=False,
    )(pad_to(totals, (len(totals), *shard.stored.shape)))
