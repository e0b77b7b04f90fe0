"""A training job with every kind of state, for tests that stop it and start it again.

python job.py DIRECTORY [--layout JSON] [--epochs N] ...
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import jax
import numpy as np
import optax
from zoo import Noisy, mse, pairs

import ipujax


def make_trainer(norm=True, width=6, **changes):
    def loss_fn(model, batch, key):
        return mse(model, (batch[0] + 0.1 * jax.random.normal(key, batch[0].shape), batch[1]))

    precision = ipujax.Precision(loss_scale=ipujax.optim.DynamicScale(initial=4, growth_interval=3))
    options = {"micro_batches": 4, "ema": 0.9, "precision": precision, "optimizer": optax.adam(0.01, eps=1e-3)}
    return ipujax.Trainer(Noisy(norm, width), loss_fn, **options | changes)


def make_data():
    return ipujax.data.Batches(pairs(80), 16, shuffle=True, seed=3)  # five updates an epoch


def everything(trainer):
    return trainer.model, trainer.ema_model, trainer.optimizer_state, trainer.updates


class Announce:
    def __init__(self, args):
        self.args = args

    def on_update(self, trainer, update, logs):
        print("update", update, flush=True)
        if self.args.signal and [jax.process_index(), update] == self.args.signal[:2]:
            # So that the test knows which checkpoint a kill leaves as the newest.
            while self.args.signal[2] == signal.SIGKILL and any(Path(self.args.directory).glob(".update-*")):
                time.sleep(0.01)
            os.kill(os.getpid(), self.args.signal[2])
        time.sleep(self.args.pause)


class OwnRows:
    """Spoils the rows that this process should not need."""

    def __init__(self, trainer):
        self.batches = list(make_data())
        foreign = np.setdiff1d(np.arange(16), trainer.local_rows(self.batches[0]))
        print("foreign rows", len(foreign))
        for x, _ in self.batches:
            x[foreign] = np.nan

    def __iter__(self):
        return iter(self.batches)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--layout", type=json.loads, default={})
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--every", type=int)
    parser.add_argument("--pause", type=float, default=0)
    parser.add_argument("--no-norm", action="store_true")
    parser.add_argument("--own-rows", action="store_true")
    parser.add_argument("--signal", type=int, nargs=3, metavar=("PROCESS", "UPDATE", "NUMBER"))
    args = parser.parse_args()
    ipujax.configure(ipus=4)
    trainer = make_trainer(not args.no_norm, layout=ipujax.Layout(**args.layout))
    data = OwnRows(trainer) if args.own_rows else make_data()
    trainer.fit(
        data, epochs=args.epochs, checkpoint_dir=args.directory, checkpoint_every=args.every, callbacks=[Announce(args)]
    )
    if args.own_rows:
        print(json.dumps([trainer.evaluate(pairs(7))["loss"], trainer.predict(pairs(7)[0], ema=True).tolist()]))
