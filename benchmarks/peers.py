"""ipujax against PyTorch, transformers, Keras and hand-written Flax: the same work, a process each, taking turns."""

import argparse
import statistics
import sys
import time
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks._worker import Rival, Worker


def _ours(name: str, depth: int = 1, **layout: Any) -> Rival:
    """With the devices that an experiment would make, for replicas of `depth` devices each."""
    devices = {"ipus": depth * layout.get("replicas", 1), "spare_thread": layout.get("executor") == "spmd"}
    return Rival(f"ipujax, {name}", "ipujax", layout, devices)


def _without_kernels(rival: Rival) -> Rival:
    return rival._replace(name="ipujax, no kernels", environment={"IPUJAX_KERNELS": "0"})


FLAX, TORCH = Rival("Flax", "flax", {}), Rival("PyTorch", "torch", {})
# Not for the LSTMs: Dynamo does not trace nn.LSTM, which is nearly all of their time.
COMPILED = Rival("PyTorch, compiled", "torch", {"compiled": True})
TWO_RANKS = Rival("PyTorch, two ranks", "torch", {"data_parallel": True})
KERAS = [Rival("Keras", "keras", {"xla": False}), Rival("Keras, XLA", "keras", {"xla": True})]
ONE_DEVICE: dict[str, Any] = {"schedule": "sequential", "device_mapping": [0, 0]}
PLAIN = _ours("one device")
LSTM_ALONE, LSTM_REPLICAS = _ours("one device", **ONE_DEVICE), _ours("two replicas", replicas=2, **ONE_DEVICE)
# The first of each list gives the losses that the others must match.
RIVALS = {
    "lstm_split": [LSTM_ALONE, _without_kernels(LSTM_ALONE), LSTM_REPLICAS, FLAX, TORCH, TWO_RANKS, *KERAS],
    "imdb": [
        LSTM_REPLICAS,
        _without_kernels(LSTM_REPLICAS),
        LSTM_ALONE,
        _ours("two stages", 2, executor="spmd"),
        FLAX,
        TORCH,
        TWO_RANKS,
        *KERAS,
    ],
    "fashion_float32": [PLAIN, _without_kernels(PLAIN), FLAX, TORCH, COMPILED, TWO_RANKS, *KERAS],
    "fashion_mixed": [PLAIN, _without_kernels(PLAIN), FLAX, TORCH, COMPILED, *KERAS],
    "blocks": [
        _ours("two stages, 1f1b", 2, split=2, schedule="1f1b"),
        _ours("the same, lock-step", 2, split=2, schedule="1f1b", executor="spmd"),
        PLAIN,
        FLAX,
        TORCH,
        COMPILED,
        Rival("PyTorch, two ranks, 1F1B", "torch", {"pipelined": True}),
    ],
    "finetune": [
        PLAIN,
        _ours("two replicas", replicas=2),
        Rival("transformers, eager", "transformers", {"attention": "eager"}),
        Rival("transformers, sdpa", "transformers", {}),
        Rival("transformers, compiled", "transformers", {"compiled": True}),
        Rival("transformers, two ranks", "transformers", {"data_parallel": True}),
    ],
    "small_step": [PLAIN, FLAX],
}
PACKAGES = {"torch": ["torch"], "transformers": ["torch", "transformers"], "keras": ["keras", "tensorflow"]}
MIB = 2**20

parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(RIVALS)}; default: all")
parser.add_argument("--rounds", type=int, default=7, help="turns for each rival; default: %(default)s")
parser.add_argument("--seconds", type=float, default=1.0, help="the least length of a turn; default: %(default)s")
parser.add_argument("--without", nargs="+", default=[], choices=["flax", *PACKAGES], help="leave these peers out")
parser.add_argument("--only", nargs="+", metavar="TEXT", help="keep a work's first rival, and names that contain one")
parser.add_argument("--second-run", action="store_true", help="also start each rival on the caches that it filled")
parser.add_argument("--also", metavar="PYTHON", help="also run ipujax and Flax there, for another version of JAX")


