"""Tells each callback of each update and epoch once, wherever a run is stopped and resumed."""

import json
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path

from ipujax._callers_mesh import back_in, callers_mesh
from ipujax._checkpoints import folders
from ipujax._fit.calls import CallbackRecord, Event, FitCall
from ipujax._fit.matching import describe, match, new_record, other_settings
from ipujax._hosts import is_first, say
from ipujax._state.store import StateStore


class Hooks:
    """The callbacks of one call of `fit`. It keeps their records in `call` up to date.

    Attributes:
        wants_stop: Whether one of them has returned True.
        have_news: Whether the records have changed in a way that a checkpoint should keep. The caller clears it.
        failed_midway: Whether one changed the trainer and then raised, so that it cannot simply be called again.
    """

    def __init__(
        self, trainer: object, store: StateStore, callbacks: Sequence[object], call: FitCall, directory: Path | None
    ) -> None:
        self._trainer, self._store, self._callbacks = trainer, store, callbacks
        self._call, self._directory = call, directory
        self.wants_stop = self.have_news = self.failed_midway = self._note_is_ours = False
        self._afresh: list[int] = []  # the callbacks that have no saved record

    def take_over(self, was_restored: bool) -> None:
        """Gives each callback the state that it had when the call was stopped."""
        saved, ours = self._call.callbacks, list(map(new_record, self._callbacks))
        pairs = match(ours, saved)
        if was_restored:
            _name_changes(ours, saved, pairs)
        for i, new in enumerate(ours):
            old = saved[pairs[i]] if i in pairs else CallbackRecord(new.kind)
            if old.has_state:
                self._set_state(i, old.state)
            ours[i] = replace(old, subject=new.subject, settings=new.settings)
        self._call.callbacks, self._afresh = ours, [i for i in range(len(ours)) if i not in pairs]
        self.wants_stop = any(record.asked_to_stop for record in ours)

    def start(self) -> None:
        self._rewind_new_logs()
        for callback, record in self._each():
            self.wants_stop |= self._run(callback, record, "on_start")
            self._note_state(callback, record)  # not sooner, as `on_start` may be what makes it

    def name_earlier_ends(self) -> None:
        """For a finished run that now has more to do."""
        for record in self._call.callbacks:
            if record.has_ended:
                say(f"{describe(record)} has had its on_end in the saved run. Training goes on from what that left.")

    def note_where_logs_begin(self) -> None:
        """So that what they get before the next checkpoint can be taken back after a kill."""
        logs = [asdict(record) for callback, record in self._each() if _is_log(callback)]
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
            self._call.pending.append(event)

    def deliver_next(self) -> None:
        if not self._call.pending:
            return
        (hook, number, logs), self.have_news = self._call.pending[0], True
        for callback, record in self._each():
            if not record.has_heard:
                try:
                    record.asked_to_stop |= self._run(callback, record, hook, number, logs)
                except BaseException:
                    record.has_heard = self.failed_midway
                    raise
                record.has_heard, record.has_ended = True, False
                self.wants_stop |= record.asked_to_stop
        for record in self._call.callbacks:
            record.has_heard = False
        del self._call.pending[0]

    def deliver_all(self) -> None:
        while self._call.pending:
            self.deliver_next()

    def end(self) -> None:
        for callback, record in self._each():
            if not record.has_ended:
                before = self._effects(record)
                self._run(callback, record, "on_end")
                record.has_ended = self._effects(record) != before
                self.have_news |= record.has_ended
        for record in self._call.callbacks:
            self.have_news |= record.asked_to_stop
            record.asked_to_stop = False

    def _each(self) -> list[tuple[object, CallbackRecord]]:
        return list(zip(self._callbacks, self._call.callbacks, strict=True))

    def _effects(self, record: CallbackRecord) -> tuple[int, str]:
        return self._store.replacements, repr(record.state)

    def _run(self, callback: object, record: CallbackRecord, hook: str, *arguments: object) -> bool:
        """If it raises, the record stays as it was."""
        if not hasattr(callback, hook):
            return False
        replacements = self._store.replacements
        try:
            with back_in(callers_mesh()):
                answer = bool(getattr(callback, hook)(self._trainer, *arguments))
            self._note_state(callback, record)
        except BaseException:
            self.failed_midway = self._store.replacements != replacements
            raise
        return answer

    def _note_state(self, callback: object, record: CallbackRecord) -> None:
        if not hasattr(callback, "get_state"):
            record.has_state, record.state = False, None
            return
        state = callback.get_state()
        try:
            record.has_state, record.state = True, state if self._directory is None else json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{type(callback).__name__}.get_state() must return JSON data for the checkpoints: {error}. Convert "
                "arrays with tolist()."
            ) from error

    def _set_state(self, index: int, state: object) -> None:
        if (set_state := getattr(self._callbacks[index], "set_state", None)) is not None:
            set_state(deepcopy(state))

    def _rewind_new_logs(self) -> None:
        """For logs that the checkpoint does not know, but that were written to after it."""
        new = [i for i in self._afresh if _is_log(self._callbacks[i])]
        note = folders.read_note(self._directory) if new and self._directory is not None else None
        if note is not None and note["moment"] == self._moment():
            noted = [CallbackRecord(**record) for record in note["logs"]]
            for i, j in match([self._call.callbacks[i] for i in new], noted).items():
                self._set_state(new[i], noted[j].state)

    def _moment(self) -> list[int]:
        return [self._call.first_epoch, self._store.updates]


def _is_log(callback: object) -> bool:
    return getattr(callback, "_is_log", False) is True


def _name_changes(ours: list[CallbackRecord], saved: list[CallbackRecord], pairs: dict[int, int]) -> None:
    for i, record in enumerate(ours):
        if record.has_state and (i not in pairs or not saved[pairs[i]].has_state):
            say(f"The saved run has no state for the callback {describe(record)}, so it starts afresh.")
        elif record.has_state and (names := other_settings(record, saved[pairs[i]])):
            say(f"The callback {describe(record)} goes on from its saved state, with another {', '.join(names)}.")
    for j, record in enumerate(saved):
        if record.has_state and j not in pairs.values():
            warnings.warn(
                f"The saved run had the callback {describe(record)}, which this fit lacks, so its state is dropped.",
                stacklevel=2,
            )
