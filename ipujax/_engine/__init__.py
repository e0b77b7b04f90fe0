"""Runs a schedule over a (replica, stage) mesh."""
