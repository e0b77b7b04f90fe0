"""Seeded row orders that do not change with the version of NumPy."""

import numpy as np


def permutation(rows: int, seed: int, draw: int) -> np.ndarray:
    """Returns permutation number `draw` of `range(rows)` for this seed."""
    # NumPy freezes RandomState's streams but not Generator's, and a checkpoint may outlive an upgrade.
    bits = np.random.MT19937(np.random.SeedSequence(seed, spawn_key=(draw,)))
    return np.random.RandomState(bits).permutation(rows)
