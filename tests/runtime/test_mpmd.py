"""What is particular to the executor in which each device runs its own programs, and the choice of executor."""

import os
import signal
import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from job import everything, make_data, make_trainer
from oracle import PlainLoop, assert_close, assert_same
from zoo import EXECUTORS, Chain, chain, executor_of, mse, pairs

from ipujax import Layout, Trainer, stage
from ipujax._runtime.mpmd.programs import Program

MPMD, SGD = Layout(executor="mpmd"), optax.sgd(0.1)
ADAM = optax.adam(0.01, eps=1e-3)


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("optimizer", "moves_arrays"),
    [
        pytest.param(optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=1e-3)), False, id="clipped"),
        pytest.param(optax.apply_if_finite(optax.MultiSteps(ADAM, 2), 3), False, id="conds"),
        pytest.param(optax.flatten(ADAM), True, id="flatten"),
        slow(optax.adafactor(0.01, min_dim_size_to_factor=8), False, id="adafactor"),
        slow(optax.contrib.muon(0.01, eps=1e-3), False, id="muon"),
        slow(optax.contrib.schedule_free_sgd(0.1), False, id="schedule-free"),
        slow(optax.contrib.prodigy(0.1, eps=1e-3), True, id="prodigy"),
    ],
)
def test_stock_optimizers_are_cut_by_data_flow(optimizer, moves_arrays):
    model = Chain([24, 32], [32, 40], [40, 24])
    trainer, loop = Trainer(model, mse, optimizer, micro_batches=2, layout=MPMD), PlainLoop(model, mse, optimizer, 2)
    for seed in range(4):
        batch = pairs(8, 24, seed)
        assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch), rel=1e-5)
    assert_close((trainer.optimizer_state, nnx.state(trainer.model)), (loop.state, nnx.state(loop.model)))
    flow = executor_of(trainer, batch)._update.function
    transfers = [step for step in flow.steps if step.allocates and not isinstance(step.action, Program)]
    largest = max(flow.placements[array].bytes_per_device for step in transfers for array in step.makes)
    assert moves_arrays or largest < 100


def test_a_decomposition_in_a_rare_branch_stays_in_a_branch_on_its_own_device():
    def update(gradients, count, _=None):
        def whiten(tree):
            return jax.tree.map(lambda g: g * jnp.linalg.eigvalsh(g @ g.T)[-1] if g.ndim == 2 else g, tree)

        return jax.lax.cond(count == 1, whiten, lambda tree: tree, gradients), count + 1

    optimizer = optax.chain(optax.GradientTransformation(lambda _: jnp.int32(0), update), SGD)
    trainer, loop = Trainer(chain(2, 8), mse, optimizer, layout=MPMD), PlainLoop(chain(2, 8), mse, optimizer)
    for _ in range(3):
        assert trainer.step(pairs(4, 8))["loss"] == pytest.approx(loop.step(pairs(4, 8)), rel=1e-5)
    assert_close(trainer.model, loop.model)
    texts = [(p.device, p.compiled.as_text()) for p in executor_of(trainer, pairs(4, 8))._update.function.programs]
    assert sorted(device for device, text in texts if "syevd" in text.partition("ENTRY")[0]) == [0, 1]
    assert not any("syevd" in text.partition("ENTRY")[2] for _, text in texts)


@pytest.mark.thorough
@pytest.mark.parametrize("reduction", ["running_mean", "mean", "sum"])
def test_an_embedding_with_repeated_ids_and_a_tied_output(reduction):
    def loss_fn(table, ids):
        x = table(ids)
        with stage(1):
            x = jnp.tanh(x)
        with stage(2):
            return optax.softmax_cross_entropy_with_integer_labels(table.attend(x), ids[:, ::-1]).mean()

    table, ids = nnx.Embed(50, 4, rngs=nnx.Rngs(0)), np.random.default_rng(0).integers(9, size=(6, 7))
    loop = PlainLoop(table, loss_fn, ADAM, 3, reduction)
    expected = loop.gradients(ids)[0]
    for mapping in ([0, 1, 2], [0, 1, 0]):
        layout = replace(MPMD, device_mapping=mapping)
        trainer = Trainer(table, loss_fn, ADAM, micro_batches=3, reduction=reduction, layout=layout)
        assert_close(trainer.gradients(ids), expected)


def test_a_stage_that_is_skipped_over_does_not_carry_the_value():
    def loss_fn(model, x):
        (first,), (second,), (third,) = model.stages
        wide = first(x)
        narrow = wide[:, :2]
        with stage(1):
            narrow = second(narrow)
        with stage(2):
            return (third(narrow) * wide).mean()

    model, batch = Chain([4, 1000], [2, 2], [2, 1000]), pairs(8)[0]
    trainer = Trainer(model, loss_fn, SGD, micro_batches=2, layout=MPMD)
    assert_close(trainer.gradients(batch), PlainLoop(model, loss_fn, SGD, 2).gradients(batch)[0])
    plan = trainer.plan(batch)
    assert plan.memory.device_peaks[1] < 4 * 1000 * 4 / 4
    assert plan.stages[1].sent_bytes == 4 * 2 * 4