def matmul_rate(size: int = 2048) -> float:
    """FLOP/s of NumPy's float32 matmul on all cores, at its best of a few tries."""
    square, rates = np.ones((size, size), "f4"), []
    for _ in range(3):
        start = time.perf_counter()
        square @ square
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def chosen(work: str, args: argparse.Namespace) -> list[Rival]:
    """The first always stays, for its losses. Leaving out a package leaves out all that need it."""
    first, *others = RIVALS[work]
    named = [rival for rival in others if not args.only or any(text in rival.name for text in args.only)]
    return [first, *(own for own in named if not {own.library, *PACKAGES.get(own.library, [])} & {*args.without})]


def race(work: str, rivals: list[Rival], args: argparse.Namespace) -> tuple[list[Worker], float]:
    """The finished workers, and the best matmul rate seen between their rounds."""
    entries = [(sys.executable, rival) for rival in rivals]
    entries += [(args.also, rival) for rival in rivals if args.also and rival.library not in PACKAGES]
    workers = [Worker(python, work, rival, args.second_run) for python, rival in entries]
    peak = 0.0
    for _ in range(args.rounds):
        peak = max(peak, matmul_rate())
        for worker in workers:
            time.sleep(0.2)  # the last one's threads spin for a while before they sleep
            worker.take_turn(args.seconds)
    for worker in workers:
        worker.finish()
    return workers, peak


def loss_gap(worker: Worker, base: Worker) -> float:
    """The larger error: in the first loss, against its size, or in the later ones, against how far they moved."""
    own, expected = np.array(worker.losses), np.array(base.losses)
    errors = np.abs((own - own[0]) - (expected - expected[0])).max() / np.ptp(expected), abs(own[0] / expected[0] - 1)
    return float(np.max(errors))


def report(work: str, workers: list[Worker], peak: float) -> str:
    base = workers[0]
    second = "  second s  second MiB" if base.second_run else ""
    lines = [
        f"\n{work}: {base.flops / 1e9:.1f} GFLOP an update; matmul peak {peak / 1e9:.0f} GFLOP/s",
        f"{'':28} {'':19}  median ms  spread   x best peer  of peak  first s  peak MiB{second}  temporaries  loss gap",
    ]
    medians = {worker: statistics.median(worker.seconds) for worker in workers}
    best_peer = min((own for worker, own in medians.items() if worker.rival.library != "ipujax"), default=np.nan)
    for worker, median in medians.items():
        temporaries = "-" if worker.temporary_bytes is None else f"{worker.temporary_bytes / MIB:.0f}"
        second = f"  {run.seconds:8.1f}  {run.peak_bytes / MIB:10.0f}" if (run := worker.second_run) else ""
        lines.append(
            f"{worker.rival.name:28} {worker.version:19}  {median * 1e3:9.1f}  {np.ptp(worker.seconds) / median:6.0%}"
            f"  {best_peer / median:12.2f}  {worker.flops / median / peak:7.0%}  {worker.first_seconds:7.1f}"
            f"  {worker.peak_bytes / MIB:8.0f}{second}  {temporaries:>11}  {loss_gap(worker, base):8.0e}"
        )
    return "\n".join(lines)


def main() -> None:
    args = parser.parse_args()
    if unknown := [work for work in args.works if work not in RIVALS]:
        parser.error(f"there is no work {unknown[0]!r}; choose from {', '.join(RIVALS)}")
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    works = {work: chosen(work, args) for work in args.works or RIVALS}
    for text in args.only or []:
        if not any(text in rival.name for work in works for rival in RIVALS[work]):
            parser.error(f"no rival of {', '.join(works)} has {text!r} in its name")
    for library in sorted({rival.library for rivals in works.values() for rival in rivals}):
        if not all(map(find_spec, PACKAGES.get(library, []))):
            parser.error(f"{library} is missing. Run pip install -e '.[peers]', or pass --without {library}.")
    different = []
    for work, rivals in works.items():
        workers, peak = race(work, rivals, args)
        print(report(work, workers, peak), flush=True)
        allowed = 5e-2 if work == "fashion_mixed" else 2e-3
        different += [f"{work}: {own.rival.name}" for own in workers if not loss_gap(own, workers[0]) <= allowed]
    if different:
        sys.exit(f"These did not compute the same losses, so their times mean nothing: {'; '.join(different)}")


if __name__ == "__main__":
    main()
