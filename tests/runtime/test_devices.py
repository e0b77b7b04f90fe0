"""Which devices a layout runs on."""

import jax
import numpy as np
import optax
import pytest
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, chain, mse, pairs

from ipujax import Layout, Trainer
from ipujax._runtime.mpmd.executor import MpmdExecutor

SGD = optax.sgd(0.1, momentum=0.9)


def devices_holding(trainer):
    return [{device.id for device in array.devices()} for array in trainer._store.assembled().weights]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_only_the_given_devices_are_used_and_in_their_order(executor):
    layout = Layout(devices=[jax.devices()[i] for i in (7, 2, 5, 4, 1)], replicas=2, executor=executor)
    trainer, loop = Trainer(chain(2), mse, SGD, micro_batches=2, layout=layout), PlainLoop(chain(2), mse, SGD, 2)
    trainer.step(pairs(4))
    loop.step(pairs(4))
    assert_close(trainer.model, loop.model)
    assert_close(trainer.predict(pairs(3)[0]), loop.model(pairs(3)[0]))
    by_stage = [{7, 5}, {2, 4}] if executor == "mpmd" else [{7, 2, 5, 4}] * 2
    assert devices_holding(trainer)[::2] == by_stage


def test_autoplan_keeps_to_the_given_devices():
    trainer = Trainer(chain(2), mse, SGD, micro_batches=4, layout=Layout(devices=jax.devices()[5:6]))
    layout = trainer.autoplan(pairs(4), show=False)
    assert (layout.devices, layout.replicas, set(layout.device_mapping)) == ((jax.devices()[5],), 1, {0})


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (lambda: 2, "a list of JAX devices"),
        (lambda: [0, 1], "a list of JAX devices"),
        (list, "a list of JAX devices"),
        (lambda: jax.devices()[:1] * 2, "lists a device twice"),
        (lambda: jax.devices()[:1], r"needs 2 devices .* Layout\(devices=...\) has 1"),
    ],
)
def test_bad_devices(devices, message):
    with pytest.raises(ValueError, match=message):
        Trainer(chain(2), mse, SGD, layout=Layout(devices=devices(), split=2))


def test_with_too_few_default_devices_it_runs_on_those_that_configure_made_and_says_so(monkeypatch):
    """The last device stands in for a machine's one GPU."""
    *cpus, gpu = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda backend=None: cpus if backend == "cpu" else [gpu])
    alone = Trainer(chain(2), mse, SGD, micro_batches=2, layout=Layout(split=1))
    spread = alone.with_layout(Layout(split=2, replicas=2))
    alone.step(pairs(4))
    with pytest.warns(UserWarning, match=r"runs on the CPU devices that ipujax\.configure made"):
        spread.step(pairs(4))
    assert (set.union(*devices_holding(alone)), set.union(*devices_holding(spread))) == ({7}, {0, 1, 2, 3})
    assert_close(spread.model, alone.model)


def test_a_layout_that_the_compiler_has_no_room_for_is_shown(monkeypatch):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.\nMany more lines")

    monkeypatch.setattr(MpmdExecutor, "compiled_memory", refuse)
    trainer = Trainer(chain(2), mse, SGD, layout=Layout(executor="mpmd", devices=np.array(jax.devices()[:2])))
    memory = trainer.plan(pairs(2)).memory
    assert not memory.fits
    assert "Ran out of memory in hbm." in " ".join(str(memory).split())
    with pytest.raises(ValueError, match="No layout on 2 device"):
        trainer.autoplan(pairs(2))
