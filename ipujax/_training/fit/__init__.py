"""The training loop, its data source, and the position in the run."""
