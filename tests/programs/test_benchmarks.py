"""The benchmark's harness, with no peer but Flax. Nothing here depends on a time."""

from types import SimpleNamespace

import pytest
from zoo import STOCK_COMPILER, run_python

from benchmarks import peers


@pytest.mark.slow
@pytest.mark.parametrize("work", ["small_step", "fashion_float32", "imdb"])
def test_ipujax_and_hand_written_flax_compute_the_same_losses(work):
    table = run_python("-m", "benchmarks.peers", work, "--rounds=1", "--without", "torch", "keras", env=STOCK_COMPILER)
    gaps = {row[:28].strip(): float(row.split()[-1]) for row in table.splitlines()[3:]}
    assert list(gaps) == [rival.name for rival in peers.RIVALS[work] if rival.library in ("ipujax", "flax")]
    assert max(gaps.values()) < 1e-3


@pytest.mark.slow
def test_seven_billion_weights_are_planned_within_four_gibibytes():
    out = run_python("-m", "benchmarks.large_plan", env=STOCK_COMPILER)
    weights, _, peak = (int(line.split()[-1]) for line in out.splitlines()[-3:])
    assert weights == 6_738_415_616  # as published for Llama 2
    assert peak < 4096


@pytest.mark.parametrize(
    ("losses", "gap"),
    [([10, 9.99, 9.98], 0), ([10, 9.995, 9.99], 0.5), ([11, 10.99, 10.98], 0.1)],
    ids=["same", "half the gradient", "another model"],
)
def test_a_peer_that_learns_otherwise_shows_even_if_its_losses_are_near(losses, gap):
    base = SimpleNamespace(losses=[10, 9.99, 9.98])
    assert peers.loss_gap(SimpleNamespace(losses=losses), base) == pytest.approx(gap)
