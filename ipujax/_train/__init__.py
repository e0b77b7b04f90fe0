"""The `Trainer`, its loops and its checkpoints."""
