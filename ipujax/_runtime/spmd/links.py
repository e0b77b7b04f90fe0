"""The buffers in which values wait between tasks: stashes within a stage, messages between stages.

No task reads and writes the same buffer, which lets XLA update every one of them in place.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._runtime.devices import STAGE
from ipujax._runtime.records import Record, Vectors, largest, size_in_bytes, times, zeros
from ipujax._runtime.spmd.ticks import LockStep
from ipujax.schedules._tasks import Link, Task


class Waiting(NamedTuple):
    stashes: dict[str, Vectors]  # by the kind of phase that fills them
    outboxes: list[Vectors]  # by channel
    inboxes: list[Vectors]


class LinkBuffers:
    """Lays out every link in buffers that all devices allocate alike, and moves messages between ticks."""

    def __init__(self, lock_step: LockStep, shapes: dict[Link, list[jax.ShapeDtypeStruct]]) -> None:
        self.lock_step, schedule = lock_step, lock_step.schedule
        self.records = {link: Record(shapes[link]) for link in lock_step.slots}
        self.channel_of = {link: i for i, channel in enumerate(lock_step.channels) for link in channel.links}
        self.widths = [largest(self.records[link].sizes for link in c.links) for c in lock_step.channels]
        self.starts: dict[Link, Counter[str]] = {}
        filled: dict[str, list[Counter[str]]] = {}
        for link in lock_step.slots:
            if link.is_stash:
                devices = filled.setdefault(link.source.kind.value, [Counter() for _ in range(schedule.devices)])
                device = schedule.mapping[link.source.stage]
                self.starts[link] = devices[device]
                devices[device] = devices[device] + self.needs(link)
        self.stash_sizes = {kind: largest(devices) for kind, devices in filled.items()}
        if max((n for sizes in self.stash_sizes.values() for n in sizes.values()), default=0) >= 2**31:
            raise ValueError(
                "A device's stash has more than 2**31 elements, which cannot be indexed. Use "
                "Layout(recompute=True), a schedule other than 'gpipe', or smaller micro-batches."
            )

    def needs(self, link: Link) -> Counter[str]:
        return times(self.records[link].sizes, self.lock_step.slots[link])

    @property
    def stash_bytes(self) -> int:
        return sum(map(size_in_bytes, self.stash_sizes.values()))

    @property
    def message_bytes(self) -> int:
        channels = zip(self.lock_step.channels, self.widths, strict=True)
        return sum(size_in_bytes(width) * (1 + channel.slots) for channel, width in channels)

    def empty(self) -> Waiting:
        channels = zip(self.lock_step.channels, self.widths, strict=True)
        return Waiting(
            {kind: zeros(sizes) for kind, sizes in self.stash_sizes.items()},
            [zeros(width) for width in self.widths],
            [zeros(times(width, channel.slots)) for channel, width in channels],
        )

    def _slot(self, link: Link, micro_batch: jax.Array) -> jax.Array | int:
        table, slots = self.lock_step.slot_tables[link], self.lock_step.slots[link]
        if any(slot != m % slots for m, slot in enumerate(table)):
            return jnp.asarray(table, jnp.int32)[micro_batch]
        return 0 if slots == 1 else jax.lax.rem(micro_batch, np.int32(slots))

    def _stash_offsets(self, link: Link, micro_batch: jax.Array) -> dict[str, jax.Array | int]:
        slot = self._slot(link, micro_batch)
        return {dtype: self.starts[link][dtype] + slot * size for dtype, size in self.records[link].sizes.items()}

    def store(self, waiting: Waiting, link: Link, micro_batch: jax.Array, values: Sequence[jax.Array]) -> Waiting:
        record = self.records[link]
        if link.is_stash:
            kind = link.source.kind.value
            stash = record.write(waiting.stashes[kind], values, self._stash_offsets(link, micro_batch))
            return waiting._replace(stashes=waiting.stashes | {kind: stash})
        channel, outboxes = self.channel_of[link], list(waiting.outboxes)
        outboxes[channel] = outboxes[channel] | record.pack(values, self.widths[channel])
        return waiting._replace(outboxes=outboxes)

    def load(self, waiting: Waiting, link: Link, micro_batch: jax.Array) -> list[jax.Array]:
        record = self.records[link]
        if link.is_stash:
            return record.read(waiting.stashes[link.source.kind.value], self._stash_offsets(link, micro_batch))
        channel = self.channel_of[link]
        slot = self._slot(link, micro_batch)
        offsets = {dtype: slot * width for dtype, width in self.widths[channel].items()}
        return record.read(waiting.inboxes[channel], offsets)

    def arrivals(self) -> np.ndarray:
        """By tick, device and channel: the slot in which a message arrives, or -1."""
        lock_step, schedule = self.lock_step, self.lock_step.schedule
        table = np.full((len(lock_step.ticks), schedule.devices, len(lock_step.channels)), -1, np.int32)
        for link, channel in self.channel_of.items():
            for m in range(schedule.micro_batches):
                (tick, _), (_, receiver) = lock_step.times[Task(*link.source, m)], lock_step.ends(link)
                table[tick, receiver, channel] = lock_step.slot_tables[link][m]
        return table

    def deliver(self, waiting: Waiting, arrivals: jax.Array) -> Waiting:
        """Inside the mesh, between ticks: moves every outbox to its receiver's inbox."""
        inboxes = []
        for index, channel in enumerate(self.lock_step.channels):
            pairs = [self.lock_step.ends(link) for link in channel.links]
            local = all(sender == receiver for sender, receiver in pairs)
            slot = jnp.maximum(arrivals[index], 0) if channel.slots > 1 else 0
            inbox = {}
            for dtype, sent in waiting.outboxes[index].items():
                message = sent if local else jax.lax.ppermute(sent, STAGE, pairs)
                old, start = waiting.inboxes[index][dtype], [slot * sent.size]
                kept = jax.lax.dynamic_slice(old, start, [sent.size], allow_negative_indices=False)
                new = jnp.where(arrivals[index] >= 0, message, kept)
                inbox[dtype] = jax.lax.dynamic_update_slice(old, new, start, allow_negative_indices=False)
            inboxes.append(inbox)
        return waiting._replace(inboxes=inboxes)
