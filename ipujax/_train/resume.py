"""Decides where a call of `fit` starts and ends, given what its checkpoint folder holds.

A checkpoint lists the calls of `fit` that led to it. A script that is run again makes the same calls, so
its n-th call takes up the n-th entry: it is over if a later one began, and otherwise does what is left.
"""

from pathlib import Path
from typing import Any

from ipujax._hosts import largest
from ipujax._train import archive, checkpoint
from ipujax._train.core import Core


def restore_if_ahead(core: Core, directory: Path) -> Path | None:
    """The checkpoint that it restored. It refuses a folder whose checkpoints saving would destroy."""
    if archive.is_archive(directory):
        raise ValueError(
            f"checkpoint_dir {directory} is itself one checkpoint. Load it with trainer.restore, and give fit "
            "a folder of its own."
        )
    directory.mkdir(parents=True, exist_ok=True)
    found, before = checkpoint.checkpoints_in(directory), core.position
    newest = max(found, default=0)
    if largest(newest) != -largest(-newest):
        raise ValueError(f"The processes see different checkpoints in {directory}. Use a shared folder.")
    if newest <= core.updates:
        if found and directory.resolve() not in before.directories:
            raise ValueError(
                f"{directory} holds another run's checkpoints, up to update {newest}, and this trainer is at update "
                f"{core.updates}, so saving would replace them. Use another checkpoint_dir, or a new Trainer to resume."
            )
        return None
    if before.restored and before.chosen_from == directory.resolve():
        raise ValueError(
            f"This trainer was restored to update {core.updates}, but {directory} goes on to update {newest}. To "
            "branch from here, use another checkpoint_dir or move the later checkpoints away."
        )
    checkpoint.restore(core, found[newest])
    position = core.position
    position.next_fit, position.chosen_from = before.next_fit, None
    position.directories |= before.directories
    return found[newest]


def enter_fit(
    core: Core, directory: Path | None, epochs: int, max_updates: int | None, resumed: bool
) -> dict[str, Any]:
    """This call's entry: its "first_epoch", "last_epoch", "max_updates" and the state of its "callbacks"."""
    position, place = core.position, None if directory is None else directory.resolve()
    if not resumed and (place is None or place != position.directory):
        position.next_fit = len(position.fits)
    position.directory = place
    index = position.next_fit = min(position.next_fit, len(position.fits))
    old: dict[str, Any] = (
        position.fits[index] if index < len(position.fits) else {"first_epoch": position.epochs, "callbacks": {}}
    )
    last_epoch = old["first_epoch"] + epochs
    entry = old | {"last_epoch": last_epoch, "max_updates": max_updates}
    if index + 1 < len(position.fits) and (entry == old or last_epoch <= position.epochs):
        return entry | {"last_epoch": position.epochs}
    position.fits = [*position.fits[:index], entry]
    return entry
