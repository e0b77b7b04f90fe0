"""Schedules that users write."""

from itertools import count

import optax
import pytest
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, Noisy, chain, mse, pairs, random_schedule

from ipujax import Layout, Trainer, schedules
from ipujax.schedules import Task
from ipujax.schedules._lookup import BUILT_IN

SGD = optax.sgd(0.1)


def last_in_first_out(mapping, micro_batches):
    """Pairs of micro-batches go back in the opposite order, so the second's slot is free before the first's."""
    orders = [[] for _ in mapping]
    for stage, device in enumerate(mapping):
        orders[device].append(Task("F", stage, 0))
        for m in range(1, micro_batches):
            orders[device] += [Task("F", stage, m), Task("B", stage, m)]
        orders[device].append(Task("B", stage, 0))
    return orders


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "schedule", [last_in_first_out, random_schedule(1, splits=True, forwards_in_order=False)], ids=["lifo", "random"]
)
def test_tasks_in_any_order_give_the_plain_loops_gradients(executor, schedule):
    layout, batch = Layout(split=3, schedule=schedule, executor=executor), pairs(10)
    trainer, loop = Trainer(Noisy(), mse, SGD, micro_batches=5, layout=layout), PlainLoop(Noisy(), mse, SGD, 5)
    assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch))
    assert_close(trainer.model, loop.model)
    assert trainer.predict(batch[0]).shape == (10, 4)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_written_schedule_has_a_timeline_and_its_own_stash(executor):
    timeline = Layout(schedule=last_in_first_out, executor=executor).timeline(stages=2, micro_batches=6)
    assert timeline.stash_slots == [2, 2]
    assert str(timeline).startswith("last_in_first_out()")


def test_a_built_in_function_is_the_same_as_its_name():
    named, given = (Layout(schedule=own).timeline(stages=3, micro_batches=4) for own in ("grouped", schedules.grouped))
    assert str(named) == str(given)


def orders(*texts):
    """From words such as "F01": the kind, the stage and the micro-batch."""
    return [[Task(word[0], int(word[1]), int(word[2])) for word in text.split()] for text in texts]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (orders("F00 B00", "F10"), "lacks the B task of stage 1 for micro-batch 0"),
        (orders("F00 B00 W00", "F10 B10"), "lacks the W task of stage 1 for micro-batch 0"),
        (orders("F00 F00 B00", "F10 B10"), "F task of stage 0 for micro-batch 0 occurs twice"),
        (orders("F00 F01 B00", "F10 B10"), "micro-batch 1 is no task of this pipeline"),
        (orders("F00 F10 B00", "B10"), "gives the F task of stage 1 for micro-batch 0 to device 0"),
        (orders("F00 B00", "B10 F10"), "deadlocks.*B task of stage 1 for micro-batch 0"),
        (orders("F00 B00", "F10 X10"), "kind='X'.*is no task"),
        (orders("F00 B00 F10 B10"), "for each of the 2 device"),
        (None, "returned None"),
        ([(Task("F", 0, m) for m in count()), []], "is no task of this pipeline"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused_before_compiling(returned, message, executor, monkeypatch):
    trainer = Trainer(chain(2), mse, SGD, layout=Layout(schedule=lambda *_: returned, executor=executor))
    monkeypatch.setattr("jax.stages.Lowered.compile", lambda *_: pytest.fail("compiled"))
    with pytest.raises(ValueError, match=message):
        trainer.step(pairs(2))


def test_forward_tasks_that_change_running_state_must_keep_their_order():
    layout = Layout(split=1, schedule=lambda *_: orders("F01 B01 F00 B00"))
    with pytest.raises(ValueError, match=r"F task of stage 0 for micro-batch 1 before.*norm/mean"):
        Trainer(Noisy(norm=True), mse, SGD, micro_batches=2, layout=layout).step(pairs(4))


@pytest.mark.parametrize("schedule", [[[Task("F", 0, 0)]], lambda micro_batches: [], None])
def test_what_is_no_schedule_is_refused_at_once(schedule):
    with pytest.raises(ValueError, match=r"function of \(mapping, micro_batches\)"):
        Layout(schedule=schedule)


@pytest.mark.parametrize("mapping", [(0, 1), (1, 0), (0, 0), (0, 1, 2), (0, 1, 1), (0, 1, 1, 0), (0, 1, 0, 1)], ids=str)
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_orders_decide_the_ticks_and_the_name_does_not(name, mapping):
    def timeline(schedule):
        return Layout(schedule=schedule, device_mapping=mapping).timeline(micro_batches=8)

    named, written = timeline(name), timeline(lambda *given: BUILT_IN[name](*given))
    if name == "interleaved" and len(mapping) == len(set(mapping)):  # its formula has the orders of 1F1B, in more steps
        named = timeline("1f1b")
    assert written.ticks == named.ticks
    assert written.stash_slots == named.stash_slots


def test_a_lambda_with_the_orders_of_1f1b_trains_in_ten_ticks():
    layout, batch = Layout(schedule=lambda *given: schedules.one_f_one_b(*given), executor="spmd"), pairs(8)
    trainer, loop = Trainer(chain(2), mse, SGD, micro_batches=8, layout=layout), PlainLoop(chain(2), mse, SGD, 8)
    assert trainer.plan(batch).timeline.ticks == 10
    assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch))
    assert_close(trainer.model, loop.model)
