"""Keras 3 models, on Keras's JAX backend. Only `building.py` may be imported before Keras is."""
