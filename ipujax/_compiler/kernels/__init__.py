"""Fused CPU kernels in C++. Each stands in for JAX code, which remains the definition."""
