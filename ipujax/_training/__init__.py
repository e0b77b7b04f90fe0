"""The `Trainer`, its loop and its checkpoints."""
