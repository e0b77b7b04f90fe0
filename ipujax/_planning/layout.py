"""Where and when a `Trainer` computes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral, Real
from typing import Literal

import jax
import numpy as np

from ipujax._planning.budget import tidy_budget
from ipujax._planning.reports.timeline import Timeline
from ipujax._runtime.devices import REPLICA, STAGE, Spread, choose_devices
from ipujax._runtime.executors import EXECUTORS, executor_with, is_one_program, pacing_for
from ipujax._util.checks import MOST_DEVICES, flag, one_of, some_of, whole_number
from ipujax.schedules._lookup import check_schedule, make_schedule
from ipujax.schedules._simulation import phase_costs
from ipujax.schedules._tasks import ScheduleFunction


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where and when a `Trainer` computes. A layout changes time and memory, never the trained weights.

    Args:
        replicas: Copies of the pipeline, which take the micro-batches in turn.
        schedule: "grouped", "interleaved", "sequential", "gpipe", "1f1b", "zero_bubble", "dualpipe_v" or "phased".
            Or a function `(mapping, micro_batches)` that gives each device's tasks in order: see `ipujax.schedules`.
        device_mapping: The device of each stage within a replica. By default stage s is on device s.
        recompute: Stashes only each stage's inputs, and runs its forward pass again for the backward. With
            "layers" it keeps each layer's input instead, and rebuilds one layer at a time. A layer is a step of a scan
            over stacked weights, or one of the model's repeated blocks.
        split: Places stages in spite of the model's marks: a number of stages to balance, or the weight
            paths, such as `("blocks/2", "head")`, at which the stages after the first begin.
        shard_optimizer_state: Splits optimizer state and EMA over the replicas too.
        shard_weights: Splits the weights and their gradients over the replicas, and the optimizer state and EMA with
            them. A stage's weights are whole only while its tasks need them. It needs "mpmd", which "auto" then takes.
        offload: What is kept in host memory. "optimizer" and "ema" are there between updates. "weights", with their
            gradients, and "stash" are there except around the tasks that use them. Those two need "mpmd" too.
        budget: Bytes per device, a size such as "80GB" or "512MiB", or "GC2", "GC200" or "Bow". A layout that needs
            more is refused. On an accelerator the default is the device's own memory.
        executor: Under "spmd" all devices run one program in lock-step, as IPUs do. Under "mpmd" each compiles and
            runs only its own stages. "auto" takes "mpmd" if the tasks are large enough to hide their dispatch.
        stage_mesh: Makes each device of the pipeline a mesh, such as `{"model": 2}`, over which the compiler splits
            its stages. Weights follow their annotations. It needs "mpmd", which "auto" then takes.
        devices: The JAX devices to use, in order: by replica, device of the pipeline and stage mesh. Those of
            `describe_gpus`, or of any described topology, serve for `plan` and `autoplan`.

    Example:
        >>> layout = ipujax.Layout(split=2, schedule="1f1b", recompute=True)
        >>> len(trainer.with_layout(layout).plan(batch).stages)
        2
    """

    replicas: int = 1
    schedule: str | ScheduleFunction = "grouped"
    device_mapping: Sequence[int] | None = None
    recompute: bool | Literal["layers"] = False
    split: int | Sequence[str] | None = None
    shard_optimizer_state: bool = False
    shard_weights: bool = False
    offload: Sequence[str] = ()
    budget: int | str | None = None
    executor: str = "auto"
    stage_mesh: Mapping[str, int] | None = field(default=None, hash=False)
    devices: Sequence[jax.Device] | None = None

    def __post_init__(self) -> None:
        check_schedule(self.schedule)
        one_of("executor", self.executor, EXECUTORS)
        if not isinstance(self.recompute, bool) and not (
            isinstance(self.recompute, str) and self.recompute == "layers"
        ):
            raise TypeError(f"recompute must be True or False, or 'layers'; got {self.recompute!r}.")
        flag("shard_optimizer_state", self.shard_optimizer_state)
        flag("shard_weights", self.shard_weights)
        tidied = {
            "replicas": whole_number("replicas", self.replicas, maximum=MOST_DEVICES),
            "device_mapping": _tidy_mapping(self.device_mapping),
            "split": _tidy_split(self.split),
            "offload": some_of("offload target", self.offload, ("optimizer", "ema", "weights", "stash")),
            "budget": tidy_budget(self.budget),
            "stage_mesh": _tidy_stage_mesh(self.stage_mesh),
            "devices": _tidy_devices(self.devices),
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)
        if (stages := known_stages(self)) is not None:
            mapping_for(self, stages)
        if is_one_program(self.executor) and spread_of(self).stage_mesh:
            raise ValueError(
                "A stage mesh cannot run in lock-step, since one stage's collectives would wait for the devices of "
                "all the others. Use executor='mpmd' or 'auto'."
            )
        if is_one_program(self.executor) and spread_of(self).streams:
            raise ValueError(
                "Sharded weights, and offloaded weights or stashes, cannot run in lock-step, whose one program holds "
                "them all throughout an update. Use executor='mpmd' or 'auto'."
            )

    def timeline(
        self, *, stages: int | None = None, micro_batches: int, costs: Sequence[float | Sequence[float]] | None = None
    ) -> Timeline:
        """The schedule as a chart. It needs no model and no devices, so "auto" mostly shows lock-step.

        Args:
            stages: May be left out if `device_mapping` or `split` tells it.
            micro_batches: Over all replicas.
            costs: For each stage, a number for all three of its parts, or the three: (forward, input
                gradient, weight gradient). By default each part of a device's whole share costs 1.

        Example:
            >>> ipujax.Layout(schedule="gpipe").timeline(stages=2, micro_batches=4).stash_slots
            [4, 4]
        """
        if (stages := known_stages(self) if stages is None else stages) is None:
            raise ValueError("This layout does not say how many stages there are: pass stages=.")
        if self.split is not None and stages != known_stages(self):
            raise ValueError(f"stages={stages}, but split={self.split!r} makes {known_stages(self)}. Leave stages out.")
        mapping = mapping_for(self, whole_number("stages", stages, maximum=MOST_DEVICES))
        schedule = make_schedule(self.schedule, mapping, per_replica(self, micro_batches))
        pacing = pacing_for(executor_of(self), schedule, self.recompute)
        given = [1 / mapping.count(device) for device in mapping] if costs is None else list(costs)
        parts = [list(cost) if isinstance(cost, Iterable) else [cost] * 3 for cost in given]
        valid = all(
            len(three) == 3 and all(isinstance(c, Real) and 0 <= float(c) < math.inf for c in three) for three in parts
        )
        if len(parts) != stages or not valid:
            raise ValueError(
                f"costs needs, for each of the {stages} stages, a number or (forward, input gradient, weight "
                f"gradient), none negative; got {costs!r}."
            )
        priced = phase_costs(parts, pacing.schedule.phases, pacing.recomputed)
        return Timeline(pacing, priced, stage_mesh=self.stage_mesh)


