"""Traces a loss once, and places, cuts and differentiates it into a `StagedProgram`."""
