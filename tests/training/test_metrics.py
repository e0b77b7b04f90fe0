"""Metrics that are no means, and outputs for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_close, assert_same
from zoo import EXECUTORS, column, scalar_trainer

from ipujax import Layout, Trainer, stage
from ipujax.callbacks import CSVLogger
from ipujax.metrics import Max, Min, Rows, Sum

both_executors = pytest.mark.parametrize("executor", EXECUTORS)


def loss_fn(model, x):
    with stage(0):
        early = {"max": Max(x.max()), "rows": Rows(x), "any": Max((x > 9).any())}
    with stage(1):
        classes = jax.nn.one_hot(x.astype(int) % 2, 2, dtype=int).sum(0)
        late = {"above": Sum((x > 1).sum()), "min": Min(x.min()), "odd": Rows(x % 2 == 1), "classes": Sum(classes)}
        return model["w"] * 0 + x.mean(), early | late


def expected_of(x):
    figures = {"loss": x.mean(), "max": x.max(), "min": x.min(), "above": (x > 1).sum(), "any": int((x > 9).any())}
    return figures | {"classes": np.bincount(x.astype(int) % 2, minlength=2), "rows": x, "odd": x % 2 == 1}


@both_executors
@pytest.mark.parametrize(("replicas", "count", "x"), [(1, 2, column(1, 2, 3, 10)), (2, 4, column(*range(3, 11)))])
def test_over_an_update_and_an_evaluation(executor, replicas, count, x):
    trainer = scalar_trainer(loss_fn, micro_batches=count, layout=Layout(replicas=replicas, executor=executor))
    logs, expected = trainer.step(x), expected_of(x)
    assert_close({name: logs[name] for name in expected}, expected)
    assert logs["odd"].dtype == bool
    batches = [x, column(7, 0, 5)]
    assert_close(trainer.evaluate(batches), expected_of(np.concatenate(batches)))


def test_over_an_epoch_that_is_resumed_and_without_the_rows(tmp_path, capsys):
    batches = [column(1, 2, 3, 10), column(0, 4, 4, 5), column(2, 2, 2, 2)]
    options = {"validation": batches[:1], "checkpoint_dir": tmp_path / "run", "updates_per_execution": 2}
    scalar_trainer(loss_fn, micro_batches=2).fit(batches, max_updates=2, **options)
    with pytest.warns(UserWarning, match="skipped forward"):
        history = scalar_trainer(loss_fn, micro_batches=2).fit(
            batches, callbacks=CSVLogger(tmp_path / "log"), **options
        )
    expected = expected_of(np.concatenate(batches)) | {f"val_{k}": v for k, v in expected_of(batches[0]).items()}
    expected = {name: value for name, value in expected.items() if not name.endswith(("rows", "odd"))}
    assert_close({name: values[0] for name, values in history.items()}, expected)
    assert "rows" not in [*history.per_update, *(tmp_path / "log").read_text().split(",")]
    assert "  above 10  " in capsys.readouterr().out


def test_a_count_past_32_bits_is_exact():
    trainer = scalar_trainer(lambda m, x: (m["w"], {"count": Sum(2**30 + 1)}))
    assert trainer.fit([column(0)] * 5)["count"] == [5 * (2**30 + 1)]
    assert trainer.evaluate([column(0)] * 5)["count"] == 5 * (2**30 + 1)


@pytest.mark.parametrize(("metric", "message"), [(Rows(1.0), "one value for each"), (Sum("a"), "must be an array")])
def test_bad_metrics(metric, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scalar_trainer(lambda m, x: (m["w"], {"bad": metric})).step(column(0))


@both_executors
def test_a_sown_value_is_a_metric(executor):
    class Sowing(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.float32(2))

        def __call__(self, x):
            with stage(0):
                self.sow(nnx.Intermediate, "hidden", x * self.w)
            with stage(1):
                return x * self.w**2

    def sown(model, x):
        output, captured = nnx.capture(model, nnx.Intermediate)(x)
        return output.mean(), {"hidden": Rows(captured["hidden"][0])}

    trainer = Trainer(Sowing(), sown, optax.sgd(0.0), micro_batches=2, layout=Layout(executor=executor))
    assert list(trainer.step(column(1, 2, 3, 4))["hidden"]) == [2, 4, 6, 8]


def test_rows_that_cannot_be_joined_are_refused_at_the_first_batch_that_differs():
    trainer = scalar_trainer(lambda m, x: (m["w"], {"rows": Rows(x)}))
    for run in (lambda batches: trainer.predict(batches, lambda m, x: x), trainer.evaluate):
        batches = iter([np.zeros((2, 3)), np.zeros((2, 5)), np.zeros((2, 3))])
        with pytest.raises(ValueError, match=r"first 2 have shape .*\(3,\).* next has .*\(5,\).*Pad"):
            run(batches)
        assert len(list(batches)) == 1


@both_executors
def test_predict_draws_from_the_key_that_it_is_given(executor):
    def sample(model, x, key):
        return jax.random.uniform(key, x.shape)

    x, key = np.zeros(6, "f4"), jax.random.key(1)
    trainer = scalar_trainer(lambda m, x, key: m["w"], micro_batches=2, layout=Layout(replicas=2, executor=executor))
    plain, first, second = (trainer.predict(x, sample, key=k, batch_size=2) for k in (None, key, jax.random.PRNGKey(2)))
    assert len({*plain, *first, *second}) == 18
    assert_same(trainer.predict(x, sample, batch_size=2), plain)
    trainer.step(x)
    assert_same(trainer.with_layout(Layout()).predict(x, sample, key=key, batch_size=2), first)
    with pytest.raises(ValueError, match="no parameter named key"):
        trainer.predict(x, lambda model, x: x, key=key)
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        trainer.predict(x, sample, key=3)