def known_stages(layout: Layout) -> int | None:
    """The number of stages, where the layout alone tells it."""
    if layout.split is not None:
        return layout.split if isinstance(layout.split, int) else len(layout.split) + 1
    return None if layout.device_mapping is None else len(layout.device_mapping)


def mapping_for(layout: Layout, stages: int) -> tuple[int, ...]:
    mapping = tuple(range(stages) if layout.device_mapping is None else layout.device_mapping)
    if len(mapping) != stages:
        raise ValueError(
            f"device_mapping {list(mapping)} has {len(mapping)} entries, but there are {stages} stage(s). Give "
            "one device for each stage. Stages come from `with ipujax.stage(i):` or Layout(split=...)."
        )
    return mapping


def per_replica(layout: Layout, micro_batches: int) -> int:
    if whole_number("micro_batches", micro_batches) % layout.replicas:
        raise ValueError(
            f"micro_batches={micro_batches} cannot be dealt evenly to {layout.replicas} replicas. It counts "
            f"over all replicas, so make it a multiple of {layout.replicas}."
        )
    return micro_batches // layout.replicas


def spread_of(layout: Layout) -> Spread:
    axes = tuple((name, size) for name, size in (layout.stage_mesh or {}).items() if size > 1)
    sharded = ("optimizer", "ema") if layout.shard_optimizer_state or layout.shard_weights else ()
    return Spread(layout.replicas, sharded + ("weights",) * layout.shard_weights, layout.offload, axes, layout.devices)


