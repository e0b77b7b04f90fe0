"""Saves and restores a training state, in a form that no layout shows in."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np

from ipujax._runtime.state.arrays import Part, StateArray
from ipujax._runtime.state.store import StateStore
from ipujax._runtime.state.train_state import RandomState, TrainState
from ipujax._training.checkpoints.loading import Offered, require_loadable
from ipujax._training.checkpoints.manifest import MODEL, Json, checksums
from ipujax._training.checkpoints.reader import CheckpointReader
from ipujax._training.checkpoints.writer import Contents
from ipujax._training.computation import Computation
from ipujax._util.hosts import say
from ipujax._util.names import leaf_names, require_distinct
from ipujax.optim._ema import EmaState
from ipujax.optim._loss_scale import ScaleState, StaticScale, start_scale

_MISFIT = "The checkpoint {source} has {theirs} for {name}, but this trainer has {ours}. "


class _Snapshot(StateArray):
    """A copy, in host memory, of this process's parts of an array. It gives each part once, and then lets it go."""

    def __init__(self, array: StateArray) -> None:
        self.shape, self.dtype, self.part_shape = array.shape, array.dtype, array.part_shape
        self._parts = [Part(region, values.copy()) for region, values in array.parts()]

    def parts(self) -> Iterator[Part]:
        while self._parts:
            yield self._parts.pop()


class _Widened(StateArray):
    """An array in a type that holds all its values exactly."""

    def __init__(self, array: StateArray, dtype: np.dtype) -> None:
        self._array, self.shape, self.dtype, self.part_shape = array, array.shape, dtype, array.part_shape

    def parts(self) -> Iterator[Part]:
        return (Part(region, values.astype(self.dtype, copy=False)) for region, values in self._array.parts())


