"""The two executors and "auto" against one device: the same work, a process each, taking turns."""

import argparse
import statistics
import sys

from benchmarks._worker import Rival, Worker
from benchmarks.peers import MIB, loss_gap, race

STAGES = {
    "transformer_sum": 4,
    "transformer_running_mean": 4,
    "blocks": 2,
    "medium_blocks": 2,
    "small_blocks": 2,
    "tiny_blocks": 2,
}
EXECUTORS = ("spmd", "mpmd", "auto")

parser = argparse.ArgumentParser("python -m benchmarks.executors", description=__doc__)
parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(STAGES)}; default: all")
parser.add_argument("--rounds", type=int, default=7, help="turns for each rival; default: %(default)s")
parser.add_argument("--seconds", type=float, default=1.0, help="the least length of a turn; default: %(default)s")
parser.set_defaults(also=None)


def rivals_on(stages: int) -> list[Rival]:
    pipelines = [
        Rival(name, "ipujax", {"split": stages, "schedule": "1f1b", "executor": name}, {"ipus": stages})
        for name in EXECUTORS
    ]
    return [Rival("one device", "ipujax", {}, {"ipus": 1}), *pipelines]


def report(work: str, workers: list[Worker]) -> str:
    medians = {worker.rival.name: statistics.median(worker.seconds) for worker in workers}
    lines = [f"\n{work}, {STAGES[work]} stages, 1f1b, {workers[0].version}"]
    lines.append(f"{'':10}  median ms  x one device  first update, s  x one device  peak MiB")
    for worker, median in zip(workers, medians.values(), strict=True):
        lines.append(
            f"{worker.rival.name:10}  {median * 1e3:9.1f}  {median / medians['one device']:12.2f}"
            f"  {worker.first_seconds:15.1f}  {worker.first_seconds / workers[0].first_seconds:12.2f}"
            f"  {worker.peak_bytes / MIB:8.0f}"
        )
    better = min(medians["spmd"], medians["mpmd"])
    return "\n".join([*lines, f"auto takes {medians['auto'] / better:.2f} times the better executor's time"])


def main() -> None:
    args = parser.parse_args()
    if unknown := [work for work in args.works if work not in STAGES]:
        parser.error(f"there is no work {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    for work in args.works or STAGES:
        workers, _ = race(work, rivals_on(STAGES[work]), args)
        if different := [own.rival.name for own in workers if not loss_gap(own, workers[0]) <= 2e-3]:
            sys.exit(f"{work}: {', '.join(different)} did not compute one device's losses, so the times mean nothing.")
        print(report(work, workers), flush=True)


if __name__ == "__main__":
    main()
