"""The `Trainer`."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from ipujax._checks import flag, one_of, whole_number
from ipujax._engine.mesh import require_devices
from ipujax._engine.update import SEED, Rule
from ipujax._hosts import say
from ipujax._layout import Layout
from ipujax._plan.plan import Plan
from ipujax._plan.search import search
from ipujax._precision import Precision
from ipujax._train import checkpoint, inference
from ipujax._train.batch import as_batch
from ipujax._train.core import Core, first_state, stored_arrays
from ipujax._train.fit import Fit
from ipujax._train.fit_options import Options
from ipujax._train.history import History
from ipujax._train.model import Parts
from ipujax._train.optimizer import as_optimizer, unbox_keys
from ipujax._train.programs import Problem
from ipujax._train.resident import Resident
from ipujax.optim._accumulate import REDUCTIONS
from ipujax.optim._ema import check_decay


class Trainer:
    """Trains a copy of `model` on a pipeline. Under every layout, to rounding, it equals this loop:

        for batch in data:
            grads = mean(grad(loss_fn)(model, micro) for micro in split(batch, micro_batches))
            model = optimizer_update(model, grads)

    The one exception is running statistics, which each replica keeps and every update averages.

    Args:
        model: An NNX module, or a pytree whose floating-point arrays are the weights.
        loss_fn: Maps the model and one micro-batch to a loss, or a loss and a dict of metrics. A
            parameter named `key` gets a fresh random key, and one named `training` a static bool.
        optimizer: Any Optax transformation. It works in float32, and is offered `value=loss`.
        micro_batches: Parts of each batch, over all replicas.
        reduction: How their gradients combine: "running_mean", "mean" or "sum".
        layout: Where and when things run.
        precision: Number formats, loss scale and traps.
        ema: The decay of a moving average of the weights, or a schedule of it.
        trainable: An NNX filter. Other weights get no gradient, optimizer state or average.
        seed: For `key` and stochastic rounding. NNX dropout uses the model's own streams.
    """

    def __init__(
        self,
        model: Any,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        *,
        micro_batches: int = 1,
        reduction: str = "running_mean",
        layout: Layout = Layout(),
        precision: Precision = Precision(),
        ema: optax.ScalarOrSchedule | None = None,
        trainable: Any = nnx.Param,
        seed: int = 0,
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (model, batch); got a {type(loss_fn).__name__}.")
        if not isinstance(precision, Precision):
            raise TypeError(
                f"precision must be an ipujax.Precision, such as Precision(compute='float16'); got {precision!r}."
            )
        if ema is not None:
            check_decay(ema)
        parts = Parts(model, trainable)
        micro_batches = whole_number("micro_batches", micro_batches)
        one_of("reduction", reduction, REDUCTIONS)
        seed = whole_number("seed", seed, minimum=0)
        rule = Rule(as_optimizer(optimizer), parts.weight_tree, micro_batches, reduction, precision, ema, seed)
        arrays = stored_arrays(parts, model, rule)
        state, shapes = first_state(rule, arrays)
        frozen = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in arrays.frozen]
        self._core = Core(Problem(parts, loss_fn, rule, shapes, frozen), layout, Resident(state, list(arrays.frozen)))

    @property
    def layout(self) -> Layout:
        return self._core.layout

    @property
    def updates(self) -> int:
        """Batches trained on so far, counting those that a dynamic loss scale skipped."""
        return self._core.updates

    @property
    def model(self) -> Any:
        """An independent copy of the model. Assigning one loads its arrays and restarts the average."""
        return self._model_with(self._core.resident.fetch("weights"))

    @model.setter
    def model(self, model: Any) -> None:
        problem = self._core.problem
        arrays = stored_arrays(problem.parts, model, problem.rule)
        expected = (problem.state.weights, problem.frozen, problem.state.model_state)
        for names, given, own in zip(problem.parts.names, arrays, expected, strict=False):
            for name, new, old in zip(names, given, own, strict=False):
                if isinstance(new, jax.ShapeDtypeStruct):
                    raise ValueError(f"Cannot load {name}: it has a shape but no values. Assign a real model.")
                if (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise ValueError(
                        f"Cannot load {name}: the trainer has {old.dtype}{list(old.shape)}, but this model has "
                        f"{new.dtype}{list(new.shape)}. Make a new Trainer for it."
                    )
        self._core.load(arrays)

    @property
    def ema_model(self) -> Any:
        """A copy of the model with the float32 averages as weights, and the current running statistics."""
        return self._model_with(self._core.averages())

    def _model_with(self, weights: list[Any]) -> Any:
        resident = self._core.resident
        return self._core.problem.parts.build(*_own((weights, resident.frozen, resident.fetch("model_state")[:SEED])))

    @property
    def optimizer_state(self) -> optax.OptState:
        """An independent copy."""
        return unbox_keys(_own(self._core.resident.fetch("optimizer")))

    def step(self, batch: Any) -> dict[str, jax.Array]:
        """One weight update, from a pytree of arrays whose rows divide into the micro-batches.

        Returns:
            "loss" and the metrics (unscaled means over the batch, from before the update),
            "micro_losses", "grad_norm" and any injected hyperparameters. A loss scale adds the next
            "loss_scale"; a dynamic one also "skipped" and the total "skipped_updates".
        """
        checked = as_batch(batch)
        report = self._core.execute([checked])
        if self._core.rule.precision.traps and report.trapped:
            report = self._core.resolve_trap(checked)
        return report.figures

    def gradients(self, batch: Any) -> Any:
        """The gradient that `step` would hand the optimizer, shaped like `nnx.state(model, trainable)`."""
        return self._core.rule.weight_tree.unflatten(_own(self._core.gradients(as_batch(batch))))

    def fit(
        self,
        data: Iterable[Any],
        *,
        epochs: int = 1,
        updates_per_epoch: int | None = None,
        max_updates: int | None = None,
        updates_per_execution: int = 1,
        prefetch: int = 2,
        validation: Iterable[Any] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int | None = None,
        callbacks: Iterable[Any] = (),
        progress: bool = True,
    ) -> History:
        """Trains on an iterable of batches. A batch that does not divide is trimmed or skipped, with a warning.

        Args:
            epochs: How many more. A run that resumes from `checkpoint_dir` does only what is left of them.
            updates_per_epoch: By default an epoch is one pass. With this, the data carries on across epochs.
            max_updates: Stops, even in mid-epoch, once `self.updates` reaches it.
            updates_per_execution: Updates in one device call. It never changes the results.
            prefetch: Device calls' worth of batches read ahead on a thread; 0 reads in the caller's.
            validation: Evaluated after each epoch.
            checkpoint_dir: Saves there after each epoch, at intervals, and on Ctrl-C, SIGTERM or an error,
                and resumes from there if it is ahead of this trainer.
            checkpoint_every: The interval in updates; by default 1,000.
            keep_checkpoints: How many of the latest stay; by default 3.
            callbacks: See `ipujax.callbacks`.
            progress: Shows a bar, or plain lines when the output is no terminal.

        Raises:
            FloatingPointError: The loss or a weight is not finite, and no loss scale handled it.
        """
        options = Options(
            data=data,
            epochs=epochs,
            updates_per_epoch=updates_per_epoch,
            max_updates=max_updates,
            updates_per_execution=updates_per_execution,
            prefetch=prefetch,
            validation=validation,
            checkpoint_dir=None if checkpoint_dir is None else Path(checkpoint_dir).expanduser(),
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            callbacks=list(callbacks) if isinstance(callbacks, Iterable) else [callbacks],
            progress=flag("progress", progress),
        )
        return Fit(self, self._core, options).run()

    def evaluate(self, data: Any, *, ema: bool = False) -> dict[str, Any]:
        """The loss and metrics in eval mode, over an iterable of batches or one tuple or dict of arrays.

        Every row counts once. `ema` uses the averaged weights.
        """
        return inference.evaluate(self._core, data, flag("ema", ema))

    def predict(
        self,
        inputs: Any,
        fn: Callable[..., Any] | None = None,
        *,
        ema: bool = False,
        batch_size: int | None = None,
    ) -> Any:
        """`fn(model, inputs)`, by default `model(inputs)`, in eval mode, as NumPy arrays in the inputs' order.

        Args:
            inputs: A pytree of arrays with any number of rows, or `Batches`, an iterator or a loader of them.
            fn: It must give one output row for each input row. It may take `key` and `training`.
            ema: Uses the averaged weights.
            batch_size: Rows in one device call; by default a training batch's, or 32 for each micro-batch.
        """
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        return inference.predict(self._core, inputs, inference.call_model if fn is None else fn, flag("ema", ema), size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes everything needed to go on, under any layout, to the folder `path`."""
        checkpoint.save(self._core, Path(path).expanduser())

    def restore(self, path: str | os.PathLike[str], weights_only: bool = False) -> None:
        """Loads a checkpoint, or the newest in a `checkpoint_dir`. After an error nothing has changed.

        With `weights_only` it is like assigning to `model`: optimizer, counts and data position stay.
        """
        checkpoint.restore(self._core, Path(path).expanduser(), flag("weights_only", weights_only))

    def plan(self, batch: Any) -> Plan:
        """Stages, memory and timeline for such a batch, whose leaves may be `jax.ShapeDtypeStruct`s.

        It compiles the update, but allocates nothing. A layout that is over budget is shown, not refused.
        """
        return Plan(self._core.programs.training(as_batch(batch, shapes_allowed=True)), self.layout)

    def autoplan(
        self, batch: Any, devices: int | None = None, budget: int | str | None = None, *, show: bool = True
    ) -> Layout:
        """The layout predicted fastest among those whose compiled memory fits. Use it with `with_layout`.

        It searches cuts, replicas, schedule and recomputation, and keeps this layout's sharding and offload.

        Args:
            devices: The most it may use; by default all.
            budget: Bytes per device or an IPU's name; by default this layout's.
            show: Prints the runners-up, and why each lost.
        """
        devices = jax.device_count() if devices is None else whole_number("devices", devices)
        require_devices(1, devices)
        base = replace(self.layout, split=None, budget=self.layout.budget if budget is None else budget)
        builder = self._core.problem.training_builder(as_batch(batch, shapes_allowed=True))
        layout, table = search(builder, base, devices)
        if flag("show", show):
            say(str(table))
        return layout

    def local_rows(self, batch: Any) -> np.ndarray:
        """With several processes: the rows of such a batch that training reads in this one."""
        checked = as_batch(batch, shapes_allowed=True)
        mesh, micro_batches = self._core.programs.training(checked).mesh, self._core.rule.micro_batches
        here = [any(device.process_index == jax.process_index() for device in replica) for replica in mesh.devices]
        return np.arange(checked.rows).reshape(micro_batches // len(here), len(here), -1)[:, here].ravel()

    def with_layout(self, layout: Layout) -> "Trainer":
        """An independent trainer that goes on from the same state under another layout."""
        core, other = self._core, copy.copy(self)
        state = core.resident.state if core.resident.slots is None else core.resident.fetch_all()
        other._core = Core(core.problem, layout, Resident(state, core.resident.frozen))
        other._core.position = core.position.copy()
        if core.feed is not None and isinstance(core.feed.data, Iterator):  # it can be read only once
            other._core.feed, core.feed = core.feed, None
        return other


def _own(tree: Any) -> Any:
    return jax.device_put(jax.tree.map(np.array, tree))
