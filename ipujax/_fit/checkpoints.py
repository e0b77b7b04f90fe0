"""Checkpoints of a run: the state and the position together, by name or numbered in a folder."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

from ipujax._checkpoints import folders
from ipujax._checkpoints.checkpoint import StateFiles
from ipujax._checkpoints.manifest import Json, is_checkpoint, read_manifest
from ipujax._checkpoints.writer import CheckpointWriter, Contents
from ipujax._fit.calls import FitCall
from ipujax._fit.position import Position
from ipujax._hosts import failing_together, from_each, in_any_process, is_first, say
from ipujax._layout import Layout
from ipujax._running.runner import Runner
from ipujax._state.arrays import HeldArray
from ipujax._state.hyperparameters import Plain, differing
from ipujax.schedules._lookup import name_of


class KeptModel(NamedTuple):
    """The model and its average at some update: in that update's checkpoint, or else as copies."""

    update: int
    copies: Mapping[int, HeldArray] | None = None


class RunCheckpoints:
    def __init__(self, runner: Runner, position: Position) -> None:
        self._files = StateFiles(runner.computation.structure, runner.rule, runner.store)
        self._runner, self._position, self.writer = runner, position, CheckpointWriter()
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
        common, own = self._position.records()
        executor = {"name": self._runner.executor_name, "layout": _arrangement(self._runner.layout)}
        values = {"built": self._runner.hyperparameters.as_built(), "now": self._runner.hyperparameters.assignable()}
        return self._files.contents(
            common | {"executor": executor, "hyperparameters": values}, own, frozen=frozen, snapshot=snapshot
        )

    def _keep_executor(self, record: Json) -> None:
        """Under the same layout, "auto" goes on as it began. A checkpoint that does not say was made in lock-step."""
        ours = _arrangement(self._runner.layout)
        saved = record.get("executor", {"name": "spmd", "layout": ours})
        if saved["layout"] == ours and saved["name"] != "auto":
            self._runner.settle(saved["name"])

    def restore(self, path: Path, weights_only: bool, by_name: bool = True) -> None:
        self.writer.wait()
        reader = self._files.open(path)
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
            self._files.restore(self._files.open(newest))
        return newest

    def _changes(self) -> tuple[int, int]:
        return self._runner.store.replacements, self._runner.store.updates

    def resume_hyperparameters(self, call: FitCall, given: Plain, aloud: bool) -> None:
        """Sets them as that call left them, apart from those that the script now starts it with other values of."""
        self._runner.hyperparameters.take(call.last_values | _newly_given(call.first_values, given, aloud))
        call.first_values = given

    def keep(self, instead_of: KeptModel | None, copy_if_unsaved: bool) -> KeptModel:
        """Keeps the present model and its average, for `go_back_to`."""
        store = self._runner.store
        if self._directory is not None:
            self._position.keep(store.updates, instead_of=instead_of.update if instead_of else None)
            return KeptModel(store.updates)
        positions = jax.tree.leaves((store.positions.model, store.positions.ema))
        return KeptModel(store.updates, store.copies(positions) if copy_if_unsaved else None)

    def go_back_to(self, kept: KeptModel) -> bool:
        """False if it is gone. The optimizer's state and the counts stay."""
        if kept.update == self._runner.store.updates:
            return True
        if kept.copies is not None:
            self._runner.store.replace(kept.copies)
            return True
        self.writer.wait()
        if self._directory is None or not (path := folders.numbered_path(self._directory, kept.update)).exists():
            return False
        self._files.restore_model(self._files.open(path), with_average=True)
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
        if not self._position.is_behind(directory.resolve(), found, self._files.store.updates):
            return None
        self.restore(newest := found[max(found)], weights_only=False, by_name=False)
        self._as_restored = self._changes()
        return newest

    def has_one_of_this_update(self) -> bool:
        return self._directory is not None and self._runner.store.updates in folders.checkpoints_in(self._directory)

    def require_writable(self, directory: Path) -> None:
        with failing_together(OSError, f"Cannot write to checkpoint_dir {directory}"):
            folders.require_writable(directory)

    def save_numbered(self, directory: Path, keep: int, frozen: bool, in_background: bool) -> None:
        self.writer.wait()  # before the snapshot, so that there are never two
        directory = directory.resolve()
        contents = self._contents(frozen, snapshot=in_background)
        path, prune = (
            folders.numbered_path(directory, self._files.store.updates),
            partial(folders.prune, directory, keep, _kept_by),
        )
        self._position.note_saved_in(directory)
        (self.writer.start if in_background else self.writer.write)(path, contents, prune)


def _newly_given(began: Plain, given: Plain, aloud: bool) -> Plain:
    names = differing(given, began)
    for name in names if aloud else ():
        say(f"The saved run began with {name}={began[name]!r}. This script's {given[name]!r} counts from here on.")
    return {name: given[name] for name in names}


def _kept_by(checkpoint: Path) -> list[int]:
    """The best epochs of its last call of `fit` that had any."""
    try:
        calls = read_manifest(checkpoint).record["fits"]
    except (OSError, ValueError, KeyError):  # no run resumes from a damaged one
        return []
    return next((call["kept"] for call in reversed(calls) if call.get("kept")), [])


def _arrangement(layout: Layout) -> str:
    """What bears on the choice of an executor, or on whether it fits."""
    return repr((layout.replicas, name_of(layout.schedule), layout.device_mapping, layout.split, layout.budget))
