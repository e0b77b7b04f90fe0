"""Measures an update, and says what would make it quicker."""
