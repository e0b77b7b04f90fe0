"""The lock-step executor: every device runs one program, a tick at a time, as IPUs do."""
