import jax
import optax
import pytest
from oracle import PlainLoop, assert_close
from zoo import chain, mse, pairs

from ipujax import Trainer
from ipujax._executors import options


def test_a_later_jax_that_drops_an_option_trains_with_a_warning(monkeypatch):
    monkeypatch.setattr(options, "_NEWEST_MEASURED", (0, jax.__version_info__[1] - 1))
    monkeypatch.setitem(options._EVERY_PROGRAM, "xla_dropped_option", True)
    options._is_known.cache_clear()
    trainer, plain = Trainer(chain(2), mse, optax.sgd(0.1)), PlainLoop(chain(2), mse, optax.sgd(0.1))
    with pytest.warns(UserWarning, match="refuses the compiler option") as caught:
        trainer.step(pairs(4))
    assert ["xla_dropped_option" in str(warning.message) for warning in caught] == [True]
    plain.step(pairs(4))
    assert_close(trainer.model, plain.model)
