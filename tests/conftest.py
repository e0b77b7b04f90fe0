import os
import signal
import tempfile

import jax
import pytest

import ipujax

ipujax.configure(ipus=8)
# Compiling dominates these tests. This skips only LLVM's passes, so buffers and memory stay as they are.
jax.config.update("jax_disable_most_optimizations", True)
# A suite started in the background inherits an ignored Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--prefer-mpmd", action="store_true", help="executor='auto' takes mpmd however small the tasks")


@pytest.fixture(autouse=True)
def preferred_executor(request, monkeypatch):
    """The tests' models are so small that they would otherwise all run in lock-step."""
    if request.config.getoption("--prefer-mpmd") and not request.node.get_closest_marker("real_auto"):
        monkeypatch.setattr(
            "ipujax._planning.planner.choose_executor", lambda outline, *_: "spmd" if outline.searches_line else "mpmd"
        )


@pytest.fixture(autouse=True, scope="session")
def private_compilation_cache():
    """Programs that the tests start share one cache, and leave the user's alone."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("IPUJAX_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped, but IPUJAX_NO_SKIPS is set: {report.longrepr[2]}"
    return report