@dataclass(frozen=True)
class StateFiles:
    """Maps between a trainer's state and the named arrays of a checkpoint.

    The store knows an array by its position, which changes with the optimizer and with what is trainable. A
    checkpoint knows it by a name, such as "model/first/kernel", so that other trainers and stock Orbax can read it.
    """

    computation: Computation
    store: StateStore

    def contents(self, record: Json, own_record: Json, *, frozen: bool, snapshot: bool) -> Contents:
        """What to write. Only a `snapshot` outlasts the next update. Without `frozen`, those weights are left out."""
        positions, unchanging = self._positions(), set(self.store.positions.frozen)
        arrays = dict(zip(positions, self.store.read(positions.values()), strict=True))
        untrainable = () if frozen else self.computation.untrainable()
        left_out = {MODEL + name: arrays.pop(MODEL + name) for name in untrainable}
        if snapshot:
            arrays = {name: a if positions[name] in unchanging else _Snapshot(a) for name, a in arrays.items()}
        return Contents(
            arrays, left_out, {"settings": self._settings(), "first_scale": self._first_scale(), **record}, own_record
        )

    def open(self, path: Path) -> CheckpointReader:
        """Pass the result to `restore` or `restore_model`, which close it."""
        return CheckpointReader(path, self._positions())

    def restore(self, reader: CheckpointReader) -> None:
        """Reads and checks everything before it changes anything."""
        with closing(reader):
            saved, scale = reader.manifest.record["settings"], self.computation.rule.loss_scale
            is_same_kind = saved["loss_scale"] == self._settings()["loss_scale"]
            keeps_scale = is_same_kind and scale is not None and not isinstance(scale, StaticScale)
            arrays = self._read(reader, lambda name: keeps_scale or not name.startswith("scale."))
        fresh = {}
        if scale is not None and not keeps_scale:
            starts = zip(self.store.positions.scale or (), start_scale(scale), strict=True)
            fresh = {position: self.store.placement(position).fill(value) for position, value in starts}
        for setting, ours in self._settings().items():
            if saved[setting] != ours:
                warnings.warn(
                    f"The checkpoint {reader.path} was trained with {setting}={saved[setting]!r}, and this trainer has "
                    f"{ours!r}, so the run will not go on exactly as it would have.",
                    stacklevel=4,
                )
        self.store.replace(arrays | fresh)
        self._name_what_has_no_effect(None if fresh else reader.manifest.record.get("first_scale"))

    def _name_what_has_no_effect(self, saved_first_scale: float | None) -> None:
        seed = np.asarray(jax.random.key_data(jax.random.key(self.computation.rule.seed)))
        if not np.array_equal(self.store.read([self.store.positions.random.seed])[0].whole(), seed):
            say(f"The checkpoint's random streams go on, so seed={self.computation.rule.seed} has no effect.")
        if (first := self._first_scale()) is not None and saved_first_scale not in (None, first):
            say(f"The checkpoint's loss scale goes on, so the initial scale of {first:g} has no effect.")

    def restore_model(self, reader: CheckpointReader, with_average: bool = False) -> None:
        """The model's arrays alone. The average starts again from them, unless it is read too."""
        wanted = (MODEL, "ema/", "ema.") if with_average else (MODEL,)
        with closing(reader):
            arrays = self._read(reader, lambda name: name.startswith(wanted))
        (self.store.replace if with_average else self.store.replace_model)(arrays)

    def _read(self, reader: CheckpointReader, is_wanted: Callable[[str], bool]) -> dict[int, StateArray]:
        positions = {name: position for name, position in self._positions().items() if is_wanted(name)}
        left_out = {entry.name: entry for entry in reader.manifest.left_out}
        found = reader.shapes | {name: entry.shape_and_type for name, entry in left_out.items()}
        shapes = jax.tree.leaves(self.store.shapes)
        for name in sorted(filter(is_wanted, {**positions, **found}), key=lambda name: not name.startswith(MODEL)):
            advice = "Use the same optimizer, ema and trainable, or restore(path, weights_only=True)."
            if name.startswith(MODEL):
                advice = "Build the trainer as it was when this was saved, or take what fits with trainer.load."
            array = Offered(found[name], partial(reader.whole, name)) if name in found else None
            ours = shapes[positions[name]] if name in positions else None
            if name in left_out and ours is not None and np.can_cast(ours.dtype, found[name].dtype):
                ours = jax.ShapeDtypeStruct(ours.shape, found[name].dtype)  # the checksum shows if the values differ
            require_loadable(name, array, ours, str(reader.path), _MISFIT + advice, casts=False)
        frozen = zip(left_out, self.store.read(positions[name] for name in left_out), strict=True)
        own = {name: _Widened(array, found[name].dtype) for name, array in frozen}
        for name, checksum in checksums(own).items():
            if checksum != left_out[name].checksum:
                raise ValueError(
                    f"The checkpoint {reader.path} was saved without its frozen weights, and this trainer's {name} is "
                    "not the one that it was trained with. Load the same base model first, or take the checkpoint's "
                    "weights regardless with trainer.load."
                )
        placed = reader.place({name: self.store.placement(p) for name, p in positions.items() if name not in left_out})
        return {positions[name]: array for name, array in placed.items()}

    def _positions(self) -> dict[str, int]:
        """The name under which each array is saved, and its position in the store."""
        shapes, own = self.store.shapes, self.computation.adapter.names
        weights, frozen, state = ([MODEL + name for name in group] for group in own)
        names = TrainState(
            weights=weights,
            frozen=frozen,
            model_state=state,
            random=RandomState("random.seed", "random.draws"),
            optimizer=[f"optimizer/{name}" for name in leaf_names(shapes.optimizer)],
            ema=shapes.ema and EmaState._make(["ema.updates", [f"ema/{name}" for name in own.weights]]),
            scale=shapes.scale and ScaleState._make(f"scale.{field}" for field in ScaleState._fields),
            updates="updates",
            ema_rate=None,  # the record has it, with the other hyperparameters
        )
        require_distinct(flat := jax.tree.leaves(names))
        return dict(zip(flat, jax.tree.leaves(self.store.positions._replace(ema_rate=None)), strict=True))

    def _first_scale(self) -> float | None:
        scale = self.computation.rule.loss_scale
        return None if scale is None else float(start_scale(scale).loss_scale)

    def _settings(self) -> Json:
        rule = self.computation.rule
        kind = None if rule.loss_scale is None else type(rule.loss_scale).__name__
        return {"micro_batches": rule.micro_batches, "reduction": rule.reduction, "loss_scale": kind}
