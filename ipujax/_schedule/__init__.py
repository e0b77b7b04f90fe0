"""Which task runs where and when. Plain Python: nothing here imports JAX."""