def executor_of(layout: Layout) -> str:
    """It is "auto" only if the model has a say."""
    spread = spread_of(layout)
    return executor_with(one_program=False) if spread.stage_mesh or spread.streams else layout.executor


def devices_for(layout: Layout, stages: int) -> np.ndarray:
    """As an executor's `devices`. It refuses a layout with too few, before any work is spent on it."""
    return choose_devices(spread_of(layout), max(mapping_for(layout, stages)) + 1)


def _tidy_mapping(mapping: object) -> tuple[int, ...] | None:
    if mapping is None:
        return None
    given = list(islice(mapping, MOST_DEVICES + 1)) if isinstance(mapping, Iterable) else []
    if isinstance(mapping, str | dict | set) or not given:
        raise ValueError(f"device_mapping lists a device for each stage, such as [0, 1, 1, 0]; got {mapping!r}.")
    if len(given) > MOST_DEVICES:
        raise ValueError(f"device_mapping is limited to at most {MOST_DEVICES:,} stages. Use fewer.")
    return tuple(whole_number("A device in device_mapping", device, 0, MOST_DEVICES - 1) for device in given)


def _tidy_split(split: object) -> int | tuple[str, ...] | None:
    if split is None or isinstance(split, Integral):
        return None if split is None else whole_number("split", split, maximum=MOST_DEVICES)
    paths = tuple(split) if isinstance(split, list | tuple) else (split,)
    if not all(isinstance(path, str) and path.strip("/") for path in paths):
        raise ValueError(f"split is a number of stages, or weight paths such as ('blocks/2', 'head'); got {split!r}.")
    whole_number("The number of stages in split", len(paths) + 1, maximum=MOST_DEVICES)
    return paths


def _tidy_stage_mesh(mesh: object) -> dict[str, int] | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mapping) or not all(isinstance(name, str) and name for name in mesh):
        raise ValueError(f"stage_mesh maps the names of axes to their sizes, such as {{'model': 2}}; got {mesh!r}.")
    if taken := [name for name in mesh if name in (REPLICA, STAGE)]:
        raise ValueError(f"The axis {taken[0]!r} is the pipeline's own. Give that axis of stage_mesh another name.")
    sizes = {name: whole_number(f"stage_mesh[{name!r}]", size) for name, size in mesh.items()}
    whole_number("The number of devices in stage_mesh", math.prod(sizes.values()), maximum=MOST_DEVICES)
    return sizes or None


def _tidy_devices(devices: object) -> tuple[jax.Device, ...] | None:
    if devices is None:
        return None
    given = tuple(np.ravel(devices).tolist()) if isinstance(devices, list | tuple | np.ndarray) else ()
    if not given or not all(isinstance(device, jax.Device) for device in given):
        raise ValueError(f"devices is a list of JAX devices, such as jax.devices()[:4]; got {devices!r}.")
    if len(set(given)) < len(given):
        raise ValueError("devices lists a device twice. To let stages share one, repeat its number in device_mapping.")
    if len(platforms := sorted({device.platform for device in given})) > 1:
        raise ValueError(f"devices mixes {' and '.join(platforms)} devices. Keep to one kind.")
    return given
