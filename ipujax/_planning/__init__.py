"""Counts memory and time, and chooses cuts and layouts."""
