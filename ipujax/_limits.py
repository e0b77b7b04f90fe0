"""Sizes past which an option is refused at once, rather than left to exhaust the machine."""

MOST_DEVICES = 4096  # also the most stages, and the most processes that the launcher starts
MOST_TASKS = 1_000_000  # a replica's micro-batches times its stages
MOST_READ_AHEAD = 100_000  # batches
