"""Tells each callback of each update and epoch once, wherever a run is stopped and resumed."""

import json
import warnings
import zlib
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from pathlib import Path, PurePath
from types import FunctionType
from typing import NamedTuple, Self

import numpy as np

from ipujax._runtime.state.store import StateStore
from ipujax._training.checkpoints import folders
from ipujax._training.checkpoints.manifest import Json
from ipujax._training.totals import Logs
from ipujax._util.callers_mesh import back_in, callers_mesh
from ipujax._util.hosts import is_first, say

_PLAIN = (bool, int, float, str, PurePath, type(None))


@dataclass(frozen=True)
class StateIdentity:
    """Says what a callback's state is. Give one to the callback, or to its class, as the attribute `state_identity`.

    Args:
        subject: What the state is about. A saved state goes only to a callback of the same class and subject.
        is_log: The state is a place in a log, and `set_state` takes back what came after it. `fit` then also notes
            the state before its first checkpoint, so that an early kill leaves nothing in the log twice.

    Example:
        >>> class Best(ipujax.callbacks.Callback):
        ...     def __init__(self, monitor):
        ...         self.state_identity = ipujax.callbacks.StateIdentity(monitor)
        >>> Best("val_loss").state_identity
        StateIdentity(subject='val_loss', is_log=False)
    """

    subject: str = ""
    is_log: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.subject, str):  # anything else might come back from a checkpoint as another value
            raise TypeError(f"A StateIdentity's subject is text, such as 'val_loss'; got {self.subject!r}.")


class Event(NamedTuple):
    """An update or an epoch, as the callbacks are told of it."""

    hook: str
    number: int
    logs: Logs


@dataclass
class CallbackRecord:
    """What a checkpoint knows of one callback. Only `Hooks` changes it."""

    kind: str  # the name of its class
    subject: str | None = None  # of its `StateIdentity`; None if the checkpoint does not say
    settings: dict[str, int] = field(default_factory=dict)  # a checksum of each plain attribute
    has_state: bool = False
    state: object = None
    has_heard: bool = False  # of the first pending event
    asked_to_stop: bool = False  # during a `fit` that has not ended yet
    has_ended: bool = False  # its `on_end` has changed something, so must not run again


class HookRecords(NamedTuple):
    """What a checkpoint knows of all the callbacks of one call of `fit`."""

    callbacks: Sequence[CallbackRecord] = ()
    pending: Sequence[Event] = ()  # the events that some callback has yet to hear of
    kept: Sequence[int] = ()  # the updates whose checkpoints are not pruned

    def as_json(self) -> Json:
        pending = [[*event[:2], {k: np.asarray(v).tolist() for k, v in event.logs.items()}] for event in self.pending]
        return {"callbacks": list(map(asdict, self.callbacks)), "pending": pending, "kept": list(self.kept)}

    @classmethod
    def from_json(cls, record: Json) -> Self:
        """An older record has only states, named as in "0:EarlyStopping"."""
        if isinstance(saved := record["callbacks"], dict):
            saved = [{"kind": name.partition(":")[2], "has_state": True, "state": saved[name]} for name in saved]
        pending = [
            Event(hook, number, {k: np.asarray(v) if isinstance(v, list) else v for k, v in logs.items()})
            for hook, number, logs in record.get("pending", ())
        ]
        return cls([CallbackRecord(**each) for each in saved], pending, record.get("kept", ()))


