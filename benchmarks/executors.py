"""The two executors and "auto" against one device: the same work, a process each, taking turns."""

import argparse
import sys

import numpy as np

from benchmarks._worker import Rival, Worker
from benchmarks.peers import MIB, loss_gap, race

STAGES = {
    "transformer_sum": 4,
    "transformer_running_mean": 4,
    "blocks": 2,
    "medium_blocks": 2,
    "tiny_blocks": 2,
}
EXECUTORS = ("spmd", "mpmd", "auto")

parser = argparse.ArgumentParser("python -m benchmarks.executors", description=__doc__)
parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(STAGES)}; default: all")
parser.add_argument("--rounds", type=int, default=7, help="turns for each rival; default: %(default)s")
parser.add_argument("--seconds", type=float, default=1.0, help="the least length of a turn; default: %(default)s")
parser.add_argument("--starts", type=int, default=3, help="how often the whole race is run; default: %(default)s")
parser.add_argument("--without", nargs="+", default=[], choices=EXECUTORS, help="leave these out")
parser.set_defaults(also=None, second_run=False)


def rivals_on(stages: int) -> list[Rival]:
    pipelines = [
        Rival(name, "ipujax", {"split": stages, "schedule": "1f1b", "executor": name}, {"ipus": stages})
        for name in EXECUTORS
    ]
    return [Rival("one device", "ipujax", {}, {"ipus": 1}), *pipelines]


def report(work: str, races: list[list[Worker]]) -> str:
    """Medians. A ratio is taken within each round, or each start, since the machine's speed drifts."""
    names = [worker.rival.name for worker in races[0]]
    seconds = np.concatenate([np.transpose([worker.seconds for worker in workers]) for workers in races])
    first = np.array([[worker.first_seconds for worker in workers] for workers in races])
    peaks = np.array([[worker.peak_bytes / MIB for worker in workers] for workers in races])
    columns = [1e3 * seconds, seconds / seconds[:, :1], first, first / first[:, :1], peaks]
    rows = dict(zip(names, np.transpose([np.median(column, axis=0) for column in columns]), strict=True))
    lines = [f"\n{work}, {STAGES[work]} stages, 1f1b, {races[0][0].version}"]
    lines.append(f"{'':10}  median ms  x one device  first update, s  x one device  growth, MiB")
    lines += ["{:10}  {:9.1f}  {:12.2f}  {:15.1f}  {:12.2f}  {:11.0f}".format(name, *row) for name, row in rows.items()]
    if rows.keys() >= set(EXECUTORS):
        better = min(rows["spmd"][1], rows["mpmd"][1])
        lines.append(f"auto takes {rows['auto'][1] / better:.2f} times the better executor's time")
    return "\n".join(lines)


def main() -> None:
    args = parser.parse_args()
    if unknown := [work for work in args.works if work not in STAGES]:
        parser.error(f"there is no work {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if min(args.rounds, args.starts, args.seconds) <= 0:
        parser.error("--rounds, --starts and --seconds must be above 0")
    for work in args.works or STAGES:
        rivals = [rival for rival in rivals_on(STAGES[work]) if rival.name not in args.without]
        races = [race(work, rivals, args)[0] for _ in range(args.starts)]
        if different := [own.rival.name for own in races[0] if not loss_gap(own, races[0][0]) <= 2e-3]:
            sys.exit(f"{work}: {', '.join(different)} did not compute one device's losses, so the times mean nothing.")
        print(report(work, races), flush=True)


if __name__ == "__main__":
    main()
