"""PyTorch's ATen operations, written in JAX. Nothing here imports PyTorch; `rules.py` is the way in."""
