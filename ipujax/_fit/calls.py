"""What a checkpoint knows of one call of `fit`."""

import math
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, Self

import numpy as np

from ipujax._checkpoints.manifest import Json
from ipujax._running.totals import Logs
from ipujax._state.hyperparameters import Plain


class Event(NamedTuple):
    """An update or an epoch, as the callbacks are told of it."""

    hook: str
    number: int
    logs: Logs


@dataclass
class CallbackRecord:
    """Attributes:
    kind: The name of its class.
    subject: What its state is about, so that it means nothing to a callback with another. None if unknown.
    settings: A checksum of each plain attribute, by which callbacks of one kind are told apart.
    has_heard: Whether it has been told of the first pending event.
    asked_to_stop: Whether it returned True during a `fit` that has not ended yet.
    has_ended: Its `on_end` has changed something, so must not run again.
    """

    kind: str
    subject: str | None = None
    settings: dict[str, int] = field(default_factory=dict)
    has_state: bool = False
    state: object = None
    has_heard: bool = False
    asked_to_stop: bool = False
    has_ended: bool = False


@dataclass
class FitCall:
    """Attributes:
    pending: The events that some callback has yet to hear of.
    kept: The updates whose checkpoints are not pruned.
    first_values, last_values: The hyperparameters as the call found them, and as it left them.
    validation: A checksum of the validation data.
    """

    first_epoch: int
    last_epoch: int = 0
    max_updates: int | None = None
    callbacks: list[CallbackRecord] = field(default_factory=list)
    pending: list[Event] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    first_values: Plain = field(default_factory=dict)
    last_values: Plain = field(default_factory=dict)
    validation: int | None = None

    def has_work_after(self, epochs: int, updates: int) -> bool:
        return epochs < self.last_epoch and updates < (self.max_updates or math.inf)

    def outlasts(self, other: Self) -> bool:
        return self.last_epoch > other.last_epoch or (self.max_updates or math.inf) > (other.max_updates or math.inf)

    def as_json(self) -> Json:
        pending = [[*event[:2], {k: np.asarray(v).tolist() for k, v in event.logs.items()}] for event in self.pending]
        return asdict(self) | {"pending": pending}

    @classmethod
    def from_json(cls, record: Json, hyperparameters: Plain) -> Self:
        """An older record has only states, named as in "0:EarlyStopping". Its `hyperparameters` never changed."""
        if isinstance(saved := record["callbacks"], dict):
            saved = [{"kind": name.partition(":")[2], "has_state": True, "state": saved[name]} for name in saved]
        pending = [
            Event(hook, number, {k: np.asarray(v) if isinstance(v, list) else v for k, v in logs.items()})
            for hook, number, logs in record.get("pending", ())
        ]
        fields: Json = {"first_values": hyperparameters, "last_values": hyperparameters} | record
        fields.update(callbacks=[CallbackRecord(**each) for each in saved], pending=pending)
        return cls(**fields)
