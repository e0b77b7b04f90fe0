import gc
import os
import signal
import tempfile

import jax
import optax
import pytest
from oracle import promoting

import ipujax
from ipujax._runtime.state.optimizer import as_optimizer

# Compiling dominates these tests, so they use XLA's quickest code generator. Programs that they start inherit it,
# unless they ask for `zoo.STOCK_COMPILER`. Later versions of XLA have one generator, and refuse its flag.
QUICK_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    QUICK_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*QUICK_FLAGS, os.environ.get("XLA_FLAGS", "")]).strip()
os.environ["KERAS_BACKEND"] = "jax"
ipujax.configure(ipus=8)
# This skips only LLVM's passes, so buffers and memory stay as they are.
jax.config.update("jax_disable_most_optimizations", True)
# A suite started in the background inherits an ignored Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--prefer-mpmd", action="store_true", help="executor='auto' takes mpmd however small the tasks")


def pytest_configure(config):
    """The tests share one compilation cache, and the programs that they start, and may kill, another.

    Workers inherit the folder, and several runs can be given the same one. The user's own cache is left alone.
    """
    if not os.environ.get("IPUJAX_TEST_CACHE"):
        temporary = tempfile.TemporaryDirectory()
        config.add_cleanup(temporary.cleanup)
        os.environ["IPUJAX_TEST_CACHE"] = temporary.name
    folder = os.path.abspath(os.environ["IPUJAX_TEST_CACHE"])
    jax.config.update("jax_compilation_cache_dir", f"{folder}/tests")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/programs"
    os.environ["KERAS_HOME"] = f"{folder}/keras"  # importing Keras writes its settings there


def pytest_collection_finish():
    """Tracing makes millions of short-lived objects. This keeps the collector from scanning the modules for each."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def set_promotion(of_types, of_ranks):
    jax.config.update("jax_numpy_dtype_promotion", of_types)
    jax.config.update("jax_numpy_rank_promotion", of_ranks)


@pytest.fixture(autouse=True)
def only_marked_tests_may_promote(request):
    """Set for the process, since programs are also traced in other threads."""
    if not request.node.get_closest_marker("promotes"):
        set_promotion("strict", "raise")
    yield
    set_promotion("standard", "allow")


@pytest.fixture(autouse=True, scope="session")
def optimizers_may_promote():
    """Optax relies on it. Ours are tested strictly by themselves."""

    def as_promoting_optimizer(optimizer):
        return optax.GradientTransformationExtraArgs(*map(promoting(), as_optimizer(optimizer)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ipujax._training.computation.as_optimizer", as_promoting_optimizer)
        yield


@pytest.fixture(autouse=True)
def preferred_executor(request, monkeypatch):
    """The tests' models are so small that they would otherwise all run in lock-step."""
    if request.config.getoption("--prefer-mpmd") and not request.node.get_closest_marker("real_auto"):
        monkeypatch.setattr(
            "ipujax._planning.planner.choose_executor", lambda outline, *_: "spmd" if outline.searches_line else "mpmd"
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("IPUJAX_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped, but IPUJAX_NO_SKIPS is set: {report.longrepr[2]}"
    return report
