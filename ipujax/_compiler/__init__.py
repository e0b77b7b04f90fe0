"""Traces a loss once, and partitions and differentiates it into a `StagedProgram`."""
