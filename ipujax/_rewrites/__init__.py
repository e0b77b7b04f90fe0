"""Passes over a traced stage: precision, which changes results, and CPU speed-ups, which must not."""
