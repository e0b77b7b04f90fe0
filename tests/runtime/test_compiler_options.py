import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, chain, mse, pairs

from ipujax import Layout, Trainer
from ipujax._runtime import executable


def test_a_later_jax_that_drops_an_option_trains_with_a_warning(monkeypatch):
    monkeypatch.setattr(executable, "_NEWEST_MEASURED", (0, jax.__version_info__[1] - 1))
    monkeypatch.setitem(executable._EVERY_PROGRAM, "xla_dropped_option", True)
    executable._is_known.cache_clear()
    trainer, plain = Trainer(chain(2), mse, optax.sgd(0.1)), PlainLoop(chain(2), mse, optax.sgd(0.1))
    with pytest.warns(UserWarning, match="refuses the compiler option") as caught:
        trainer.step(pairs(4))
    assert ["xla_dropped_option" in str(warning.message) for warning in caught] == [True]
    plain.step(pairs(4))
    assert_close(trainer.model, plain.model)


class Counting(nnx.Module):
    def __init__(self):
        self.net, self.calls = chain(2), nnx.BatchStat(jnp.zeros((), jnp.int32))


def loss_that_reads_a_counter(model, batch):
    model.calls[...] += 1
    return mse(model.net, batch) / model.calls[...].astype(float)


def loss_with_a_loop_in_a_loop(model, batch):
    def outer(carry, _):
        a, b = carry
        return (b, b + 2), jax.lax.scan(lambda c, _: (2 * c + a, None), a, length=2)[0].sum()

    _, sums = jax.lax.scan(outer, (batch[0][0], batch[0][1]), length=2)
    return mse(model.net, batch) * jnp.tanh(sums.sum() / 100)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("loss", [loss_that_reads_a_counter, loss_with_a_loop_in_a_loop])
def test_a_small_loop_reads_its_inputs_before_they_are_overwritten(loss, executor):
    trainer = Trainer(Counting(), loss, optax.sgd(0.1), micro_batches=2, layout=Layout(executor=executor))
    plain = PlainLoop(Counting(), loss, optax.sgd(0.1), micro_batches=2)
    for _ in range(2):
        trainer.step(pairs(8))
        plain.step(pairs(8))
    assert_close(trainer.model, plain.model)
