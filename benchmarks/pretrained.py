"""Pretrained SmolLM2-135M, trained by PyTorch and, as the same module, by ipujax on four stages under two schedules."""

import argparse
import sys

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks._work import PRETRAINED
from benchmarks._worker import Rival, Worker
from benchmarks.peers import MIB, loss_gap, race

RIVALS = [
    Rival("PyTorch", "transformers", {}),
    *(Rival(name, "ipujax_on_torch", {"split": 4, "schedule": name}, {"ipus": 4}) for name in ("1f1b", "sequential")),
]

parser = argparse.ArgumentParser("python -m benchmarks.pretrained", description=__doc__)
parser.add_argument("--rounds", type=int, default=5, help="updates that are timed; default: %(default)s")
parser.set_defaults(also=None, second_run=True, seconds=1e-3)


def report(theirs: Worker, ours: list[Worker]) -> str:
    """The memory is the whole process's peak, with its imports."""
    lines = [f"{'':10} {'':19}  median s  first s  second run's  imports MiB  process MiB"]
    for own in (theirs, *ours):
        assert own.second_run
        lines.append(
            f"{own.rival.name:10} {own.version:19}  {np.median(own.seconds):8.2f}  {own.first_seconds:7.1f}"
            f"  {own.second_run.seconds:12.1f}  {own.imported_bytes / MIB:11.0f}  {_process_bytes(own) / MIB:11.0f}"
        )
    for own in ours:
        speeds, memory = np.divide(theirs.seconds, own.seconds), _process_bytes(own) / _process_bytes(theirs)
        lines.append(
            f"Under {own.rival.name}, ipujax is {np.median(speeds):.2f} times as fast ({min(speeds):.2f} to "
            f"{max(speeds):.2f} by round), in {memory:.2f} times the memory."
        )
    return "\n".join(lines)


def _process_bytes(worker: Worker) -> int:
    return worker.imported_bytes + worker.peak_bytes


def main() -> None:
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be above 0")
    snapshot_download(PRETRAINED, allow_patterns=["*config.json", "model.safetensors"])  # so that it is not timed
    (theirs, *ours), _ = race("pretrained", RIVALS, args)
    print(report(theirs, ours))
    for own in ours:
        if not loss_gap(own, theirs) <= 2e-3:
            sys.exit(f"The losses differ, so the times mean nothing: {own.losses} against PyTorch's {theirs.losses}.")


if __name__ == "__main__":
    main()