class Hooks:
    """Calls the callbacks of one call of `fit`, and owns their records while it runs.

    A run may stop between any two hooks, or inside one. So each update and epoch is first announced as a pending
    event, and stays pending until every callback has heard of it. With a checkpoint folder, a callback's state is
    noted after each of its hooks that returns. A checkpoint thus has all that is needed to go on with the very next
    hook. Without a folder, the states are asked for only when something wants the `records`.

    Attributes:
        kept: The updates whose checkpoints a callback needs.
        wants_stop: Whether a callback has returned True.
        have_news: Whether the records have changed in a way that a checkpoint should keep. The caller clears it.
        failed_midway: Whether a hook changed the trainer and then raised, so that it cannot simply be called again.
    """

    def __init__(
        self, trainer: object, store: StateStore, callbacks: Sequence[object], first_epoch: int, directory: Path | None
    ) -> None:
        self._trainer, self._store, self._callbacks = trainer, store, callbacks
        self._first_epoch, self._directory = first_epoch, directory
        self.wants_stop = self.have_news = self.failed_midway = self._note_is_ours = False

    def take_over(self, saved: HookRecords, was_restored: bool) -> None:
        """Comes first. It gives each callback the state that it had when the call was stopped."""
        ours = list(map(_new_record, self._callbacks))
        pairs = _match(ours, saved.callbacks)
        if was_restored:
            _name_changes(ours, saved.callbacks, pairs)
        for i, new in enumerate(ours):
            old = saved.callbacks[pairs[i]] if i in pairs else CallbackRecord(new.kind)
            if old.has_state:
                self._set_state(i, old.state)
            ours[i] = replace(old, subject=new.subject, settings=new.settings)
        self._records, self._pending, self.kept = ours, list(saved.pending), tuple(saved.kept)
        self._afresh = [i for i in range(len(ours)) if i not in pairs]
        self.wants_stop = self.were_asked_to_stop

    def records(self) -> HookRecords:
        """A copy, as they now are."""
        callbacks = [replace(record, state=self._state_of(callback, record)) for callback, record in self._each()]
        return HookRecords(callbacks, list(self._pending), self.kept)

    @property
    def were_asked_to_stop(self) -> bool:
        """At an update or an epoch, and in this process."""
        return any(record.asked_to_stop for record in self._records)

    @property
    def have_states(self) -> bool:
        return any(record.has_state for record in self._records)

    def keep(self, update: int, instead_of: int | None) -> bool:
        """Spares that update's checkpoint from pruning. False unless one is sure to be written."""
        if self._directory is None:
            return False
        kept = list(self.kept)
        if instead_of is not None and instead_of in kept:
            kept.remove(instead_of)  # only once, as another callback may need it too
        self.kept = (*kept, update)
        return bool(self._pending)

    def start(self) -> None:
        self._rewind_new_logs()
        for callback, record in self._each():
            self.wants_stop |= self._run(callback, record, "on_start")
            if not hasattr(callback, "on_start"):  # otherwise that has noted it, and may be what makes the state
                self._note_state(callback, record)

    def name_earlier_ends(self) -> None:
        """For a finished run that now has more to do."""
        for record in self._records:
            if record.has_ended:
                say(f"{_describe(record)} has had its on_end in the saved run. Training goes on from what that left.")

    def note_where_logs_begin(self) -> None:
        """So that what they get before the next checkpoint can be taken back after a kill."""
        logs = [asdict(record) for callback, record in self._each() if _identity_of(callback).is_log]
        if logs and self._directory is not None and is_first():
            self._note_is_ours = folders.read_note(self._directory) is None
            folders.write_note(self._directory, {"moment": self._moment(), "logs": logs})

    def withdraw_note(self) -> None:
        """For a call that has logged nothing. An earlier one's note must stay."""
        if self._note_is_ours and self._directory is not None:
            folders.remove_note(self._directory)

    def announce(self, event: Event) -> None:
        """Call it together with the change of state that it tells of."""
        if self._callbacks:
            self._pending.append(event)

    def deliver_next(self) -> None:
        if not self._pending:
            return
        (hook, number, logs), self.have_news = self._pending[0], True
        for callback, record in self._each():
            if not record.has_heard:
                # If the hook saves without a folder, its state can only be the present one, which covers this event.
                record.has_heard = self._directory is None
                try:
                    record.asked_to_stop |= self._run(callback, record, hook, number, logs)
                except BaseException:
                    record.has_heard = self.failed_midway
                    raise
                record.has_heard, record.has_ended = True, False
                self.wants_stop |= record.asked_to_stop
        for record in self._records:
            record.has_heard = False
        del self._pending[0]

    def deliver_all(self) -> None:
        while self._pending:
            self.deliver_next()

    def end(self) -> None:
        for callback, record in self._each():
            if not record.has_ended:
                before = self._effects(callback, record)
                self._run(callback, record, "on_end")
                record.has_ended = self._effects(callback, record) != before
                self.have_news |= record.has_ended
        for record in self._records:
            self.have_news |= record.asked_to_stop
            record.asked_to_stop = False

    def _each(self) -> list[tuple[object, CallbackRecord]]:
        return list(zip(self._callbacks, self._records, strict=True))

    def _effects(self, callback: object, record: CallbackRecord) -> tuple[int, str]:
        return self._store.replacements, repr(self._state_of(callback, record))

    def _run(self, callback: object, record: CallbackRecord, hook: str, *arguments: object) -> bool:
        """If it raises, the records stay as they were."""
        if not hasattr(callback, hook):
            return False
        replacements, kept = self._store.replacements, self.kept
        try:
            with back_in(callers_mesh()):
                answer = bool(getattr(callback, hook)(self._trainer, *arguments))
            self._note_state(callback, record)
        except BaseException:
            self.failed_midway, self.kept = self._store.replacements != replacements, kept
            record.has_state &= self._directory is not None  # without a folder, the state from before is unknown
            raise
        return answer

    def _note_state(self, callback: object, record: CallbackRecord) -> None:
        if self._directory is None or not hasattr(callback, "get_state"):
            record.has_state, record.state = hasattr(callback, "get_state"), None
            return
        state = callback.get_state()
        try:
            record.has_state, record.state = True, json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{type(callback).__name__}.get_state() must return JSON data for the checkpoints: {error}. Convert "
                "arrays with tolist()."
            ) from error

    def _state_of(self, callback: object, record: CallbackRecord) -> object:
        asks = self._directory is None and record.has_state
        return callback.get_state() if asks and hasattr(callback, "get_state") else record.state

    def _set_state(self, index: int, state: object) -> None:
        if (set_state := getattr(self._callbacks[index], "set_state", None)) is not None:
            set_state(deepcopy(state))

    def _rewind_new_logs(self) -> None:
        """For logs that the checkpoint does not know, but that were written to after it."""
        new = [i for i in self._afresh if _identity_of(self._callbacks[i]).is_log]
        note = folders.read_note(self._directory) if new and self._directory is not None else None
        if note is not None and note["moment"] == self._moment():
            noted = [CallbackRecord(**record) for record in note["logs"]]
            for i, j in _match([self._records[i] for i in new], noted).items():
                self._set_state(new[i], noted[j].state)

    def _moment(self) -> list[int]:
        return [self._first_epoch, self._store.updates]


