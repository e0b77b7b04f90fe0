"""One rival in a process of its own, which runs only when it is told to."""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple

from benchmarks._work import WORKS, Step

CHECKED_UPDATES = 3


class Rival(NamedTuple):
    """`benchmarks._rivals.with_<library>` starts with `setup`, and builds it with `options`."""

    name: str
    library: str
    options: Mapping[str, object]
    setup: Mapping[str, object] | None = None
    environment: Mapping[str, str] | None = None


class Start(NamedTuple):
    seconds: float  # from building the model to the end of its first update
    peak_bytes: int  # the growth by the end of the checked updates


class Worker:
    """Its compilation caches on disk start empty. JAX's is only written if there is to be a `second_run`.

    Attributes:
        seconds: For one update, in each round so far.
        first_seconds: From building the model to the end of its first update, so mostly compilation.
        imported_bytes: The process's peak before it builds the model.
        losses, peak_bytes, temporary_bytes: Known after `finish`. The peak is its growth in this one process.
        second_run: Known after `finish`, if asked for: the start of a new process, on the caches that this one filled.
    """

    def __init__(self, python: str, work: str, rival: Rival, second_run: bool = False) -> None:
        self.rival, self.seconds = rival, list[float]()
        self.second_run: Start | None = None
        self._command = [python, "-m", "benchmarks._worker", json.dumps([work, *rival])]
        self._caches, self._runs_twice = TemporaryDirectory(), second_run
        self.first_seconds = self._start().seconds

    def _start(self) -> Start:
        environment = {
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": str(self._runs_twice),
            "JAX_COMPILATION_CACHE_DIR": f"{self._caches.name}/jax",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "TORCHINDUCTOR_CACHE_DIR": f"{self._caches.name}/inductor",
            "TMPDIR": self._caches.name,  # inductor keeps its precompiled headers there, whatever its cache folder
        }
        self._log = TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            self._command,
            cwd=Path(__file__).parents[1],
            env={**os.environ, **environment, **(self.rival.environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.version, self.flops, self.imported_bytes, *start = self._ask(None)
        return Start(*start)

    def _stop(self) -> None:
        self._process.communicate()
        self._log.close()

    def _ask(self, question: float | None) -> Any:
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        print(json.dumps(question), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self.rival.name} failed:\n{self._log.read()[-3000:]}")
        return json.loads(line)

    def take_turn(self, seconds: float) -> None:
        self.seconds.append(self._ask(seconds))

    def finish(self) -> None:
        self.losses, self.peak_bytes, self.temporary_bytes = self._ask(0)
        self._stop()
        if self._runs_twice:
            self.second_run = self._start()
            self._stop()
        self._caches.cleanup()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _close(step: Step) -> None:
    if hasattr(step, "close"):
        step.close()


def _serve(name: str, rival: Rival, answer: Callable[[object], None]) -> None:
    library = importlib.import_module(f"benchmarks._rivals.with_{rival.library}")
    library.start(**rival.setup or {})
    work = WORKS[name]()
    build, before, start = getattr(library, work.model), _peak_bytes(), time.perf_counter()
    step = build(work, **rival.options)
    losses = [float(step())]
    first_seconds = time.perf_counter() - start
    losses += [float(step()) for _ in range(CHECKED_UPDATES - 1)]
    package = "jax" if rival.library.startswith(("ipujax", "flax")) else rival.library
    input()
    answer([f"{package} {version(package)}", work.flops, before, first_seconds, _peak_bytes() - before])

    while (question := sys.stdin.readline()) and (seconds := json.loads(question)):
        start, updates = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < seconds or not updates:
            float(step())  # like a loop that logs, it waits for every loss
            updates += 1
        answer(spent / updates)

    if not question:  # a second run is only asked to start
        _close(step)
        return
    memory = [_peak_bytes() - before, step.temporary_bytes() if hasattr(step, "temporary_bytes") else None]
    if work.dropout:  # no two libraries draw the same masks
        _close(step)
        step = build(replace(work, dropout=0.0), **rival.options)
        losses = [float(step()) for _ in range(CHECKED_UPDATES)]
    _close(step)
    answer([losses, *memory])


if __name__ == "__main__":
    # Libraries print as they please, so the answers get a channel of their own.
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        work_name, *fields = json.loads(sys.argv[1])
        _serve(work_name, Rival(*fields), lambda value: print(json.dumps(value), file=channel, flush=True))
