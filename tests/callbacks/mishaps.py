"""Callbacks and trainers that tests of stopping and resuming share."""

import signal

from zoo import scalar_trainer


class At:
    def __init__(self, hook, number, action):
        setattr(self, hook, lambda trainer, reached, logs: action(trainer) if reached == number else None)


def ctrl_c(trainer):
    signal.raise_signal(signal.SIGINT)


def fail(trainer):
    raise RuntimeError("mishap")


def valley(**options):
    """Its validation losses are 1, 0, 1, 4, 9."""
    return scalar_trainer(lambda m, x, training: m["w"] if training else (m["w"] + 2) ** 2, **options)
