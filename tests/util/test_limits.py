"""Absurd sizes are refused at once, and name the limit."""

import sys

import pytest
from zoo import run_python

CALLS = """
ipujax.configure(ipus=HUGE)
Layout(split=HUGE)
Layout(replicas=HUGE)
scalar_trainer(just_w, micro_batches=4096, layout=Layout(replicas=4096, split=2))
Layout(device_mapping=[0, HUGE])
Layout(device_mapping=range(HUGE))
Layout(split=["a"] * 5000)
ipujax.stage(HUGE).__enter__()
Layout().timeline(stages=2, micro_batches=HUGE)
Layout().timeline(stages=HUGE, micro_batches=2)
Layout(schedule="1f1b").timeline(stages=4096, micro_batches=4096)
trainer.fit(endless, prefetch=HUGE)
trainer.fit(endless, updates_per_execution=HUGE)
scalar_trainer(just_w, micro_batches=HUGE).plan(jax.ShapeDtypeStruct((HUGE,), "f4"))
""".strip().splitlines()

SCRIPT = """
import itertools, resource, sys, jax, ipujax
from ipujax import Layout
from zoo import column, just_w, scalar_trainer
HUGE, trainer, endless = 10**9, scalar_trainer(just_w), itertools.repeat(column(0))
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, resource.RLIM_INFINITY))
for call in sys.argv[1:]:
    try:
        eval(call)
    except ValueError as error:
        print(error)
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of pages")
def test_each_is_refused_without_taking_memory():
    lines = run_python("-c", SCRIPT, *CALLS, timeout=120).splitlines()
    assert [call for call, line in zip(CALLS, lines, strict=True) if "at most" not in line] == []
