"""Checkpoints of a run: the state and the position together, by name or numbered in a folder."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from ipujax._planning.layout import Layout
from ipujax._runtime.state.arrays import StateArray
from ipujax._runtime.state.hyperparameters import Plain, differing
from ipujax._training.checkpoints import folders
from ipujax._training.checkpoints.checkpoint import StateFiles
from ipujax._training.checkpoints.manifest import Json, is_checkpoint, read_manifest
from ipujax._training.checkpoints.reader import CheckpointReader
from ipujax._training.checkpoints.writer import CheckpointWriter, Contents
from ipujax._training.fit.position import FitCall, Position
from ipujax._training.fit.renaming import under_own_names
from ipujax._training.runner import Runner
from ipujax._util.callers_mesh import outside_any_mesh
from ipujax._util.hosts import failing_together, from_each, in_any_process, is_first, say
from ipujax._util.signals import STOPPING, deferring
from ipujax.schedules._lookup import name_of

if TYPE_CHECKING:
    from ipujax._training.trainer import Trainer


class KeptModel:
    """A trainer's model and its average at some update, for a callback to go back to.

    It is a copy on the devices. From `on_update` or `on_epoch` of a `fit` with a `checkpoint_dir`, that update's
    checkpoint is also spared from pruning. It has the model as the update's hooks leave it, and serves when there is
    no copy. To survive resuming, put `update` in the callback's state, and make `KeptModel(update)` from it again.

    Example:
        >>> best = ipujax.callbacks.KeptModel()
        >>> best.keep(trainer)  # outside fit, no checkpoint has it
        False
        >>> logs = trainer.step(batch)
        >>> best.restore(trainer), best.update, trainer.model.first.kernel.item()
        (True, 0, 1.0)
    """

    def __init__(self, update: int | None = None) -> None:
        self.update = update
        self._copies: Mapping[int, StateArray] | None = None

    @outside_any_mesh
    def keep(self, trainer: "Trainer", *, copy: bool = True) -> bool:
        """Keeps the present model in place of the earlier one. It returns whether a checkpoint will have it.

        `copy=False` saves the memory of a copy, so that only such a checkpoint can keep it.
        """
        store, hooks = trainer._store, trainer._position.hooks
        is_saved = hooks is not None and hooks.keep(store.updates, instead_of=self.update)
        positions = jax.tree.leaves((store.positions.model, store.positions.ema))
        self._copies = None  # so that there are never two
        self.update, self._copies = store.updates, store.copies(positions) if copy else None
        return is_saved

    @outside_any_mesh
    def restore(self, trainer: "Trainer") -> bool:
        """Puts it back into the same trainer. False if nothing is kept any more.

        The optimizer's state and the counts stay. A checkpoint is found only while a `fit` uses its folder.
        """
        store = trainer._store
        if self.update is None or (self._copies is None and self.update == store.updates):
            return self.update is not None
        with deferring(*STOPPING):
            if self._copies is None:
                return trainer._checkpoints.go_back_to(self.update)
            store.replace(self._copies)
            self._copies = store.copies(self._copies)  # the next update uses up the ones that the store has taken
        return True


class RunCheckpoints:
    """Saves and restores a trainer's run: its arrays, its position, its hyperparameters and its executor.

    `StateFiles` knows only the arrays. This class keeps the rest in step with them, so that all come from one moment.
    It also looks after the folder of numbered checkpoints while a call of `fit` uses one: it locks the folder, resumes
    from it if it is ahead of the trainer, and prunes it.
    """

    def __init__(self, runner: Runner, position: Position) -> None:
        self._files = StateFiles(runner.computation, runner.store)
        self._runner, self._store, self._position, self.writer = runner, runner.store, position, CheckpointWriter()
        self._directory: Path | None = None  # while a call of `fit` uses one
        self._as_restored: tuple[int, int] | None = None

    def save(self, path: Path, frozen: bool) -> None:
        if self.may_write(path):
            self.writer.write(path.resolve(), self._contents(frozen, snapshot=False))

    def may_write(self, path: Path) -> bool:
        """Between skipped calls of `fit` the weights are a later call's, and must not replace the earlier ones."""
        if not self._position.has_calls_to_replay:
            return True
        exists = in_any_process(path.exists())
        warnings.warn(
            f"The trainer holds the weights of a later fit of the saved run, so {path} "
            + ("is left as it is. To replace it, first restore the checkpoint by name." if exists else "gets those."),
            stacklevel=2,
        )
        return not exists

    def _contents(self, frozen: bool, snapshot: bool) -> Contents:
        common, own = self._position.records(self._runner.computation.finished)
        executor = {"name": self._runner.executor_name, "layout": _arrangement(self._runner.layout)}
        values = {"built": self._runner.hyperparameters.as_built(), "now": self._runner.hyperparameters.assignable()}
        return self._files.contents(
            common | {"executor": executor, "hyperparameters": values}, own, frozen=frozen, snapshot=snapshot
        )

    def _open(self, path: Path) -> CheckpointReader:
        return under_own_names(self._files.open(path), self._runner.computation.adapter)

    def _keep_executor(self, record: Json) -> None:
        """Under the same layout, "auto" goes on as it began. A checkpoint that does not say was made in lock-step."""
        ours = _arrangement(self._runner.layout)
        saved = record.get("executor", {"name": "spmd", "layout": ours})
        if saved["layout"] == ours and saved["name"] != "auto":
            self._runner.settle(saved["name"])

    def restore(self, path: Path, weights_only: bool, by_name: bool = True) -> None:
        """The caller defers signals, as this changes one part of the run after another."""
        self.writer.wait()
        reader = self._open(path)
        if weights_only:
            self._files.restore_model(reader)
            return
        self._files.restore(reader)
        record, hyperparameters = reader.manifest.record, self._runner.hyperparameters
        self._keep_executor(record)
        saved = record.get("hyperparameters", {})
        hyperparameters.take(saved.get("now", {}))
        now = hyperparameters.assignable()
        self._position.restore(record, reader.manifest.processes, reader.path.parent.resolve(), by_name, now)
        if not self._position.has_calls_to_replay:
            hyperparameters.take(_newly_given(saved.get("built", now), hyperparameters.as_built(), aloud=True))

    def undo_changes(self, directory: Path) -> Path:
        """What the script did between skipped calls of `fit` is in the checkpoint already, and must not count twice."""
        newest = folders.locate(directory)
        if self._changes() != self._as_restored:
            self._files.restore(self._open(newest))
        return newest

    def _changes(self) -> tuple[int, int]:
        return self._store.replacements, self._store.updates

    def resume_hyperparameters(self, call: FitCall, given: Plain, aloud: bool) -> None:
        """Sets them as that call left them, apart from those that the script now starts it with other values of."""
        self._runner.hyperparameters.take(call.last_values | _newly_given(call.first_values, given, aloud))

    def go_back_to(self, update: int) -> bool:
        """Loads the model and its average from that update's numbered checkpoint. False if there is none."""
        self.writer.wait()
        if self._directory is None or not (path := folders.numbered_path(self._directory, update)).exists():
            return False
        self._files.restore_model(self._open(path), with_average=True)
        return True

    @contextmanager
    def using(self, directory: Path) -> Iterator[Path | None]:
        """Claims a folder for one call of `fit`. If it is ahead, this restores and yields its newest checkpoint."""
        with ExitStack() as claim:
            with failing_together(ValueError, f"Cannot use checkpoint_dir {directory}"):
                if is_checkpoint(directory):
                    raise ValueError(
                        f"checkpoint_dir {directory} is itself one checkpoint. Load it with trainer.restore, and give "
                        "fit a folder of its own."
                    )
                directory.mkdir(parents=True, exist_ok=True)
                if is_first():
                    claim.enter_context(folders.claimed(directory))
            claim.callback(self.writer.wait_alone)
            claim.callback(setattr, self, "_directory", None)
            self._directory = directory.resolve()
            yield self._resume(directory)

    def _resume(self, directory: Path) -> Path | None:
        found = folders.checkpoints_in(directory)
        if len(set(from_each(max(found, default=0)))) > 1:
            raise ValueError(f"The processes see different checkpoints in {directory}. Use a shared folder.")
        for entry in found.values():
            if not entry.is_dir():
                raise ValueError(
                    f"{entry} has a checkpoint's name, but is a file or a broken link. Remove it, or mend the link."
                )
        if not self._position.is_behind(directory.resolve(), found, self._store.updates):
            return None
        self.restore(newest := found[max(found)], weights_only=False, by_name=False)
        self._as_restored = self._changes()
        return newest

    def has_one_of_this_update(self) -> bool:
        return self._directory is not None and self._store.updates in folders.checkpoints_in(self._directory)

    def require_writable(self, directory: Path) -> None:
        with failing_together(OSError, f"Cannot write to checkpoint_dir {directory}"):
            folders.require_writable(directory)

    def save_numbered(self, directory: Path, keep: int, frozen: bool, in_background: bool) -> None:
        self.writer.wait()  # before the snapshot, so that there are never two
        directory = directory.resolve()
        contents = self._contents(frozen, snapshot=in_background)
        path = folders.numbered_path(directory, self._store.updates)
        prune = partial(folders.prune, directory, keep, _kept_by)
        self._position.note_saved_in(directory)
        (self.writer.start if in_background else self.writer.write)(path, contents, prune)


def _newly_given(began: Plain, given: Plain, aloud: bool) -> Plain:
    names = differing(given, began)
    for name in names if aloud else ():
        say(f"The saved run began with {name}={began[name]!r}. This script's {given[name]!r} counts from here on.")
    return {name: given[name] for name in names}


def _kept_by(checkpoint: Path) -> list[int]:
    """The updates that callbacks kept, in its last call of `fit` that had any."""
    try:
        calls = read_manifest(checkpoint).record["fits"]
    except (OSError, ValueError, KeyError):  # no run resumes from a damaged one
        return []
    return next((call["kept"] for call in reversed(calls) if call.get("kept")), [])


def _arrangement(layout: Layout) -> str:
    """What bears on the choice of an executor, or on whether it fits."""
    return repr((layout.replicas, name_of(layout.schedule), layout.device_mapping, layout.split, layout.budget))
