"""A script with many callbacks. `released-run/` is what it left under an earlier release, at Ctrl-C after epoch 3."""

import jax.numpy as jnp
import numpy as np
import optax

import ipujax
from ipujax.callbacks import CSVLogger, EarlyStopping, ReduceOnPlateau


class Tally:
    def __init__(self, name, measure):
        self.name, self.measure, self.total = name, measure, 0

    def on_epoch(self, trainer, epoch, logs):
        self.total += self.measure(logs)

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


def validation_loss(logs):
    return logs["val_loss"]


def script(order=1, *others):
    def loss_fn(model, batch, training):
        return model["w"] if training else (model["w"] + 2) ** 2

    trainer = ipujax.Trainer({"w": jnp.float32(0)}, loss_fn, optax.inject_hyperparams(optax.sgd)(1.0))
    tallies = [Tally("training", lambda logs: logs["loss"]), Tally("validation", validation_loss)]
    callbacks = [*tallies, EarlyStopping(restore_best=True), EarlyStopping("loss"), ReduceOnPlateau()]
    callbacks += [CSVLogger("epochs.csv"), CSVLogger("updates.csv", every="update")]
    data = ipujax.data.Batches(np.zeros(1, np.float32), 1)
    options = {"validation": data, "checkpoint_dir": "run", "keep_checkpoints": 1, "progress": False}
    trainer.fit(data, epochs=9, callbacks=[*callbacks[::order], *others], **options)
    return trainer.updates, trainer.model["w"], dict(trainer.hyperparameters), [tally.total for tally in tallies]
