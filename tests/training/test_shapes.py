"""Batches of many shapes: each is compiled, and only the programs that were used last are kept."""

import sys

import numpy as np
import pytest
from zoo import run_python, scalar_trainer

from ipujax._planning.planner import Planner


@pytest.fixture
def built(monkeypatch):
    """The length of the batch for which each executor is built. Only three of a kind are kept."""
    lengths, build = [], Planner.build
    monkeypatch.setattr("ipujax._training.runner._MOST_EXECUTORS", 3)
    monkeypatch.setattr(
        Planner, "build", lambda self, *rest: lengths.append(self.traced.shapes.batch[0].size) or build(self, *rest)
    )
    return lengths


def summing():
    return scalar_trainer(lambda model, x: model["w"] * x.sum())


@pytest.mark.parametrize("method", ["step", "evaluate"])
def test_the_shape_that_was_used_longest_ago_is_dropped_with_one_warning(built, method):
    trainer, lengths = summing(), [1, 2, 3, 1, 4, 1, 3, 2]
    with pytest.warns(UserWarning, match="over 3 shapes.*Pad the batches to a few lengths") as warned:
        [getattr(trainer, method)(np.ones((1, length), "f4")) for length in lengths]
    assert (built, len(warned)) == ([1, 2, 3, 4, 2], 1)
    assert trainer.model["w"] == (-sum(lengths) if method == "step" else 0)


@pytest.mark.filterwarnings("error")
def test_a_new_function_for_each_prediction_is_no_new_shape(built):
    trainer = summing()
    assert [trainer.predict(np.ones(1, "f4"), lambda _, x, i=i: x * i).item() for i in range(4)] == [0, 1, 2, 3]


def test_fewer_are_kept_when_memory_maps_run_short(built, monkeypatch):
    monkeypatch.setattr("ipujax._training.runner._MOST_EXECUTORS", 24)
    monkeypatch.setattr("ipujax._training.runner.share_of_maps_in_use", lambda: 0.7)
    trainer = summing()
    with pytest.warns(UserWarning, match="Pad the batches"):
        [trainer.step(np.ones((1, length), "f4")) for length in [1, 2, 3, 4, 1]]
    assert built == [1, 2, 3, 4, 1]


SCRIPT = """
import gc, resource, sys, warnings, jax, numpy as np, optax, ipujax
from pathlib import Path
ipujax.configure(ipus=2)
gc.freeze()
executor, stages, shapes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
compiling = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiling.append(event))

def loss_fn(model, x):
    return (x[..., None] * model["a"] @ model["b"]).mean()

layout = ipujax.Layout(split=stages, executor=executor)
trainer = ipujax.Trainer({"a": np.ones((1, 1, 2)), "b": np.ones((2, 2))}, loss_fn, optax.sgd(0.1), layout=layout)
for again in range(2):
    compiling.clear()
    for length in range(1, 13):
        trainer.step(np.ones((1, length), "f4"))
print(len(compiling))
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for length in range(13, shapes + 1):
        trainer.step(np.ones((1, length), "f4"))
        if length in (14, 24, 60, shapes):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(Path("/proc/self/maps").read_text().count("\\n"), pages * resource.getpagesize())
print(len(warned))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's maps")
@pytest.mark.parametrize(("executor", "stages", "shapes"), [("spmd", 1, 300), ("mpmd", 2, 100)])
def test_over_many_shapes_the_maps_and_the_memory_level_off(executor, stages, shapes):
    compiled_again, *sizes, warnings = run_python("-c", SCRIPT, executor, stages, shapes).splitlines()
    assert (compiled_again, warnings) == ("0", "1")
    # 24 shapes are kept, and the allocators' threads have settled by the 60th.
    filling, full, settled, last = np.array([line.split() for line in sizes], int)
    maps, memory = ((last - settled) / (shapes - 60)) / ((full - filling) / 10)  # a shape's cost now, against at first
    assert maps < 0.05
    assert memory < 0.3
