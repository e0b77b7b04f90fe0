"""Runs a `StagedProgram` on devices, and keeps the state that it updates."""
