"""The `Trainer`."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from flax.nnx.filterlib import Filter

from ipujax._adapters.protocol import ModelArrays
from ipujax._compiler.precision import Precision
from ipujax._planning.layout import Layout, spread_of
from ipujax._planning.profiling.updates import agreed_seconds
from ipujax._planning.reports.history import History
from ipujax._planning.reports.plan import Plan
from ipujax._planning.reports.profile import Profile
from ipujax._planning.search import Search
from ipujax._runtime.devices import available_devices
from ipujax._runtime.state.arrays import StateArray, as_source
from ipujax._runtime.state.hyperparameters import Value
from ipujax._runtime.state.optimizer import unbox_keys
from ipujax._runtime.state.store import StateStore
from ipujax._training import inference
from ipujax._training.batch import as_batch
from ipujax._training.checkpoints import loading
from ipujax._training.checkpoints.safetensors_file import write_tensors
from ipujax._training.computation import define
from ipujax._training.fit.checkpoints import RunCheckpoints
from ipujax._training.fit.loop import Fit
from ipujax._training.fit.options import FitOptions
from ipujax._training.fit.position import Position
from ipujax._training.runner import Runner, storage_for
from ipujax._training.totals import Logs
from ipujax._util.callers_mesh import callers_mesh, outside_any_mesh
from ipujax._util.checks import flag, local_path, whole_number
from ipujax._util.hosts import say, tell_progress
from ipujax._util.names import advice_on_filters, require_distinct
from ipujax._util.signals import STOPPING, deferring

_FIXED_WHEN_BUILT = ("loss_fn", "optimizer", "micro_batches", "reduction", "precision", "ema", "trainable", "seed")


class Trainer:
    """Trains a copy of `model` on a pipeline. Under every layout, to rounding, it equals this loop:

        for batch in data:
            grads = mean(grad(loss_fn)(model, micro) for micro in split(batch, micro_batches))
            model = optimizer_update(model, grads)

    The one exception is running statistics, which each replica keeps and every update averages.

    Args:
        model: An NNX module, or a pytree whose floating-point arrays are the weights. Or a function of no
            arguments that returns one: its arrays are then made on their own devices, never all in one place.
            Or a PyTorch module. Or a Keras model on the JAX backend: a compiled one brings its own loss,
            metrics and optimizer, and its batches are `(x, y)` or `(x, y, sample_weight)`.
        loss_fn: Maps the model and one micro-batch to a loss, or a loss and a dict of metrics. A
            parameter named `key` gets a fresh random key, one named `training` a static bool, and one
            named `update` the number of updates so far. Without a loss the trainer only predicts. A PyTorch
            or Keras model is called as usual there, with JAX arrays, and is in the right mode.
        optimizer: Any Optax transformation or, for a Keras model, a Keras optimizer. It works in float32, and
            is offered `value=loss`. Without one the trainer evaluates, predicts and plans.
        micro_batches: Parts of each batch, over all replicas. A loss that compares rows needs `whole_batch`.
        reduction: How their gradients combine: "running_mean", "mean" or "sum".
        layout: Where and when things run.
        precision: Number formats, loss scale and traps.
        ema: The decay of a moving average of the weights, or a schedule of it.
        trainable: An NNX filter. Other weights get no gradient, optimizer state or average. Nor do those that
            PyTorch's `requires_grad` or Keras's `trainable` has frozen.
        seed: For `key`, stochastic rounding and PyTorch's dropout. NNX and Keras use the model's own streams.

    Example:
        >>> def loss_fn(model, x):
        ...     return (model(x) ** 2).mean()
        >>> model, batch = ipujax.models.TwoDense(), np.ones((4, 1))  # two stages, each with a weight of 1
        >>> trainer = ipujax.Trainer(model, loss_fn, optax.sgd(0.25), micro_batches=2, ema=0.5)
        >>> logs = trainer.step(batch)
        >>> trainer.updates, trainer.model.first.kernel.item(), trainer.ema_model.first.kernel.item()
        (1, 0.5, 0.75)

    The methods' examples go on from the one in `help(ipujax)`.
    """

    @outside_any_mesh
    def __init__(
        self,
        model: object,
        loss_fn: Callable[..., object] | None = None,
        optimizer: optax.GradientTransformation | None = None,
        *,
        micro_batches: int = 1,
        reduction: str = "running_mean",
        layout: Layout = Layout(),
        precision: Precision = Precision(),
        ema: optax.ScalarOrSchedule | None = None,
        trainable: Filter = nnx.Param,
        seed: int = 0,
    ) -> None:
        computation, maker = define(
            model, loss_fn, optimizer, micro_batches, reduction, precision, ema, trainable, seed
        )
        adapter = computation.adapter
        store = StateStore(computation.rule, computation.shapes, adapter.names, storage_for(computation, layout), maker)
        if maker is None:
            arrays = zip(store.positions.model.flat, adapter.arrays(model).flat, strict=True)
            store.replace(
                {p: store.placement(p).fill(as_source(a)) for p, a in arrays if not isinstance(a, jax.ShapeDtypeStruct)}
            )
        if (state := adapter.optimizer_state_in(model, optimizer)) is not None:
            leaves = zip(*map(jax.tree.leaves, (store.positions.optimizer, state, store.shapes.optimizer)), strict=True)
            store.replace({p: store.placement(p).fill(as_source(a.astype(own.dtype))) for p, a, own in leaves})
        self._attach(Runner(computation, layout, store), Position())

    def _attach(self, runner: Runner, position: Position) -> None:
        self._runner, self._position = runner, position
        self._store, self._adapter = runner.store, runner.computation.adapter
        self._checkpoints = RunCheckpoints(runner, position)

    def __setattr__(self, name: str, value: object) -> None:
        # A subclass may have attributes of these names for itself.
        if type(self) is Trainer and name in (*_FIXED_WHEN_BUILT, "layout", "learning_rate"):
            raise AttributeError(
                f"A trainer's {name} cannot be assigned. Change a rate or the EMA's decay through "
                "trainer.hyperparameters, and the layout with with_layout. For anything else, build a new Trainer "
                "from trainer.model, or, to keep the optimizer's state too, save this one and restore into the new one."
            )
        super().__setattr__(name, value)

    @property
    def hyperparameters(self) -> MutableMapping[str, Value]:
        """What `optax.inject_hyperparams` holds, a Keras optimizer's "learning_rate", and "ema" if that is a number.

        A value that is assigned counts from the next update on, and compiles nothing. Checkpoints keep it.

        Example:
            >>> trainer.hyperparameters["learning_rate"] = 0.125
            >>> float(trainer.step(batch)["learning_rate"])
            0.125
        """
        return self._runner.hyperparameters

    @hyperparameters.setter
    def hyperparameters(self, values: Mapping[str, Value]) -> None:
        self._runner.hyperparameters.update(values)

    @property
    def layout(self) -> Layout:
        return self._runner.layout

    @property
    @outside_any_mesh
    def updates(self) -> int:
        """Batches trained on so far, counting those that a dynamic loss scale skipped."""
        return self._store.updates

    @property
    @outside_any_mesh
    def model(self) -> Any:
        """An independent copy of the whole model, on one device. Assigning one loads it and restarts the average."""
        return self._built(ema=False)

    @model.setter
    @outside_any_mesh
    def model(self, model: object) -> None:
        with deferring(*STOPPING):  # the model and its average change together
            loading.assign(self._adapter, self._store, model, self._runner.rule.precision.weights is not None)

    @property
    @outside_any_mesh
    def ema_model(self) -> Any:
        """A copy of the model with the float32 averages as weights, and the current running statistics."""
        return self._built(ema=True)

    @property
    @outside_any_mesh
    def optimizer_state(self) -> optax.OptState:
        """An independent copy."""
        self._runner.computation.require_optimizer()
        return unbox_keys(self._copies(self._store.positions.optimizer))

    def higher_is_better(self, name: str) -> bool:
        """Whether the model says so of its own metric of that name in the logs, as Keras does of accuracy and AUC.

        Example:
            >>> trainer.higher_is_better("val_loss")
            False
        """
        return self._adapter.rises(name)

    def _built(self, ema: bool) -> object:
        model = self._adapter.build(self._copies(self._model_positions(ema)))
        self._adapter.give_optimizer_state(model, lambda: self.optimizer_state)
        return model

    def _model_positions(self, ema: bool) -> ModelArrays[int]:
        positions = self._store.positions.model
        return positions._replace(weights=self._runner.average_positions()) if ema else positions

    def _copies(self, positions: ModelArrays[int] | optax.OptState) -> Any:
        """Ordinary arrays, in a pytree like that of their positions in the store."""
        leaves, tree = jax.tree.flatten(positions)
        return jax.tree.unflatten(tree, map(_ordinary, self._store.read(leaves)))

    @outside_any_mesh
    def step(self, batch: object) -> dict[str, jax.Array]:
        """One weight update, from a pytree of arrays whose rows divide into the micro-batches.

        Returns:
            "loss" and the metrics (over the batch, unscaled, from before the update),
            "micro_losses", "grad_norm" and any injected hyperparameters. A loss scale adds the next
            "loss_scale"; a dynamic one also "skipped" and the total "skipped_updates".

        Example:
            >>> [float(trainer.step(batch)["loss"]) for _ in range(2)]
            [1.0, 0.0625]
        """
        checked = as_batch(batch)
        report = self._runner.execute([checked])
        if self._runner.rule.precision.traps and report.trapped:
            report = self._runner.resolve_trap(checked)
        figures = self._adapter.finished(report.figures)
        # Inside the caller's mesh, JAX refuses arrays that are committed to other devices.
        return figures if callers_mesh() is None else jax.device_put(jax.device_get(figures))

    @outside_any_mesh
    def gradients(self, batch: object) -> Any:
        """The gradient that `step` would hand the optimizer, shaped like `nnx.state(model, trainable)`.

        Example:
            >>> trainer.gradients(batch)["first"]["kernel"][...].tolist()
            [[2.0]]
        """
        return self._adapter.weight_tree.unflatten(map(_ordinary, self._runner.gradients(as_batch(batch))))

    @outside_any_mesh
    def fit(
        self,
        data: Iterable[object],
        *,
        epochs: int = 1,
        updates_per_epoch: int | None = None,
        max_updates: int | None = None,
        updates_per_execution: int = 1,
        prefetch: int = 2,
        validation: Iterable[object] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int | None = None,
        checkpoint_frozen: bool = True,
        callbacks: Iterable[object] = (),
        progress: bool = True,
        throughput: str | None = None,
    ) -> History:
        """Trains on an iterable of batches. A batch that does not divide is trimmed or skipped, with a warning.

        Args:
            epochs: How many more. A run that resumes from `checkpoint_dir` does only what is left of them.
            updates_per_epoch: By default an epoch is one pass. With this, the data carries on across epochs.
            max_updates: Stops, even in mid-epoch, once `self.updates` reaches it.
            updates_per_execution: Updates between two looks by the host: callbacks, signals and checkpoints wait for
                them all, and "spmd" makes them in one device call. Only what a callback changes or stops comes later.
            prefetch: Device calls' worth of batches read ahead on a thread; 0 reads in the caller's.
            validation: Evaluated after each epoch.
            checkpoint_dir: Saves there after each epoch, at intervals, and on Ctrl-C, SIGTERM or an error,
                and resumes from there if it is ahead of this trainer.
            checkpoint_every: The most updates since the last checkpoint, before the next; by default 1,000.
            keep_checkpoints: How many of the latest stay; by default 3. Those that callbacks keep stay too.
            checkpoint_frozen: With False, checkpoints leave out the frozen weights, as `save` does.
            callbacks: See `ipujax.callbacks`.
            progress: Shows a bar, or plain lines when the output is no terminal.
            throughput: The name of a `metrics.Sum`, such as "tokens". Speed is then shown in those, and not in rows.

        Raises:
            FloatingPointError: The loss or a weight is not finite, and no loss scale handled it.

        Example:
            >>> trainer.fit([batch], epochs=2, progress=False)["loss"]
            [1.0, 0.0625]
        """
        self._runner.computation.require_optimizer()
        options = FitOptions(
            data=data,
            epochs=epochs,
            updates_per_epoch=updates_per_epoch,
            max_updates=max_updates,
            updates_per_execution=updates_per_execution,
            prefetch=prefetch,
            validation=validation,
            checkpoint_dir=None if checkpoint_dir is None else local_path("checkpoint_dir", checkpoint_dir),
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            checkpoint_frozen=checkpoint_frozen,
            callbacks=list(callbacks) if isinstance(callbacks, Iterable) else [callbacks],
            progress=progress,
            throughput=throughput,
        )
        return Fit(self, self._runner, self._position, self._checkpoints, options).run()

    @outside_any_mesh
    def evaluate(self, data: object, *, ema: bool = False) -> Logs:
        """The loss and metrics in eval mode, over an iterable of batches or one tuple or dict of arrays.

        Every row counts once. `ema` uses the averaged weights.

        Example:
            >>> trainer.evaluate([batch, 3 * batch])["loss"]
            5.0
        """
        with inference.explaining_batches(data):
            return inference.evaluate(self._runner, data, flag("ema", ema))

    @outside_any_mesh
    def predict(
        self,
        inputs: object,
        fn: Callable[..., object] | None = None,
        *,
        ema: bool = False,
        batch_size: int | None = None,
        key: jax.Array | None = None,
    ) -> Any:
        """`fn(model, inputs)`, by default `model(inputs)`, in eval mode, as NumPy arrays in the inputs' order.

        Args:
            inputs: A pytree of arrays with any number of rows, or `Batches`, an iterator or a loader of them.
            fn: It must give one output row for each input row. It may take `key` and `training`.
            ema: Uses the averaged weights.
            batch_size: Rows in one device call; by default a training batch's, or 32 for each micro-batch.
            key: Where `fn`'s keys come from. Without it, two calls draw the same ones.

        Example:
            >>> trainer.predict(np.array([[2.0], [3.0]])).tolist()
            [[2.0], [3.0]]
        """
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        return inference.predict(
            self._runner, inputs, inference.call_model if fn is None else fn, flag("ema", ema), size, key
        )

    @outside_any_mesh
    def save(self, path: str | os.PathLike[str], frozen: bool = True) -> None:
        """Writes everything needed to go on, under any layout, to the folder `path`.

        With `frozen=False` the frozen weights are left out, and restoring checks that the trainer's are the same.

        Example:
            >>> trainer.save("saved")
            >>> sorted(path.name for path in Path("saved").iterdir())
            ['arrays', 'ipujax.json']
        """
        self._checkpoints.save(local_path("path", path), flag("frozen", frozen))

    @outside_any_mesh
    def restore(self, path: str | os.PathLike[str], weights_only: bool = False) -> None:
        """Loads a checkpoint, or the newest in a `checkpoint_dir`. After an error nothing has changed.

        With `weights_only` it is like assigning to `model`: optimizer, counts and data position stay. A trainer
        with no optimizer always restores that way. Ctrl-C takes effect once it has finished.

        Example:
            >>> trainer.save("before")
            >>> logs = trainer.step(batch)
            >>> trainer.restore("before")
            >>> trainer.updates
            0
        """
        weights_only = flag("weights_only", weights_only) or not self._runner.computation.trains
        with deferring(*STOPPING):
            self._checkpoints.restore(local_path("path", path), weights_only)

    @outside_any_mesh
    def load(self, source: object, *, only: Filter = ...) -> list[str]:
        """Copies in the model's arrays that `source` has, one at a time, and changes nothing else.

        The optimizer's state, the average and the counts stay as they are. A model from `nnx.eval_shape` may be
        filled by one call or several; its optimizer and average start once it is whole.

        Args:
            source: A model, a mapping from paths such as "blocks/0/kernel" to arrays, or the path of a
                safetensors file or a checkpoint. Arrays are cast to the trainer's types.
            only: An NNX filter of the arrays to take.

        Returns:
            The paths that were loaded.

        Raises:
            ValueError: The source has a path that the model lacks, or a wrong shape. Nothing has changed then.

        Example:
            >>> trainer.load({"first/kernel": np.full((1, 1), 3.0)})
            ['first/kernel']
        """
        self._checkpoints.writer.wait()
        return loading.load(self._adapter, self._store, source, only)

    @outside_any_mesh
    def export(self, path: str | os.PathLike[str], *, only: Filter = ..., ema: bool = False) -> None:
        """Writes the model's arrays to a safetensors file, keyed by path, one at a time.

        Args:
            only: An NNX filter of the arrays to write, such as `nnx.LoRAParam`.
            ema: Writes the float32 averages in place of the trainable weights.

        Example:
            >>> trainer.export("first.safetensors", only=nnx.PathContains("first"))
            >>> trainer.load("first.safetensors")
            ['first/kernel']
        """
        names, positions = self._adapter.names.flat, self._model_positions(flag("ema", ema)).flat
        require_distinct(names)
        selected = compress(zip(names, positions, strict=True), self._adapter.selects(only))
        chosen = {key: position for name, position in selected for key in self._adapter.exported_as(name)}
        if not chosen:
            advice = advice_on_filters(names, self._adapter.separator)
            raise ValueError(f"There is nothing to export: only={only!r} selects no array.{advice}")
        if self._checkpoints.may_write(file := local_path("path", path)):
            write_tensors(file.resolve(), dict(zip(chosen, self._store.read(chosen.values()), strict=True)))

    @outside_any_mesh
    def plan(self, batch: object) -> Plan:
        """Stages, memory and timeline for such a batch, whose leaves may be `jax.ShapeDtypeStruct`s.

        It compiles the update or, with no optimizer, the evaluation, but allocates nothing. A layout that is
        over budget is shown, not refused. Arrays that have no values yet are later loaded straight to these stages.

        Example:
            >>> [stage.layers for stage in trainer.plan(batch).stages]
            [['first'], ['second']]
        """
        return self._runner.plan(as_batch(batch, shapes_allowed=True))

    @outside_any_mesh
    def profile(self, batch: object) -> Profile:
        """Measures an update on this batch: each task's time, what else the devices do, and what would help.

        It runs a few updates on a copy of the state, so changes nothing, but needs room for that copy.

        Example:
            >>> trainer.profile(batch).save("profile.png")
        """
        return self._runner.profile(as_batch(batch, shapes_allowed=True))

    @outside_any_mesh
    def autoplan(
        self,
        batch: object,
        devices: int | None = None,
        budget: int | str | None = None,
        *,
        show: bool = True,
        timed: int = 0,
    ) -> Layout:
        """The layout predicted fastest among those whose compiled memory fits. Use it with `with_layout`.

        It searches cuts, replicas, schedule and recomputation. If nothing fits, it goes on to "mpmd" in place of
        "auto", to recomputing by layer and sharding, to a stage mesh, and to offloading ever more. It keeps this
        layout's devices and what it shards or offloads already, and an executor or stage mesh that it names.

        Args:
            devices: The most it may use; by default all.
            budget: As in `Layout`; by default this layout's, or else an accelerator's own memory.
            show: Prints its progress, and then the runners-up and why each lost.
            timed: Runs so many of the best on a copy of the state, and takes the fastest. That needs a real batch.

        Example:
            >>> layout = trainer.autoplan(batch, devices=2, budget="GC2", show=False)
            >>> trainer.with_layout(layout).plan(batch).memory.fits
            True
        """
        spread = spread_of(self.layout)._replace(replicas=1, stage_mesh=())
        devices = len(available_devices(spread, 1)) if devices is None else whole_number("devices", devices)
        pool = np.array(available_devices(spread, devices))
        base = replace(self.layout, split=None, budget=self.layout.budget if budget is None else budget)
        checked = as_batch(batch, shapes_allowed=True)
        if whole_number("timed", timed, minimum=0):
            self._runner.require_runnable(checked, spread)
        planner = self._runner.planner(checked)
        search = Search(planner, devices, pool, tell_progress if flag("show", show) else lambda _: None)
        layout, table = search.run(base, timed, lambda executor: agreed_seconds(self._store, executor, checked.leaves))
        if show:
            say(str(table))
        return layout

    @outside_any_mesh
    def local_rows(self, batch: object) -> np.ndarray:
        """With several processes: the rows of such a batch that training reads in this one.

        Example:
            >>> trainer.local_rows(batch).tolist()  # a single process reads them all
            [0, 1, 2, 3]
        """
        checked = as_batch(batch, shapes_allowed=True)
        devices, micro_batches = self._runner.training_executor(checked).devices, self._runner.rule.micro_batches
        here = [any(device.process_index == jax.process_index() for device in replica.flat) for replica in devices]
        return np.arange(checked.rows).reshape(micro_batches // len(here), len(here), -1)[:, here].ravel()

    @outside_any_mesh
    def with_layout(self, layout: Layout) -> "Trainer":
        """An independent trainer that goes on from the same state under another layout.

        Example:
            >>> float(trainer.with_layout(ipujax.Layout(split=1, replicas=2)).step(batch)["loss"])
            1.0
        """
        computation, other = self._runner.computation, copy.copy(self)
        store = self._store.copy_to(storage_for(computation, layout))
        other._attach(Runner(computation, layout, store), self._position.fork())
        return other


def _ordinary(array: StateArray) -> jax.Array:
    return jax.device_put(array.whole())
