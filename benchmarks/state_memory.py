"""How far a process grows while it builds a large model, steps, saves, restores and steps again.

python -m benchmarks.state_memory
python -m ipujax.launch -n 2 --ipus 1 -m benchmarks.state_memory --folder SHARED_FOLDER
"""

import argparse
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import ipujax


def peak_mib() -> float:
    """On Linux. `getrusage` would start from the peak of the process that started this one."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**10


def measure(layers: int, width: int, layout: ipujax.Layout, source: str, folder: Path) -> dict[str, float]:
    """The growth of the peak resident size, in MiB, by the end of each action."""

    def make_model() -> nnx.Sequential:
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(layers)))

    batch = np.ones((8, width), np.float32)
    jax.numpy.zeros(1).block_until_ready()
    start, growth = peak_mib(), {}
    trainer = ipujax.Trainer(
        make_model if source == "function" else make_model(),
        lambda model, x: (model(x) ** 2).mean(),
        optax.adam(1e-4),
        micro_batches=4,
        layout=layout,
    )
    actions = {
        "build": lambda: None,
        "step": lambda: float(trainer.step(batch)["loss"]),
        "save": lambda: trainer.save(folder / "saved"),
        "restore": lambda: trainer.restore(folder / "saved"),
        "step again": lambda: float(trainer.step(batch)["loss"]),
        "fit, saving meanwhile": lambda: trainer.fit([batch], epochs=3, checkpoint_dir=folder / "run", progress=False),
    }
    for name, action in actions.items():
        action()
        growth[name] = peak_mib() - start
    return growth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--one-device", action="store_true", help="for all of a replica's stages, which run phased")
    parser.add_argument("--shard-weights", action="store_true")
    parser.add_argument("--executor", default="auto")
    parser.add_argument("--source", choices=["function", "model"], default="function", help="what Trainer is given")
    parser.add_argument("--folder", type=Path, help="for the checkpoints; by default a temporary one")
    args = parser.parse_args()
    ipujax.configure(ipus=args.replicas * (1 if args.one_device else args.stages))
    layout = ipujax.Layout(
        split=args.stages, executor=args.executor, replicas=args.replicas, shard_weights=args.shard_weights
    )
    if args.one_device:
        layout = replace(layout, device_mapping=[0] * args.stages, schedule="phased")
    with tempfile.TemporaryDirectory() as scratch:
        growth = measure(args.layers, args.width, layout, args.source, args.folder or Path(scratch))
    line = ", ".join(f"{name} {mib:.0f}" for name, mib in growth.items())
    # The launcher hides the other processes' standard output.
    print(f"process {jax.process_index()}, MiB after {line}", file=sys.stderr if jax.process_index() else sys.stdout)


if __name__ == "__main__":
    main()