def test_a_line_search_takes_lock_step_and_is_told_why():
    with pytest.raises(ValueError, match=r"searches along a line.*executor='spmd'"):
        Trainer(chain(2), mse, optax.lbfgs(), layout=MPMD)
    trainer = Trainer(nnx.eval_shape(lambda: chain(2, 2048)), mse, optax.lbfgs(memory_size=1))
    assert executor_of(trainer, pairs(8, 2048)).pacing.executor == "spmd"


def with_a_hook(hook):
    """The middle of three stages shows each micro-batch's targets to `hook`."""

    def loss_fn(model, batch):
        x, y = batch
        for index, (layer,) in enumerate(model.stages):
            with stage(index):
                x = layer(x) * (jax.pure_callback(hook, y, y) if index == 1 else 1)
        return (x**2).mean()

    return loss_fn


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_error_in_mid_update_leaves_the_weights_whole_and_no_thread(replicas):
    def refuse_zeros(y):
        if not y.all():
            raise RuntimeError("a zero")
        return y

    options = {"micro_batches": 8, "layout": replace(MPMD, replicas=replicas)}
    trainer = Trainer(chain(3), with_a_hook(refuse_zeros), ADAM, **options)
    loop = PlainLoop(chain(3), with_a_hook(refuse_zeros), ADAM, 8)
    good, bad, threads = pairs(8), pairs(8), set(threading.enumerate())
    bad[1][3] = 0
    for _ in range(2):
        trainer.step(good)
        loop.step(good)
        with pytest.raises(Exception, match="a zero"):
            trainer.step(bad)
    assert_close((nnx.state(trainer.model), trainer.updates), (nnx.state(loop.model), 2))
    assert not [thread for thread in set(threading.enumerate()) - threads if not thread.daemon]


def test_ctrl_c_in_mid_update_lets_that_update_finish():
    calls = []

    def interrupt_once(y):
        calls.append(y)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return y

    trainer = Trainer(chain(3), with_a_hook(interrupt_once), ADAM, micro_batches=8, layout=MPMD)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(pairs(8))
    loop = PlainLoop(chain(3), with_a_hook(lambda y: y), ADAM, 8)
    loop.step(pairs(8))
    assert_close((nnx.state(trainer.model), trainer.updates), (nnx.state(loop.model), 1))


@pytest.mark.thorough
@pytest.mark.parametrize(("first", "second"), [EXECUTORS, EXECUTORS[::-1]])
def test_a_run_saved_under_one_executor_goes_on_under_the_other(tmp_path, first, second):
    whole, resumed = (make_trainer(layout=Layout(split=3, executor=name)) for name in (first, second))
    whole.fit(make_data(), checkpoint_dir=tmp_path)
    whole.fit(make_data())
    resumed.fit(make_data(), epochs=2, checkpoint_dir=tmp_path)
    assert resumed.plan(pairs(16)).executor == second
    assert_close(everything(resumed), everything(whole))


def auto_trainer(**layout):
    return Trainer(chain(2, 256), mse, SGD, micro_batches=2, layout=Layout(**layout))


FEW, MANY = pairs(2, 256), pairs(4096, 256)


@pytest.mark.real_auto
def test_auto_goes_by_the_size_of_the_tasks():
    def chosen(batch, **layout):
        return executor_of(auto_trainer(**layout), batch).pacing.executor

    assert (chosen(FEW), chosen(MANY), chosen(MANY, device_mapping=[0, 0])) == ("spmd", "mpmd", "spmd")


@pytest.mark.thorough
@pytest.mark.real_auto
@pytest.mark.parametrize(("first", "later", "name"), [(FEW, MANY, "spmd"), (MANY, FEW, "mpmd")], ids=["few", "many"])
def test_auto_is_settled_by_the_first_update_also_for_a_resumed_run(tmp_path, first, later, name):
    trainer, resumed = auto_trainer(), auto_trainer()
    trainer.plan(later)
    trainer.evaluate(later)
    trainer.step(first)
    trainer.save(tmp_path / "saved")
    resumed.restore(tmp_path / "saved")
    for each in (trainer, resumed):
        assert each.plan(later).executor == name
        each.step(later)
    assert_same(resumed.model, trainer.model)


def test_the_plan_shows_the_timeline_of_its_executor():
    def timeline(executor):
        layout = Layout(schedule="1f1b", executor=executor)
        return Trainer(chain(3), mse, SGD, micro_batches=6, layout=layout).plan(pairs(6)).timeline

    lock_step, own = map(timeline, EXECUTORS)
    assert own.time == own.ideal_time == lock_step.ideal_time < lock_step.time
    assert "waiting only for its inputs" in str(own)


def test_an_unknown_executor_is_refused():
    with pytest.raises(ValueError, match=r"executor.*mpmd"):
        Layout(executor="threads")
