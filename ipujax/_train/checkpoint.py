"""Saves and restores everything a run needs to go on, in a form that no layout shows in."""

import base64
import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ipujax._engine.storage import TrainState
from ipujax._engine.update import SEED
from ipujax._graph.traced import Arguments
from ipujax._hosts import is_first
from ipujax._train import archive
from ipujax._train.core import Core
from ipujax._train.model import path_name
from ipujax._train.position import Cursor, Means, Position
from ipujax._train.resident import Resident
from ipujax.optim._ema import EmaState
from ipujax.optim._loss_scale import ScaleState, StaticScale, start_scale

_NUMBERED = re.compile(r"update-(\d+)")


def _names(core: Core) -> tuple[TrainState, list[str]]:
    """The name under which each array of the state, and each frozen weight, is saved."""
    names, shapes = core.problem.parts.names, core.problem.state
    weights, frozen, state = ([f"model/{name}" for name in group] for group in names[:3])
    return TrainState(
        weights=weights,
        optimizer=jax.tree.map_with_path(lambda path, _: f"optimizer/{path_name(path)}", shapes.optimizer),
        ema=shapes.ema and EmaState("ema.updates", [f"ema/{name}" for name in names.weights]),  # type: ignore[arg-type]
        model_state=[*state, "random.seed", "random.draws"],
        scale=shapes.scale and ScaleState(*(f"scale.{field}" for field in ScaleState._fields)),
        updates="updates",
    ), frozen


def _settings(core: Core) -> dict[str, Any]:
    scale = core.rule.loss_scale
    kind = None if scale is None else type(scale).__name__
    return {"micro_batches": core.rule.micro_batches, "reduction": core.rule.reduction, "loss_scale": kind}


def save(core: Core, path: Path) -> None:
    names, values = (
        jax.tree.leaves(_names(core)),
        jax.tree.leaves((core.resident.fetch_all(), core.resident.frozen)),
    )
    arrays = dict(zip(names, values, strict=True))
    if len(arrays) < len(names):
        twice = next(name for name in arrays if names.count(name) > 1)
        raise ValueError(f"Two arrays have the path {twice}, so cannot be told apart. Avoid '/' in keys.")
    position = core.position
    record = {
        "settings": _settings(core),
        "epochs": position.epochs,
        "updates_in_epoch": position.updates_in_epoch,
        "updates_per_epoch": position.updates_per_epoch,
        "fits": position.fits,
        "sums": position.means.as_json(),
        "passes": position.cursor.passes,
        "taken": position.cursor.taken,
        "iterator": _encode(position.cursor.state),
    }
    archive.write(path, arrays, record)


def _encode(state: Any) -> dict[str, Any]:
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    try:
        return {"json": json.loads(json.dumps(state))}
    except TypeError:  # nothing is pickled, so such a source is skipped forward instead
        return {"json": None}


def restore(core: Core, path: Path, weights_only: bool = False) -> None:
    """Checks everything before it changes anything."""
    if not archive.is_archive(path) and (numbered := checkpoints_in(path)):
        path = numbered[max(numbered)]
    arrays, record = archive.read(path)
    (names, frozen), problem = _names(core), core.problem
    if weights_only:
        wanted = Arguments(names.weights, frozen, names.model_state[:SEED], ())
        shapes = Arguments(problem.state.weights, problem.frozen, problem.state.model_state[:SEED], ())
        core.load(_take(path, {k: v for k, v in arrays.items() if k.startswith("model/")}, wanted, shapes))
        return
    rule, saved = core.rule.loss_scale, record["settings"]
    if rule is None or isinstance(rule, StaticScale) or saved["loss_scale"] != _settings(core)["loss_scale"]:
        arrays = {name: array for name, array in arrays.items() if not name.startswith("scale.")}
        arrays |= dict(zip(names.scale, start_scale(rule), strict=True)) if rule else {}
    state, frozen = _take(path, arrays, (names, frozen), (problem.state, problem.frozen))
    for setting, ours in _settings(core).items():
        if saved[setting] != ours:
            warnings.warn(
                f"The checkpoint {path} was trained with {setting}={saved[setting]!r}, and this trainer has {ours!r}, "
                "so the run will not go on exactly as it would have.",
                stacklevel=3,
            )
    iterator = record["iterator"]
    cursor = Cursor(
        record["passes"],
        record["taken"],
        base64.b64decode(iterator["bytes"]) if "bytes" in iterator else iterator["json"],
    )
    counts = {name: record[name] for name in ("epochs", "updates_in_epoch", "updates_per_epoch", "fits")}
    core.resident, core.feed = Resident(state, frozen), None
    folder = path.resolve().parent
    core.position = position = Position(**counts, means=Means(record["sums"]), cursor=cursor, restored=True)
    position.next_fit, position.chosen_from, position.directories = len(position.fits), folder, frozenset([folder])


def _take(path: Path, arrays: dict[str, np.ndarray], names: Any, shapes: Any) -> Any:
    wanted = dict(zip(jax.tree.leaves(names), jax.tree.leaves(shapes), strict=True))

    def describe(array: Any) -> str:
        return "nothing" if array is None else f"{array.dtype}{list(array.shape)}"

    for name in sorted(wanted | arrays, key=lambda name: not name.startswith("model/")):
        if (found := describe(arrays.get(name))) != (expected := describe(wanted.get(name))):
            advice = "Build the trainer as it was when this was saved, or use another checkpoint."
            if not name.startswith("model/"):
                advice = "Use the same optimizer, ema and trainable, or restore(path, weights_only=True)."
            raise ValueError(f"The checkpoint {path} has {found} for {name}, but this trainer has {expected}. {advice}")
    return jax.tree.map(arrays.__getitem__, names)


def checkpoints_in(directory: Path) -> dict[int, Path]:
    entries = directory.iterdir() if directory.is_dir() else ()
    return {int(match[1]): entry for entry in entries if (match := _NUMBERED.fullmatch(entry.name))}


def save_numbered(core: Core, directory: Path, keep: int) -> None:
    save(core, directory / f"update-{core.updates:08d}")
    core.position.directories |= {directory.resolve()}
    if is_first():
        for _, old in sorted(checkpoints_in(directory).items())[:-keep]:
            archive.remove(old)
        for leftover in directory.glob(".update-*"):
            shutil.rmtree(leftover, ignore_errors=True)
