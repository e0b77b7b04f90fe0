"""Tasks, the built-in orders of them, and simulated time. Plain Python: nothing here imports JAX."""

__all__: list[str] = []
