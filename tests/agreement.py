"""Trains a trainer and the plain loop side by side."""

import optax
import pytest
from oracle import PlainLoop, assert_close

from ipujax import Layout, Trainer

SGD = optax.sgd(0.1, momentum=0.5)


def check(model, loss_fn, batch, layout=None, optimizer=SGD, count=2, **options):
    trainer = Trainer(model, loss_fn, optimizer, micro_batches=count, layout=layout or Layout(), **options)
    loop = PlainLoop(model, loss_fn, optimizer, count, **options)
    for _ in range(2):
        assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch), rel=1e-5)
    assert_close(trainer.model, loop.model)
    return trainer
