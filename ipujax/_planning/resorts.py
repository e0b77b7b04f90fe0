"""The layouts that `autoplan` tries, in groups. It goes on to a dearer group only if nothing in the others fits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import jax

from ipujax._compiler.tracing.equations import bytes_of
from ipujax._planning.balance import Layers
from ipujax._planning.candidates import OVERLAPPING_SCHEDULES, devices_used, stage_weights
from ipujax._planning.layout import Layout, executor_of, spread_of
from ipujax._planning.planner import Planner
from ipujax._runtime.devices import REPLICA, STAGE
from ipujax._runtime.executors import executor_with, is_one_program
from ipujax._runtime.protocol import Recompute


class Resort(NamedTuple):
    """Layouts whose `usual` ones are tried with ever smaller cuts. `thrifty` ones have more stages instead."""

    usual: Sequence[Layout] = ()
    thrifty: Sequence[Layout] = ()


def resorts(planner: Planner, base: Layout, devices: int) -> Iterator[Resort]:
    """Each only adds to the options of `base`."""
    training = planner.traced.training
    may_leave_lock_step = not (is_one_program(base.executor) or planner.outline.searches_line)

    def thrifty(*bases: Layout) -> Resort:
        found = (each for own in bases for each in _thrifty(planner, own, devices))
        # One replica has nothing to shard over.
        useful = (own for own in found if own.replicas > 1 or spread_of(own).sharded == spread_of(base).sharded)
        return Resort(thrifty=list(dict.fromkeys(useful)))

    yield (thrifty(base) if spread_of(base).streams else Resort())._replace(usual=list(_usual(planner, base, devices)))
    if may_leave_lock_step and executor_of(base) == "auto":
        base = replace(base, executor=executor_with(one_program=False))
        yield Resort(list(_usual(planner, base, devices)))

    sharded = [replace(base, shard_optimizer_state=True)] if training else []
    sharded += [replace(base, shard_weights=True)] if may_leave_lock_step else []
    yield thrifty(base, *sharded)

    meshes = []
    if may_leave_lock_step and base.stage_mesh is None:
        [axis, *_] = [name for name in planner.outline.annotated_axes if name not in (REPLICA, STAGE)] or ["model"]
        meshes = [replace(base, stage_mesh={axis: 2**power}) for power in range(1, devices.bit_length())]
        yield from (Resort(list(_usual(planner, mesh, devices))) for mesh in meshes)

    def offloading(*names: str) -> Iterator[Layout]:
        for own in (base, *sharded[-1:], *(meshes if "weights" in names else ())):
            yield replace(own, offload=tuple(dict.fromkeys((*own.offload, *names))))

    shapes = planner.outline.shapes
    state = [
        name
        for name in ("optimizer", "ema")
        if training and any(x.ndim for x in jax.tree.leaves(getattr(shapes, name)))
    ]
    if state:
        yield thrifty(*offloading(*state))
    if may_leave_lock_step:
        yield thrifty(*offloading(*state, "weights"), *(offloading(*state, "weights", "stash") if training else ()))


def _replica_counts(planner: Planner, devices: int) -> list[int]:
    alone = planner.traced.training and planner.traced.rules_out_replicas()
    return [count for count in range(1, 2 if alone else devices + 1) if not planner.micro_batches % count]


def _usual(planner: Planner, base: Layout, devices: int) -> Iterator[Layout]:
    traced, mesh_size = planner.traced, spread_of(base).mesh_size
    for depth, replicas in product(range(1, devices + 1), _replica_counts(planner, devices)):
        if not jax.process_count() <= depth * replicas * mesh_size <= devices:
            continue
        line = tuple(range(depth))
        shapes = [("sequential", line)]
        if depth > 1:
            shapes = [(name, line) for name in (*OVERLAPPING_SCHEDULES, "sequential")]
            shapes += [("1f1b", line * 2), ("zero_bubble", line + line[::-1])]
        else:  # on one device, stages serve only to be recomputed
            shapes += [("sequential", line * stages) for stages in (2, 4)]
        if not traced.training:  # with no backward pass, these schedules are all the same
            shapes = shapes[:1]
        for (schedule, mapping), recompute in product(shapes, (False, True) if traced.training else (False,)):
            if len(mapping) <= len(planner.starts) and (depth > 1 or recompute == (len(mapping) > 1)):
                yield _laid_out(base, replicas, schedule, mapping, recompute)


def _thrifty(planner: Planner, base: Layout, devices: int) -> Iterator[Layout]:
    """They use all the devices. Where weights are streamed, more stages on a device make less of them whole at once."""
    spread, layers = spread_of(base), len(planner.starts)
    recomputes: list[Recompute] = [False, "layers"] if planner.traced.training else [False]
    for replicas in _replica_counts(planner, devices // spread.mesh_size):
        depth = min(devices // (replicas * spread.mesh_size), layers)
        if depth * replicas * spread.mesh_size < jax.process_count():
            continue
        counts = [depth]
        while spread.streams and counts[-1] < layers:
            counts.append(min(2 * counts[-1], layers))
        for stages, recompute in product(counts, recomputes):
            mapping = tuple(stage % depth for stage in range(stages))
            # Under "phased" all micro-batches' messages wait on the device, so "sequential" may fit where it does not.
            for schedule in ("1f1b", "sequential")[depth == 1 :] if stages == depth else ("phased", "sequential"):
                yield _laid_out(base, replicas, schedule, mapping, recompute)


def _laid_out(base: Layout, replicas: int, schedule: str, mapping: Sequence[int], recompute: Recompute) -> Layout:
    return replace(
        base, replicas=replicas, split=len(mapping), schedule=schedule, device_mapping=mapping, recompute=recompute
    )


def even_share(planner: Planner, layout: Layout) -> int:
    """A device's bytes of state and gradients if those were spread perfectly, so under any cuts at all."""
    shapes, spread = planner.outline.shapes, spread_of(layout)
    # A single micro-batch's gradients need never be there all at once.
    totals = (
        planner.traced.gradient_shapes if planner.traced.training and planner.micro_batches > layout.replicas else []
    )
    kept = {"weights": (shapes.weights, shapes.frozen, totals), "optimizer": shapes.optimizer, "ema": shapes.ema}
    sizes = (
        bytes_of(jax.tree.leaves(arrays)) // (layout.replicas if name in spread.sharded else 1)
        for name, arrays in kept.items()
        if name not in spread.offload
    )
    return (bytes_of(shapes.model_state) + sum(sizes)) // (devices_used(layout) // layout.replicas)


