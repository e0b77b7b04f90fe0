"""PyTorch modules. `torch.export` records a call as ATen operations, and the rules in `aten` run those in JAX."""
