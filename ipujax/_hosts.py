"""Agreement between the processes of one job. With a single process it costs nothing."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_first() -> bool:
    return jax.process_index() == 0


def largest(number: int) -> int:
    """The largest of every process's number. All must call it."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def say(message: str) -> None:
    if is_first():
        print(message, flush=True)