def low_estimate(planner: Planner, layout: Layout, layers: Layers) -> int:
    """A device's bytes under those cuts, without building anything. It leaves out all that is hard to foretell."""
    spread, pacing = spread_of(layout), planner.pacing(layout, len(layers) + 1)
    stages = [planner.layers[first:last] for first, last in pairwise([0, *layers, len(planner.layers)])]
    model = bytes_of(planner.outline.shapes.model.flat)
    with_totals = 1 + planner.traced.training * bytes_of(planner.traced.gradient_shapes) / max(model, 1)
    stashes, working = Counter[int](), Counter[int]()
    for index, (stage, weights) in enumerate(zip(stages, stage_weights(planner, layers), strict=True)):
        device, depth, sent = pacing.schedule.mapping[index], pacing.stash_depths[index], stage[-1].sent_bytes
        # The compiler rebuilds cheap activations, and may keep only half.
        each = [layer.activation_bytes // 2 for layer in stage]
        stashed = 0 if "stash" in spread.offload else depth * (sent if layout.recompute else sum(each))
        stashes[device] += stashed
        in_use = max(each) if layout.recompute else 0 if stashed else sum(each)
        messages = depth * sent * (layout.schedule == "phased")
        working[device] = max(working[device], int(spread.moves_weights * weights * with_totals) + in_use + messages)
    return even_share(planner, layout) + max((stashes + working).values(), default=0) // spread.mesh_size
