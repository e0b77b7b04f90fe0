import itertools
import json
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

from ipujax.data import Batches, DataError


def take(iterator, count=None):
    return [batch.tolist() for batch in itertools.islice(iterator, count)]


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (6, 3), (7, 3), (2, 5)])
def test_a_pass_equals_slicing(rows, size):
    batches = Batches(np.arange(rows), size)
    expected = [list(range(rows))[start : start + size] for start in range(0, rows, size)]
    assert take(batches) == take(batches) == expected
    assert len(batches) == len(expected)


def test_leaves_keep_their_structure_dtype_and_alignment():
    x = np.arange(20, dtype=np.float16).reshape(10, 2)
    for batch in Batches({"x": x, "more": (jnp.arange(10), None)}, 4, shuffle=True):
        ids, nothing = batch["more"]
        assert nothing is None
        assert type(ids) is np.ndarray
        np.testing.assert_array_equal(batch["x"], x[ids], strict=True)


def test_changing_a_batch_leaves_the_data_alone():
    x = np.arange(4)
    next(iter(Batches(x, 4)))[:] = -1
    assert x.tolist() == [0, 1, 2, 3]


def test_each_pass_is_a_permutation_chosen_by_seed_and_number():
    def make(seed):
        return Batches(np.arange(30), 7, shuffle=True, seed=seed)

    batches = make(1)
    passes = [take(batches) for _ in range(3)]
    assert [take(make(1).epoch(n)) for n in (2, 1, 0)] == passes[::-1]
    orders = {tuple(np.concatenate(list(make(seed).epoch(n)))) for seed in range(3) for n in range(3)}
    assert len(orders) == 9
    assert all(sorted(order) == list(range(30)) for order in orders)


def test_the_order_never_changes():
    # Saved positions depend on it.
    assert take(Batches(np.arange(8), 8, shuffle=True, seed=1).epoch(2)) == [[0, 3, 1, 2, 5, 4, 6, 7]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("size", [1, 3, 5, 12])
@pytest.mark.parametrize("first", [0, 4])
def test_repeat_joins_the_passes_in_full_batches(shuffle, size, first):
    single = Batches(np.arange(5), 5, shuffle=shuffle)
    joined = np.concatenate([next(single.epoch(first + n)) for n in range(size * 2)])
    endless = Batches(np.arange(5), size, shuffle=shuffle, repeat=True)
    assert take(endless.epoch(first), 10) == joined.reshape(10, size).tolist()


def test_an_endless_stream_has_no_length():
    batches = Batches(np.arange(5), 2, repeat=True)
    assert batches
    assert repr(batches) == "Batches(rows=5, batch_size=2, shuffle=False, seed=0, repeat=True)"
    with pytest.raises(TypeError, match="endless"):
        len(batches)


@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize("consumed", range(8))
def test_resuming_gives_the_remaining_batches(repeat, consumed):
    def make():
        return Batches(np.arange(10), np.int64(4), shuffle=True, seed=np.int64(3), repeat=repeat)

    original = make().epoch(2)
    take(original, consumed)
    resumed = iter(make())
    next(resumed)
    resumed.set_state(json.loads(json.dumps(original.get_state())))
    assert take(resumed, 9) == take(make().epoch(2), consumed + 9)[consumed:]


def test_resuming_does_not_replay():
    batches = Batches(np.arange(10), 4, shuffle=True, repeat=True)
    resumed = iter(batches)
    resumed.set_state(batches.epoch(10**15).get_state())
    assert take(resumed, 5) == take(batches.epoch(10**15), 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arrays": np.arange(9)}, r"rows=9 \(now 10\)"),
        ({"batch_size": 3}, r"batch_size=3 \(now 4\)"),
        ({"seed": 1}, r"seed=1 \(now 0\)"),
        ({"shuffle": False}, r"shuffle=False \(now True\)"),
        ({"repeat": True}, r"repeat=True \(now False\)"),
    ],
)
def test_the_state_of_other_batches_is_refused(change, message):
    options = {"arrays": np.arange(10), "batch_size": 4, "shuffle": True}
    with pytest.raises(ValueError, match=message):
        iter(Batches(**options)).set_state(iter(Batches(**options | change)).get_state())


def test_a_damaged_state_is_refused_and_changes_nothing():
    iterator = iter(Batches(np.arange(10), 4, repeat=True))
    state = iterator.get_state()
    for other in (None, {}, {"next_index": 3}):
        with pytest.raises(DataError, match="not the state of a Batches iterator"):
            iterator.set_state(other)
    for change in ({"row": 10}, {"row": -1}, {"epoch": "1"}):
        with pytest.raises(DataError, match="position is damaged"):
            iterator.set_state(state | change)
    assert iterator.get_state() == state


def test_a_memory_map_is_not_loaded(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(1000, 50_000))
    tracemalloc.start()
    try:
        batch = next(iter(Batches(rows, 2, shuffle=True)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert type(batch) is np.ndarray
    assert peak < rows.nbytes / 10


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "holds no array"),
        ({"x": np.ones(2), "y": "text"}, r"arrays\['y'\] is of type str, not an array"),
        ([1, 2], r"arrays\[0\] is of type int.*np.asarray"),
        ((np.ones(2), np.float32(1)), r"arrays\[1\] is 0-d"),
        ({"x": np.ones((0, 3))}, r"arrays\['x'\] is empty"),
        ((np.ones(2), np.ones(3)), r"arrays\[1\] has 3 rows but arrays\[0\] has 2"),
    ],
)
def test_a_bad_leaf_is_named(arrays, message):
    with pytest.raises(DataError, match=message):
        Batches(arrays, 2)


def test_bad_options_are_named():
    x = np.ones(4)
    with pytest.raises(ValueError, match="batch_size must be at least 1, got 0"):
        Batches(x, 0)
    with pytest.raises(TypeError, match="batch_size must be a whole number"):
        Batches(x, 2.0)
    with pytest.raises(ValueError, match="seed must be at least 0"):
        Batches(x, 2, shuffle=True, seed=-1)
    with pytest.raises(ValueError, match="seed=1 has no effect without shuffling"):
        Batches(x, 2, seed=1)
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        Batches(x, 2).epoch(-1)
