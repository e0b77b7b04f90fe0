"""Checkpoints of a run: the state and the position together, by name or numbered in a folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ipujax._checkpoints import folders
from ipujax._checkpoints.checkpoint import StateFiles
from ipujax._checkpoints.manifest import Json, is_checkpoint
from ipujax._checkpoints.writer import CheckpointWriter, Contents
from ipujax._fit.position import Position
from ipujax._hosts import failing_together, from_each, is_first
from ipujax._layout import Layout
from ipujax._running.runner import Runner
from ipujax.schedules._lookup import name_of


class RunCheckpoints:
    def __init__(self, runner: Runner, position: Position) -> None:
        self._files = StateFiles(runner.computation.structure, runner.rule, runner.store)
        self._runner, self._position, self.writer = runner, position, CheckpointWriter()

    def save(self, path: Path, frozen: bool) -> None:
        self.writer.write(path.resolve(), self._contents(frozen, snapshot=False))

    def _contents(self, frozen: bool, snapshot: bool) -> Contents:
        common, own = self._position.records()
        executor = {"name": self._runner.executor_name, "layout": _arrangement(self._runner.layout)}
        return self._files.contents(common | {"executor": executor}, own, frozen=frozen, snapshot=snapshot)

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
        self._keep_executor(reader.manifest.record)
        directory = reader.path.parent.resolve()
        self._position.restore(reader.manifest.record, reader.manifest.processes, directory, by_name)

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
        return newest

    def require_writable(self, directory: Path) -> None:
        with failing_together(OSError, f"Cannot write to checkpoint_dir {directory}"):
            folders.require_writable(directory)

    def save_numbered(self, directory: Path, keep: int, frozen: bool, in_background: bool) -> None:
        self.writer.wait()  # before the snapshot, so that there are never two
        directory = directory.resolve()
        contents = self._contents(frozen, snapshot=in_background)
        path, prune = (
            folders.numbered_path(directory, self._files.store.updates),
            partial(folders.prune, directory, keep),
        )
        self._position.note_saved_in(directory)
        (self.writer.start if in_background else self.writer.write)(path, contents, prune)


def _arrangement(layout: Layout) -> str:
    """What bears on the choice of an executor, or on whether it fits."""
    return repr((layout.replicas, name_of(layout.schedule), layout.device_mapping, layout.split, layout.budget))
