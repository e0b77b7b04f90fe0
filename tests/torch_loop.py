"""PyTorch's own training loop, which a trainer of the same module must equal."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch

from ipujax import Layout, Trainer

RATE, MOMENTUM, DECAY = 0.05, 0.5, 0.1
SGD = optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE, MOMENTUM))


def own_loss(model, batch):
    """For a module that returns its loss. Like the losses below, it serves for tensors and for JAX arrays."""
    return model(**batch).loss


def mean_square(model, x):
    return (model(x) ** 2).mean()


class TorchLoop:
    def __init__(self, module, loss_fn, micro_batches=2, optimizer=None):
        self.module, self.loss_fn, self.count = module, loss_fn, micro_batches
        self.optimizer = optimizer or torch.optim.SGD(module.parameters(), RATE, MOMENTUM, weight_decay=DECAY)

    def step(self, batch):
        self.optimizer.zero_grad()
        total = 0
        for index in range(self.count):
            micro = jax.tree.map(lambda x: torch.as_tensor(x).chunk(self.count)[index].clone(), batch)  # noqa: B023
            loss = self.loss_fn(self.module, micro) / self.count
            loss.backward()
            total += loss.item()
        self.optimizer.step()
        return total


def tensors_of(module):
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def assert_same_module(actual, expected, rtol=1e-4, atol=2e-6):
    """Every parameter and buffer, under every path."""
    assert type(actual) is type(expected)
    ours, theirs = tensors_of(actual), tensors_of(expected)
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        assert ours[name].requires_grad == tensor.requires_grad, name
        torch.testing.assert_close(ours[name], tensor, rtol=rtol, atol=atol, msg=lambda text: f"{name}: {text}")  # noqa: B023


def check(module, loss_fn, batch, layout=None, count=2, updates=3, **options):
    """Trains both, on the batch's rows in another order each time. The module itself is the one that PyTorch trains."""
    trainer = Trainer(module, loss_fn, SGD, micro_batches=count, layout=layout or Layout(), **options)
    loop = TorchLoop(module, loss_fn, count)
    for update in range(updates):
        rolled = jax.tree.map(lambda x: np.roll(x, update, 0), batch)  # noqa: B023
        assert float(trainer.step(rolled)["loss"]) == pytest.approx(loop.step(rolled), rel=2e-5, abs=1e-7)
    assert_same_module(trainer.model, module)
    return trainer


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def twin(module):
    return copy.deepcopy(module)