def _identity_of(callback: object) -> StateIdentity:
    """A callback may have an attribute of that name for a purpose of its own."""
    identity = getattr(callback, "state_identity", None)
    return identity if isinstance(identity, StateIdentity) else StateIdentity()


def _name_changes(ours: Sequence[CallbackRecord], saved: Sequence[CallbackRecord], pairs: dict[int, int]) -> None:
    for i, record in enumerate(ours):
        if record.has_state and (i not in pairs or not saved[pairs[i]].has_state):
            say(f"The saved run has no state for the callback {_describe(record)}, so it starts afresh.")
        elif record.has_state and (names := _other_settings(record, saved[pairs[i]])):
            say(f"The callback {_describe(record)} goes on from its saved state, with another {', '.join(names)}.")
    for j, record in enumerate(saved):
        if record.has_state and j not in pairs.values():
            warnings.warn(
                f"The saved run had the callback {_describe(record)}, which this fit lacks, so its state is dropped.",
                stacklevel=2,
            )


def _new_record(callback: object) -> CallbackRecord:
    """Settings are kept as checksums, since one may be a secret."""
    settings = {}
    for name, value in getattr(callback, "__dict__", {}).items():
        if parts := _plain_parts(value):
            settings[name.lstrip("_")] = zlib.crc32(", ".join(parts).encode(errors="backslashreplace"))
    subject = _identity_of(callback).subject
    return CallbackRecord(type(callback).__name__, subject, settings, has_state=hasattr(callback, "get_state"))


def _plain_parts(value: object) -> list[str]:
    """What of it reads the same in every process."""
    parts: Iterable[object] = [value]
    if isinstance(value, FunctionType):  # all lambdas have one name
        parts = [value.__qualname__, *value.__code__.co_names, *value.__code__.co_consts]
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    return [repr(part) for part in parts if isinstance(part, _PLAIN)]


def _other_settings(ours: CallbackRecord, saved: CallbackRecord) -> list[str]:
    return [name for name, checksum in ours.settings.items() if saved.settings.get(name, checksum) != checksum]


def _may_take(ours: CallbackRecord, saved: CallbackRecord) -> bool:
    return ours.kind == saved.kind and saved.subject in (ours.subject, None)


def _match(ours: Sequence[CallbackRecord], saved: Sequence[CallbackRecord]) -> dict[int, int]:
    """Pairs their positions. Within a kind and a subject the most alike go together, and equals keep their order."""
    every = product(enumerate(ours), enumerate(saved))
    candidates = [(len(_other_settings(new, old)), i, j) for (i, new), (j, old) in every if _may_take(new, old)]
    pairs: dict[int, int] = {}
    for _, i, j in sorted(candidates):
        if i not in pairs and j not in pairs.values():
            pairs[i] = j
    return pairs


def _describe(record: CallbackRecord) -> str:
    return f"{record.kind}({record.subject})" if record.subject else record.kind
