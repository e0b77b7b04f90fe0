"""When streamed arrays move. It is worked out once, and then both followed by a batch and counted by the `Ledger`.

A *visit* is a run of one stage's jobs on a device. A weight or a total is whole for the visits that use it, and for no
others. Halfway through a visit, the host waits for what the visit before has evicted, and then fetches for the next.
Both transfers thus have half a visit's work to hide behind, and never take the device's memory at the same time.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby

from ipujax._runtime.executable import Options
from ipujax._runtime.micro_batches import Resident, Tally
from ipujax._runtime.mpmd.jobs import JobProgram
from ipujax._runtime.mpmd.moves import Key, Move, Moves
from ipujax._runtime.mpmd.programs import Program
from ipujax._runtime.mpmd.residents import ResidentPlacements
from ipujax._runtime.mpmd.storage import MpmdStorage
from ipujax.schedules._tasks import Job, Phase

_LEAST_WAIT = 3  # jobs. A stash that is needed sooner would be on its way back before it had left.


@dataclass
class Errands:
    """The moves around one job. The host hands out those `during` it while it runs."""

    before: list[Move] = field(default_factory=list)
    during: list[Move] = field(default_factory=list)
    after: list[Move] = field(default_factory=list)


class Itinerary:
    """The moves of a whole batch.

    Attributes:
        errands: For the jobs that have any.
        last: What follows all the jobs.
    """

    def __init__(
        self,
        order: Sequence[Job],
        jobs: Mapping[tuple[Phase, ...], JobProgram],
        residents: ResidentPlacements,
        storage: MpmdStorage,
        options: Options,
    ) -> None:
        self.errands: dict[Job, Errands] = defaultdict(Errands)
        self.last: list[Move] = []
        self.programs: list[Program] = []
        self._jobs = jobs
        self._streamed = {
            phases: [own for own in (*job.changes, *job.reads) if residents.is_streamed(own)]
            for phases, job in jobs.items()
        }
        streamed = set(chain(*self._streamed.values()))
        self._sharded = set(filter(residents.is_sharded, streamed))
        self._offloaded = {own for own in streamed if residents.stored(own).offloaded}
        links = {link: placements for job in jobs.values() for link, placements in job.stores.items()}
        for device in range(storage.submeshes.count) if streamed or storage.offloads_stash else ():
            own = [job for job in order if jobs[job.phases].device == device]
            moves = Moves(storage.submeshes, device, residents, links, options)
            self._stream_residents(own, moves)
            if storage.offloads_stash:
                self._stream_stashes(own, moves)
            self.programs += moves.programs.values()
        self.errands = dict(self.errands)

    def _stream_residents(self, order: list[Job], moves: Moves) -> None:
        visits = [list(visit) for _, visit in groupby(order, lambda job: job.phases[0].stage)]
        uses = [dict.fromkeys(own for job in visit for own in self._streamed[job.phases]) for visit in visits]
        middles = [self.errands[visit[(len(visit) - 1) // 2]].during for visit in visits]
        begun: set[Resident] = set()
        evicted: list[Resident] = []
        for index, (visit, now) in enumerate(zip(visits, uses, strict=True)):
            before, after = uses[index - 1] if index else {}, uses[index + 1] if visit is not visits[-1] else {}
            fetches = middles[index - 1] if index else self.errands[visit[0]].before
            self._arrive([own for own in now if own not in before], visit[0], fetches, begun, moves)
            middles[index] += _if_any(moves.release, evicted)
            evicted = self._leave([own for own in now if own not in after], visit[-1], begun, moves)
        self.last += _if_any(moves.release, evicted)

    def _arrive(
        self, arriving: list[Resident], first: Job, fetches: list[Move], begun: set[Resident], moves: Moves
    ) -> None:
        """A total goes on from its stored value if that is whole. Otherwise it starts from zeros."""
        weights, totals = _weights_and_totals(arriving)
        resumed = [own for own in totals if own in begun and own not in self._sharded]
        if fetched := [own for own in (*weights, *resumed) if own in self._offloaded]:
            fetches.append(moves.fetch(fetched, first.tasks[0], kept=set(weights)))
        self.errands[first].before += _if_any(moves.gather, [own for own in weights if own in self._sharded])
        self.errands[first].before += _if_any(moves.begin, [own for own in totals if own not in resumed])

    def _leave(self, leaving: list[Resident], last: Job, begun: set[Resident], moves: Moves) -> list[Resident]:
        """The totals that are evicted. It adds to `begun`."""
        (weights, totals), after = _weights_and_totals(leaving), self.errands[last].after
        after += _if_any(moves.drop, weights)
        sharded, offloaded = ([own for own in totals if own in kind] for kind in (self._sharded, self._offloaded))
        if earlier := [own for own in sharded if own in begun and own in self._offloaded]:
            self.errands[last].during.append(moves.fetch(earlier, last.tasks[0]))
        if sharded:
            after.append(moves.scatter(sharded, begun))
        after += _if_any(moves.evict, offloaded)
        begun.update(totals)
        return offloaded

    def _stream_stashes(self, order: list[Job], moves: Moves) -> None:
        """A stash leaves during the job after its maker, and comes back during the one before its reader."""
        made: dict[Key, int] = {}
        for index, (phases, micro_batch) in enumerate(order):
            job = self._jobs[phases]
            made |= {(link, micro_batch): index for link, values in job.stores.items() if link.is_stash and values}
            for key in ((link, micro_batch) for link in job.loads):
                if index - (start := made.pop(key, index)) >= _LEAST_WAIT:
                    self.errands[order[start]].after.append(moves.evict([key]))
                    self.errands[order[start + 1]].during.insert(0, moves.release([key]))
                    self.errands[order[index - 1]].during.append(moves.fetch([key], order[index].tasks[0]))


def _weights_and_totals(residents: list[Resident]) -> tuple[list[Resident], list[Resident]]:
    return [own for own in residents if own.use is not Tally.TOTAL], [o for o in residents if o.use is Tally.TOTAL]


def _if_any(make: Callable[[list[Resident]], Move], residents: list[Resident]) -> list[Move]:
    return [make(residents)] if residents else []
